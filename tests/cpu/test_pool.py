"""The thread pool as a guest in other people's processes.

Where time matters it is processor time, which a busy machine does not stretch.
"""

import multiprocessing
import textwrap
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor, wait

import numpy as np
import pytest

import gemmsmith as gs
from tests.support import assert_same_bits, linux_only, posix_only, run_python

# `product()` is large enough to be shared among threads, and checks its own result.
PRELUDE = """
import os, signal, threading, time
a = (np.arange(200 * 300) % 7).astype(np.float32).reshape(200, 300)
wanted = (a.astype(int) @ a.T.astype(int)).astype(np.float32)
layer = gs.Gemm(a.T)

def product():
    assert (layer(a) == wanted).all() and (gs.matmul(a, a.T) == wanted).all()

def forever(call):
    def repeat():
        while True:
            call()
    threading.Thread(target=repeat, daemon=True).start()

def ones(*shape):
    return np.broadcast_to(np.float32(1), shape)

product()
"""


def run_with_pool(code, threads=4):
    return run_python(PRELUDE + textwrap.dedent(code), GEMMSMITH_NUM_THREADS=threads, OPENBLAS_NUM_THREADS=1)


@pytest.fixture
def inputs(rng):
    return [rng.normal(size=(rows, 300)).astype(np.float32) for rows in range(1, 160, 10)]


@pytest.fixture
def weights(rng):
    return rng.normal(size=(300, 400)).astype(np.float32)


@pytest.mark.parametrize("shared", [True, False])
def test_sixteen_callers(shared, inputs, weights, threads):
    threads(4)
    layer = gs.Gemm(weights, activation="gelu")
    wanted = [gs.Gemm(weights, activation="gelu")(a) for a in inputs]

    def caller(start):
        own = layer if shared else gs.Gemm(weights, activation="gelu")
        for index in np.roll(range(16), start):
            assert_same_bits(own(inputs[index]), wanted[index])

    with ThreadPoolExecutor(16) as pool:
        list(pool.map(caller, range(16)))


def test_changing_the_thread_count_during_calls(inputs, weights, threads, rng):
    layer = gs.Gemm(weights)
    wanted = layer(inputs[-1])
    with ThreadPoolExecutor(3) as pool:
        calls = [pool.submit(lambda: assert_same_bits(layer(inputs[-1]), wanted)) for _ in range(200)]
        while wait(calls, 0.001).not_done:
            threads(rng.integers(1, 9))
    for call in calls:
        call.result()


@linux_only
@pytest.mark.parametrize("threads", [1, 3])
def test_the_thread_count_bounds_the_threads_made(threads):
    code = "gs.matmul(ones(600, 600), ones(600, 600)); print(len(os.listdir('/proc/self/task')))"
    assert run_with_pool(code, threads) == str(threads)


@posix_only
def test_fork_during_calls():
    run_with_pool("""
        forever(product)
        for _ in range(20):
            child = os.fork()
            if child == 0:
                signal.alarm(200)
                product()
                os._exit(0)
            product()
            assert os.waitpid(child, 0)[1] == 0
    """)


def test_spawn(inputs, weights):
    layer = gs.Gemm(weights)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        assert_same_bits(pool.submit(layer, inputs[-1]).result(), layer(inputs[-1]))


@pytest.mark.parametrize("call", ["product", "lambda: gs.matmul(ones(2000, 10**8), ones(10**8, 2000))"])
def test_python_runs_on_and_exits_with_calls_in_flight(call):
    # The long product takes hours, so getting past the sleeps also shows that it released the GIL.
    run_with_pool(f"""
        for _ in range(3):
            forever({call})
        start = time.process_time()
        while time.process_time() < start + 1:
            time.sleep(0.01)
    """)


@pytest.mark.parametrize("threads", [1, 2])
def test_ctrl_c_is_answered_within_a_second(threads):
    code = """
        wide = gs.Gemm(ones(20_000, 500))
        long_products = {
            "long K": lambda size: gs.matmul(ones(2000, size // 50), ones(size // 50, 2000)),
            "batches": lambda size: gs.matmul(ones(size // 1000, 4, 100_000), ones(size // 1000, 100_000, 4)),
            "layer": lambda size: wide(ones(size // 1000, 20_000)),
        }

        def interrupt():
            global sent
            start = time.process_time()
            while time.process_time() < start + 0.4:
                time.sleep(0.01)
            sent = time.process_time()
            signal.raise_signal(signal.SIGINT)

        signal.signal(signal.SIGINT, signal.default_int_handler)
        for name, call in long_products.items():
            call(1000)
            threading.Thread(target=interrupt).start()
            try:
                call(10**8)
                raise AssertionError(f"{name} ran to its end")
            except KeyboardInterrupt:
                assert time.process_time() - sent < gs.get_num_threads(), name
            product()
    """
    run_with_pool(code, threads)


def test_an_idle_pool_uses_no_processor_time():
    run_with_pool("""
        time.sleep(0.3)
        start = time.process_time()
        time.sleep(0.5)
        assert time.process_time() - start < 0.02
    """)


@linux_only
def test_no_collapse_when_the_cores_are_taken():
    # Eight threads on one core: a thread that spins while it waits for another burns its whole time slice.
    run_with_pool("""
        for thread in os.listdir("/proc/self/task"):
            os.sched_setaffinity(int(thread), [min(os.sched_getaffinity(0))])

        def cost(count):
            gs.set_num_threads(count)
            product()
            start = time.process_time()
            for _ in range(200):
                layer(a)
            return time.process_time() - start

        alone, crowded = cost(1), cost(8)
        assert crowded < 4 * alone, (alone, crowded)
    """)


def test_the_callers_floating_point_mode_is_kept_and_does_not_split_the_bits():
    run_with_pool("""
        import ctypes, platform
        libc = ctypes.CDLL("ucrtbase" if os.name == "nt" else None)
        towards_zero = {"x86_64": 0xC00, "AMD64": 0x300}.get(platform.machine(), 0xC00000)
        x = np.random.default_rng(0).normal(size=(600, 600)).astype(np.float32)
        libc.fesetround(towards_zero)
        shared = gs.matmul(x, x)
        gs.set_num_threads(1)
        assert (gs.matmul(x, x) == shared).all()
        assert libc.fegetround() == towards_zero
        assert np.float32(1e-20) * np.float32(1e-20) > 0  # subnormals are not flushed
    """)
