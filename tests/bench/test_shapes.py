import pytest
from hypothesis import given, strategies

from gemmsmith.bench.shapes import SUITES, Shape, parse_shape


@pytest.mark.parametrize(
    "text", ["128x768x384", "128X768X384", "128×768×384", "128*768*384", "128 × 768 × 384\n"]
)
def test_spellings(text):
    assert parse_shape(text) == Shape(m=128, n=768, k=384)


def test_printed_shapes_can_be_read_back():
    for shape in SUITES["layers"] + SUITES["batched"]:
        assert parse_shape(str(shape)) == shape


@given(strategies.text("0123456789xX× of-.,e²٣") | strategies.text())
def test_any_text_gives_a_shape_or_a_value_error(text):
    try:
        shape = parse_shape(text)
    except ValueError as error:
        assert repr(text) in str(error)
    else:
        assert min(shape.m, shape.n, shape.k, shape.batch) >= 1


def test_a_convolution_s_product():
    first = SUITES["resnet18"][0]
    assert (first.m, first.n, first.k) == (112 * 112, 64, 7 * 7 * 3)
