"""One plan serves every size of a class, and what it gives does not depend on which size came first."""

import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import gemmsmith as gs
from gemmsmith import reference, verify
from gemmsmith.core.plan_cache import PlanCache
from gemmsmith.operators import matmul, product
from tests.support import assert_same_bits, run_python


def whole(rng, *shape, dtype=np.float32):
    return rng.integers(-3, 4, shape).astype(dtype)


def forget_plans(monkeypatch):
    monkeypatch.setattr(product, "_PLANS", PlanCache(1000))
    monkeypatch.setattr(matmul, "_SITE", product.Site(constant=False))


@pytest.fixture
def plans(monkeypatch):
    """One entry for each plan that is made."""
    forget_plans(monkeypatch)
    made, prepare = [], product._prepare
    monkeypatch.setattr(product, "_prepare", lambda *arguments: made.append(1) or prepare(*arguments))
    return made


def test_rows_batches_columns_depth_and_strides_all_vary_under_one_plan(plans, rng):
    for _ in range(30):
        # M and N keep to the upper halves of their classes, which a small product's tile may halve.
        batch, m, n, k, gap = rng.integers([9, 49, 25, 65, 1], [17, 65, 29, 120, 4])
        a, b = whole(rng, batch, m, k + gap)[..., :k], whole(rng, batch, k, n)
        np.testing.assert_array_equal(gs.matmul(a, b), a @ b)
    assert len(plans) == 1


def test_a_bias_an_out_and_a_scale_for_each_row_vary_too(plans, rng):
    for m, n in rng.integers(33, 64, (10, 2)):
        a, b, bias = whole(rng, m, 8, dtype=np.int8), whole(rng, 8, n, dtype=np.int8), whole(rng, n)
        scale, out = 2.0 ** whole(rng, m, 1), np.empty((m, n), np.float32)
        gs.matmul(gs.Quantized(a, scale), b, bias=bias, out=out)
        np.testing.assert_array_equal(out, scale * (a.astype(int) @ b) + bias)
    assert len(plans) == 1


def test_images_of_any_size_share_a_plan(plans, rng):
    w = whole(rng, 3, 3, 4, 5)
    layer = gs.Conv2d(w, stride=2, padding="same")
    for size in rng.integers([5, 17, 17], [9, 33, 33], (10, 3)):
        x = whole(rng, *size, 4)
        wanted = reference.conv2d(x, w, stride=2, padding="same").value
        np.testing.assert_array_equal(layer(x), wanted)
    assert len(plans) == 1


def test_sizes_that_do_not_agree_are_refused_within_a_planned_class(rng):
    a, b, layer = whole(rng, 20, 20), whole(rng, 20, 20), gs.Gemm(whole(rng, 20, 20))
    gs.matmul(a, b), gs.matmul(a, b, out=a.copy()), gs.matmul(a, b, bias=a[0]), layer(a)
    shorter = whole(rng, 20, 19)
    with pytest.raises(ValueError, match="K is 19 in a but 20 in b"):
        gs.matmul(shorter, b)
    with pytest.raises(ValueError, match="K is 19 in a but 20 in b"):
        layer(shorter)
    with pytest.raises(ValueError, match=r"out has shape \(20, 19\)"):
        gs.matmul(a, b, out=shorter)
    with pytest.raises(ValueError, match=r"bias has shape \(19,\)"):
        gs.matmul(a, b, bias=shorter[0])


def test_sums_widen_within_a_class_just_where_they_could_overflow():
    for k in (65_537, 65_793, 65_794, 70_000):
        a, b = np.full((1, k), 255, np.uint8), np.full((k, 2), -128, np.int8)
        assert gs.matmul(a, b, out_dtype="int64")[0, 0] == -255 * 128 * k


def test_the_bits_do_not_depend_on_the_sizes_that_came_before(rng, monkeypatch):
    shapes = rng.integers([5, 129, 1025], [9, 257, 2049], (6, 3))
    pairs = [(rng.normal(size=(m, k)).astype("f"), rng.normal(size=(k, n)).astype("f")) for m, n, k in shapes]
    forget_plans(monkeypatch)
    forwards = [gs.matmul(*pair) for pair in pairs]
    forget_plans(monkeypatch)
    for pair, wanted in zip(pairs[::-1], forwards[::-1], strict=True):
        assert_same_bits(gs.matmul(*pair), wanted)


@pytest.mark.parametrize("count", [2, 16])
def test_both_ends_of_each_class_from_many_threads(count, threads, rng):
    threads(count)
    x, w = whole(rng, 1025, 160), whole(rng, 160, 130)
    layer, wanted = gs.Gemm(w), x @ w

    def call(m):
        np.testing.assert_array_equal(layer(x[:m]), wanted[:m])
        np.testing.assert_array_equal(gs.matmul(w.T, x[:m].T), wanted[:m].T)

    with ThreadPoolExecutor(6) as pool:
        list(
            pool.map(call, rng.permutation([(1 << power) + end for power in range(11) for end in (0, 1)] * 3))
        )


@pytest.mark.parametrize("make", [np.asarray, gs.quantize], ids=["floats", "quantised"])
def test_after_warming_up_no_smaller_input_is_planned(make, plans, rng):
    layer = gs.Gemm(gs.quantize(whole(rng, 24, 16)))
    layer.warm_up(make(whole(rng, 3, 20, 24)))
    plans.clear()
    for batch, length in np.ndindex(3, 20):
        layer(make(whole(rng, batch + 1, length + 1, 24)))
    assert not plans


@pytest.mark.parametrize(
    ("weights", "bias", "largest", "later"),
    [
        ((3, 24, 16), (16,), (3, 9, 24), lambda size: (3, size, 24)),
        ((24, 16), (20, 16), (9, 20, 24), lambda size: (size, 20, 24)),
        ((24,), (20,), (9, 20, 24), lambda size: (size, 20, 24)),
    ],
    ids=["batched weights", "a bias with rows", "a vector of weights"],
)
def test_warming_up_keeps_the_axes_that_the_layer_fixes(weights, bias, largest, later, plans, rng):
    layer = gs.Gemm(whole(rng, *weights), bias=whole(rng, *bias))
    layer.warm_up(whole(rng, *largest))
    plans.clear()
    for size in range(1, 10):
        layer(whole(rng, *later(size)))
    assert not plans


def test_warming_up_with_a_residual_a_gate_and_experts(plans, rng):
    def given(rows):
        experts = rng.integers(0, 3, (rows, 2))
        return {"residual": whole(rng, rows, 2, 16), "gate": whole(rng, rows, 2, 1), "experts": experts}

    layer = gs.Gemm(whole(rng, 3, 24, 16))
    layer.warm_up(whole(rng, 7, 24), **given(7))
    plans.clear()
    for rows in range(1, 8):
        layer(whole(rng, rows, 24), **given(rows))
    assert not plans


def test_warming_up_with_rows_and_a_residual_in_place(plans, rng):
    def given(count):
        hidden = whole(rng, count, 16)
        return {"rows": np.zeros(count, int), "out": hidden, "residual": hidden}

    layer = gs.Gemm(whole(rng, 24, 16))
    layer.warm_up(whole(rng, 3, 24), **given(7))
    plans.clear()
    for rows, count in np.ndindex(3, 7):
        layer(whole(rng, rows + 1, 24), **given(count + 1))
    assert not plans


@pytest.mark.parametrize("rows", [[], [0] * 7, memoryview(np.zeros(7, int))], ids=["none", "list", "buffer"])
def test_warming_up_with_a_bias_for_each_chosen_row(rows, plans, rng):
    layer = gs.Gemm(whole(rng, 24, 16), bias=whole(rng, len(rows), 16))
    layer.warm_up(whole(rng, 9, 24), rows=rows)
    plans.clear()
    for size in range(1, 10):
        layer(whole(rng, size, 24), rows=rows)
    assert not plans


@pytest.mark.parametrize("make", [np.asfortranarray, np.ndarray.tolist])
def test_warming_up_on_columns_or_a_list(make, plans, rng):
    layer = gs.Gemm(whole(rng, 24, 16))
    layer.warm_up(make(whole(rng, 40, 24)))
    plans.clear()
    for rows in range(1, 41):
        layer(make(whole(rng, rows, 24)))
    assert not plans


@pytest.mark.parametrize(("taps", "stride"), [(3, 1), (5, 1), (4, 2)])
def test_a_convolution_warms_up_on_the_images_that_hold_its_filter(taps, stride, plans, rng):
    layer = gs.Conv2d(whole(rng, taps, taps, 2, 4), stride=stride)
    layer.warm_up(whole(rng, 1, 9, 9, 2))
    plans.clear()
    for height, width in np.ndindex(10 - taps, 10 - taps):
        layer(whole(rng, 1, height + taps, width + taps, 2))
    assert not plans


@pytest.mark.parametrize(
    "make",
    [
        lambda batch, length: np.ones((batch, length, 72), np.float32)[..., :24],
        lambda batch, length: np.ones((length, batch, 24), np.float32).swapaxes(0, 1),
    ],
    ids=["some columns", "tokens first"],
)
def test_warming_up_on_strides_that_follow_the_sizes(make, plans, rng):
    layer = gs.Gemm(whole(rng, 24, 16))
    layer.warm_up(make(8, 10))
    plans.clear()
    for batch, length in np.ndindex(8, 10):
        layer(make(batch + 1, length + 1))
    assert not plans


@pytest.mark.parametrize(
    ("filters", "options"),
    [
        ((3, 3, 1, 4), {"groups": 4, "padding": 1}),
        ((3, 3, 4, 4), {"padding": 1, "stride": 2}),
        ((3, 3, 4, 4), {"padding": 2}),
        ((1, 1, 4, 4), {"stride": 2}),
    ],
    ids=["depthwise", "strided", "padded", "pointwise"],
)
def test_a_convolution_warms_up_for_each_class_of_its_result(filters, options, plans, rng):
    w = whole(rng, *filters)

    def call(function, height, width):
        x = whole(rng, 2, height, width, 4)
        function(x, residual=reference.conv2d(x, w, **options).value.astype(np.float32, order="C"))

    layer = gs.Conv2d(w, **options)
    call(layer.warm_up, 8, 16)
    plans.clear()
    for height, width in np.ndindex(8, 16):
        call(layer, height + 1, width + 1)
    assert not plans


def test_a_plan_keeps_none_of_the_caller_s_arrays(plans, rng):
    arrays = [whole(rng, 20, 20) for _ in range(4)]
    gs.matmul(*arrays[:2], bias=arrays[2], out=arrays[3])
    held = [weakref.ref(array) for array in arrays]
    del arrays
    assert plans and not any(each() is not None for each in held)


def test_a_full_cache_drops_one_key_at_a_time():
    cache = PlanCache(3)
    for key in range(5):
        cache.add(key, "first")
    cache.add(4, "second")
    assert dict(cache) == {2: ("first",), 3: ("first",), 4: ("second", "first")}


def test_threads_may_change_the_cache_while_keys_are_compared():
    run_python("""
        import sys, time
        from concurrent.futures import ThreadPoolExecutor
        from gemmsmith.core.plan_cache import PlanCache

        class Key(int):
            __hash__ = int.__hash__

            def __eq__(self, other):
                time.sleep(0)  # lets another thread run
                return int(self) == int(other)

        def churn(step):
            for i in range(3000):
                cache.add((Key(i * step % 13), 1), i)
                cache.get((Key(i % 13), 1))

        sys.setswitchinterval(1e-6)
        cache = PlanCache(4)
        with ThreadPoolExecutor(6) as pool:
            list(pool.map(churn, range(1, 7)))
        cache.add("last", 0)
        assert len(cache) == 4
    """)


def test_many_threads_evict_each_other_s_plans(monkeypatch, rng):
    forget_plans(monkeypatch)
    monkeypatch.setattr(product, "_PLANS", PlanCache(2))
    matmul._SITE.shortcuts = PlanCache(2)
    a, b = whole(rng, 40, 20), whole(rng, 20, 20)

    def call(m):
        np.testing.assert_array_equal(gs.matmul(a[:m], b), a[:m] @ b)

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(call, rng.integers(1, 41, 200)))
    finally:
        sys.setswitchinterval(interval)


def test_the_checker_s_cases_at_the_ends_of_each_class(exhaustive):
    report = verify.check_size_classes(level="full" if exhaustive else "quick")
    assert report.ok, report
