"""pyopencl arrays: used in place, on their own queue, in the order that their events give."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import gemmsmith as gs
from gemmsmith import opencl
from tests.opencl.cases import row_named
from tests.support import assert_same_bits

cl = pytest.importorskip("pyopencl")
to_device = pytest.importorskip("pyopencl.array").to_device


@pytest.fixture
def whole(rng):
    """Small whole numbers, whose products are exact in any order."""
    return lambda *shape: rng.integers(-4, 5, shape).astype(np.float32)


@pytest.fixture
def kernel(queue):
    """One kernel for most of these tests, which has both a reshaping step and scratch."""
    return row_named("reshaped_rhs_f32")


def test_the_result_stays_on_the_queue_of_a(queue, whole, kernel):
    a, b = whole(9, 20), whole(20, 11)
    other = cl.CommandQueue(queue.context)
    result = gs.matmul(to_device(other, a), to_device(queue, b), kernel=kernel)
    assert isinstance(result, cl.array.Array) and result.queue == other
    np.testing.assert_array_equal(result.get(), a @ b)


def test_host_arrays_travel_there_and_back(queue, whole, kernel):
    a, b, out = whole(9, 20), whole(11, 20).T, np.zeros((9, 22), np.float32)
    np.testing.assert_array_equal(gs.matmul(a, b, device="opencl", kernel=kernel), a @ b)
    gs.matmul(a, b, out=out[:, ::2], device="opencl", kernel=kernel)
    np.testing.assert_array_equal(out[:, ::2], a @ b)
    assert not out[:, 1::2].any()


@pytest.mark.parametrize("out_of_order", [False, True])
def test_events_are_honoured_and_the_host_never_waits(out_of_order, queue, whole, kernel):
    a, b = whole(9, 20), whole(20, 20)
    properties = cl.command_queue_properties.OUT_OF_ORDER_EXEC_MODE_ENABLE * out_of_order
    ours, writer = cl.CommandQueue(queue.context, properties=properties), cl.CommandQueue(queue.context)
    late, source, weights, out = (to_device(ours, values) for values in (0 * a, a, b, 0 * a))
    gs.matmul(gs.matmul(late, weights, kernel=kernel), weights, out=out, kernel=kernel).get()

    gate = cl.UserEvent(queue.context)
    late.add_event(cl.enqueue_copy(writer, late.data, source.data, wait_for=[gate]))
    writer.flush()

    def enqueue():
        for _ in range(20):  # more events than pyopencl lets an array collect without waiting
            gs.matmul(gs.matmul(late, weights, kernel=kernel), weights, out=out, kernel=kernel)

    with ThreadPoolExecutor(1) as pool:
        try:
            pool.submit(enqueue).result(timeout=60)
            assert out.events[-1].command_execution_status != cl.command_execution_status.COMPLETE
        finally:
            gate.set_status(cl.command_execution_status.COMPLETE)
    np.testing.assert_array_equal(out.get(), a @ b @ b)


def test_one_layer_reads_dense_then_padded_then_dense(queue, whole, kernel):
    b, planes = whole(20, 11), whole(3, 5, 20)
    layer = gs.Gemm(to_device(queue, b), kernel=kernel)
    padded = to_device(queue, planes)[:, 1:4]
    for a in (to_device(queue, planes[:, 1:4].copy()), padded, to_device(queue, planes[:, 1:4].copy())):
        np.testing.assert_array_equal(layer(a).get(), planes[:, 1:4] @ b)


def test_alignment_is_read_at_every_call(queue, whole):
    b, row = whole(64, 16), whole(70)
    layer, on_device = gs.Gemm(to_device(queue, b), kernel=row_named("gemv_f32_1")), to_device(queue, row)
    for start in (0, 1, 4):
        np.testing.assert_array_equal(layer(on_device[start : start + 64]).get(), row[start : start + 64] @ b)


def test_row_sums_with_more_batches_than_planes(queue, rng):
    planes = rng.integers(0, 256, (5, 2, 7, 21), np.uint8)
    b = rng.integers(-128, 128, (21, 6), np.int8)
    out = to_device(queue, np.zeros((5, 6, 6), np.int32))
    weights = gs.Quantized(to_device(queue, b), 1.0, -77)
    gs.matmul(to_device(queue, planes)[:, :, :3], weights, out=out, kernel=row_named("native_s8"))
    expected = planes[:, :, :3].astype(np.int32) @ (b.astype(np.int32) + 77)
    np.testing.assert_array_equal(out.get(), expected.reshape(out.shape))


def test_an_out_that_overlaps_an_input(queue, whole, kernel):
    a, b = whole(70, 70), whole(70, 70)
    buffer = to_device(queue, a)
    alias = cl.array.Array(queue, a.shape, a.dtype, data=buffer.data.get_sub_region(0, a.nbytes))
    gs.matmul(buffer, to_device(queue, b), out=alias, kernel=kernel)
    np.testing.assert_array_equal(alias.get(), a @ b)


def test_programs_and_scratch_serve_every_shape(queue, whole, kernel, monkeypatch):
    runtime = opencl.backend(0, ()).runtime

    def multiply(m, n, k):
        a, b = whole(m, k), whole(k, n)
        np.testing.assert_array_equal(gs.matmul(a, b, device="opencl", kernel=kernel), a @ b)

    multiply(90, 200, 100)
    programs = len(runtime._kernels)
    monkeypatch.setattr(runtime, "allocate", None)
    for shape in [(1, 2, 2), (33, 65, 17), (64, 128, 64), (7, 1, 99)]:
        multiply(*shape)
    assert len(runtime._kernels) == programs


def test_many_batches(queue, whole):
    a, b = whole(131072, 1, 1), whole(131072, 1, 1)
    np.testing.assert_array_equal(gs.matmul(a, b, device="opencl"), a * b)


def test_concurrent_callers_share_a_queue(queue, whole, kernel):
    pairs = [(whole(9, 20 + index), whole(20 + index, 11)) for index in range(4)]

    def repeat(pair):
        results = (gs.matmul(*pair, device="opencl", kernel=kernel) for _ in range(50))
        return all(np.array_equal(result, pair[0] @ pair[1]) for result in results)

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(repeat, pairs))


def test_weights_are_a_snapshot_that_unpacks_and_pickles(queue, whole):
    b = whole(2, 21, 70)
    on_device = to_device(queue, b)
    packed = gs.Gemm(on_device, kernel=row_named("reshaped_rhs_image_f32")).weights
    on_device.set(0 * b)
    assert_same_bits(pickle.loads(pickle.dumps(packed)).unpack(), b)
    assert packed.nbytes >= b.nbytes


def test_4_bit_weights_take_half_a_byte_and_unpack(queue, rng):
    weights = gs.quantize(rng.standard_normal((96, 64), np.float32), "uint4", block=32)
    packed = gs.pack(weights, device="opencl")
    assert packed.nbytes == weights.data.size // 2 + 5 * weights.scale.size
    assert_same_bits(packed.unpack().dequantize(), weights.dequantize())


@pytest.mark.parametrize("shape", [(0, 3, 4), (3, 0, 4), (3, 4, 0)])
def test_empty_layers(shape, queue, kernel):
    m, n, k = shape
    layer = gs.Gemm(np.ones((k, n), np.float32), device="opencl", kernel=kernel)
    np.testing.assert_array_equal(layer(np.ones((m, k), np.float32)), np.full((m, n), k))
    assert layer.weights.unpack().shape == (k, n)
