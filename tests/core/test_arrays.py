"""The kinds of array that go in and come out."""

import ml_dtypes
import numpy as np
import pytest
import torch

import gemmsmith as gs
from gemmsmith import reference
from tests.support import assert_right

A = np.arange(6, dtype=np.float32).reshape(2, 3)
B = np.arange(12, dtype=np.float32).reshape(3, 4)


class OnlyDlpack:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float64])
def test_torch_in_gives_torch_out(dtype):
    a, b = torch.tensor(A, dtype=dtype), torch.tensor(B.T.copy(), dtype=dtype).T
    out = torch.empty(2, 4, dtype=dtype)
    assert gs.matmul(a, b, out=out) is out
    for result in (gs.matmul(a, b), gs.Gemm(b)(a), out):
        torch.testing.assert_close(result, a @ b, rtol=0, atol=0)


def test_the_result_is_of_as_kind():
    assert type(gs.matmul(A, torch.tensor(B))) is np.ndarray
    assert type(gs.matmul(torch.tensor(A), B)) is torch.Tensor
    assert gs.matmul(A.astype(ml_dtypes.bfloat16), torch.tensor(B).bfloat16()).dtype == ml_dtypes.bfloat16
    requantized = gs.matmul(gs.quantize(torch.tensor(A)), gs.quantize(B), requantize=gs.Requantize(1.0))
    assert requantized.data.dtype == torch.int8


def test_a_negated_torch_view_keeps_its_sign():
    a = torch.tensor(A * 1j, dtype=torch.complex64).conj().imag
    np.testing.assert_array_equal(gs.matmul(a, B), -A @ B)


def test_weights_may_need_gradients_but_inputs_may_not():
    weight, bias = torch.nn.Parameter(torch.tensor(B)), torch.nn.Parameter(torch.ones(4))
    layer, a = gs.Gemm(weight, bias=bias), torch.tensor(A, requires_grad=True)
    with pytest.raises(ValueError, match="no_grad"):
        layer(a)
    with torch.no_grad():
        np.testing.assert_array_equal(layer(a), A @ B + 1)


def test_other_dlpack_producers():
    np.testing.assert_array_equal(gs.matmul(OnlyDlpack(A), OnlyDlpack(B)), A @ B)


def test_nested_lists():
    assert gs.matmul([[1, 2]], [[3], [4]]).tolist() == [[11]]
    assert gs.matmul([[0.5, 2]], [[3], [4]]).tolist() == [[9.5]]
    np.testing.assert_array_equal(gs.Gemm(B)(A.tolist()), A @ B)


def test_memory_maps(tmp_path):
    for name, values in (("a", A), ("b", B)):
        np.save(tmp_path / name, values)
    a, b = (np.load(tmp_path / f"{name}.npy", mmap_mode="r") for name in "ab")
    out = np.memmap(tmp_path / "out", np.float32, "w+", shape=(2, 4))
    gs.matmul(a, b, out=out).flush()
    np.testing.assert_array_equal(np.fromfile(tmp_path / "out", np.float32), (A @ B).ravel())


def test_read_only_inputs_on_the_first_call_and_on_later_ones():
    a, b = np.frombuffer(A.tobytes(), "f").reshape(A.shape), np.frombuffer(B.tobytes(), "f").reshape(B.shape)
    layer = gs.Gemm(b)
    for _ in range(2):
        np.testing.assert_array_equal(gs.matmul(a, b), A @ B)
        np.testing.assert_array_equal(layer(a), A @ B)


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8", "i2", "i8"])
def test_either_byte_order(dtype):
    swapped = np.dtype(dtype).newbyteorder()
    a, b, out = A.astype(swapped), B.astype(swapped), np.ones((2, 4), swapped)
    for _ in range(2):
        assert_right(gs.matmul(a, b), reference.matmul(a, b))
    gs.Gemm(b, bias=b[0])(a, out=out, accumulate=True)
    np.testing.assert_array_equal(out, A @ B + B[0] + 1)


def test_a_field_of_a_record_array():
    records = np.zeros((2, 3), [("tag", "u1"), ("value", "f4")])
    records["value"] = A
    np.testing.assert_array_equal(gs.matmul(records["value"], records["value"].T), A @ A.T)
