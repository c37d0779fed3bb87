"""The native thread pool.

The caller never waits for a worker that has not begun: a sleeping or descheduled one costs only its share. A
caller that finds the pool busy works alone.
"""

from __future__ import annotations

from ..compiler.ir import (
    I32,
    I64,
    PTR,
    VOID,
    Field,
    Function,
    Module,
    Record,
    Value,
    branch,
    call,
    constant,
    fence,
    forever,
    give,
    loop,
    minimum,
    when,
)
from ..compiler.isa import Isa
from ..host import system
from ..host.system.base import AFFINITY_BYTES
from ..host.threads import MOST_THREADS
from .frame import Frame
from .spinning import Spinner
from .team import COUNTER_BYTES, Team, work_through

SCRATCH_BYTES = 14 << 20
_SPIN_NANOSECONDS = 400_000  # outlasts the Python between two layers of a model
_IDLE, _POSTED, _RUNNING = 0, 1, 2
USABLE_SCRATCH = SCRATCH_BYTES - COUNTER_BYTES


class Pool(Record):
    """Followed by its `Worker` records. All zero but for `scratch_key`, it is a pool without workers."""

    scratch_key = Field()
    busy = Field()
    workers = Field()

    def worker(self, thread: Value) -> Worker:
        return Worker(self.address + thread * WORKER_BYTES)


class Worker(Record):
    state = Field()
    team = Field(PTR)
    asleep = Field()
    thread = Field()
    pool = Field(PTR)

    @property
    def mutex(self) -> Value:
        address: Value = self.address + 128
        return address

    @property
    def condition(self) -> Value:
        address: Value = self.address + 192
        return address


WORKER_BYTES = 256
POOL_BYTES = WORKER_BYTES * (MOST_THREADS + 1) + AFFINITY_BYTES


def define_run(module: Module, isa: Isa) -> Function:
    """`run(team)` performs a lap whose steps and tasks are set; it gives 0 if scratch cannot be had."""
    scratch = _define_scratch(module)
    with module.function("take_part", PTR, I64) as take_part:
        team, thread = Team(take_part.arguments[0]), take_part.arguments[1]
        with when(thread < team.threads):
            own = scratch(Frame(team.frame).pool)
            with when(own != 0):  # or else the others will do its share
                work_through(isa, team, thread, own)
    with module.function("take_part_in_openmp", PTR) as in_openmp:
        team = Team(in_openmp.arguments[0])
        take_part(team.address, call(Frame(team.frame).openmp_thread, I32).to(I64))
    with module.function("wake_followers", PTR, I64, I64) as wake:
        _wake_followers(Pool(wake.arguments[0]), *wake.arguments[1:])
    with module.function("worker", PTR, result=PTR) as worker:
        _serve(isa, Worker(worker.arguments[0]), wake, take_part)

    with module.function("run", PTR, result=I64) as run:
        team = Team(run.arguments[0])
        frame = Frame(team.frame)
        pool, threads = Pool(frame.pool), team.wanted_threads()
        own = scratch(pool.address)
        with when(own == 0):
            give(constant(I64, 0))
        counters = own + USABLE_SCRATCH
        with when((threads > 1) & (frame.openmp_parallel != 0)):
            team.form(threads, counters)
            # OpenMP rebuilds its team when the size changes, so always ask for the size that torch does.
            size, flags = frame.openmp_team.to(I32), constant(I32, 0)
            call(frame.openmp_parallel, VOID, in_openmp.address, team.address, size, flags)
            give(constant(I64, 1))
        with when(threads > 1), when(pool.address_of("busy").replace_if(0, 1)):
            _hire(pool, threads - 1, worker)
            team.form(minimum(threads, pool.workers + 1), counters)
            _lead(isa, pool, team, wake, take_part)
            pool.address_of("busy").release(0)
            give(constant(I64, 1))
        team.form(constant(I64, 1), counters)
        take_part(team.address, 0)
        give(constant(I64, 1))
    return run


def _define_scratch(module: Module) -> Function:
    """The calling thread's scratch: touched only as far as it is used, and freed when the thread ends."""
    calls = system.running().calls
    with module.function("free_scratch", PTR, exported=True) as function:
        calls.free(function.arguments[0])
    with module.function("scratch", PTR, result=PTR) as function:
        key = Pool(function.arguments[0]).scratch_key
        known = calls.thread_value(key)
        with when(known != 0):
            give(known)
        memory = calls.allocate(SCRATCH_BYTES)
        calls.set_thread_value(key, memory)
        give(memory)
    return function


def _hire(pool: Pool, wanted: Value, serve: Function) -> None:
    """Start workers up to `wanted`, or as many as the system allows."""
    calls, affinity = system.running().calls, pool.address + (POOL_BYTES - AFFINITY_BYTES)
    with forever() as leave_if:
        leave_if(pool.workers >= wanted)
        worker = pool.worker(pool.workers + 1)
        worker.thread, worker.pool = pool.workers + 1, pool.address
        calls.initialise(worker.mutex, worker.condition)
        leave_if(~calls.start_thread(serve, worker.address, affinity))
        pool.workers = pool.workers + 1


def _lead(isa: Isa, pool: Pool, team: Team, wake: Function, take_part: Function) -> None:
    threads = team.threads
    with loop(1, threads) as thread:
        pool.worker(thread).team = team.address
        pool.worker(thread).address_of("state").release(_POSTED)
    fence()
    wake(pool.address, 0, threads)
    take_part(team.address, 0)
    with loop(1, threads) as thread:
        state = pool.worker(thread).address_of("state")
        with when(state.acquire() == _POSTED):
            state.replace_if(_POSTED, _IDLE)
        with when(state.acquire() != _IDLE):
            spinner = Spinner(isa)
            with forever() as leave_if:
                leave_if(state.acquire() == _IDLE)
                spinner.spin()


def _wake_followers(pool: Pool, thread: Value, threads: Value) -> None:
    """Each thread wakes two more, so that no one makes all the system calls."""
    calls = system.running().calls
    with loop(2 * thread + 1, minimum(2 * thread + 3, threads)) as follower:
        worker = pool.worker(follower)
        with when(worker.address_of("asleep").acquire() != 0):
            calls.lock(worker.mutex)
            calls.unlock(worker.mutex)
            calls.signal(worker.condition)


def _serve(isa: Isa, worker: Worker, wake: Function, take_part: Function) -> None:
    calls, state = system.running().calls, worker.address_of("state")
    with forever():
        spinner = Spinner(isa)
        with forever() as leave_if:
            leave_if(state.acquire() == _POSTED)
            leave_if(spinner.spin() > _SPIN_NANOSECONDS)
        with branch(state.replace_if(_POSTED, _RUNNING)) as (claimed, unclaimed):
            with claimed:
                wake(worker.pool, worker.thread, Team(worker.team).threads)
                take_part(worker.team, worker.thread)
                state.release(_IDLE)
            with unclaimed, when(spinner.waited.value > _SPIN_NANOSECONDS):
                calls.lock(worker.mutex)
                worker.address_of("asleep").release(1)
                fence()  # pairs with the leader's, so that one of the two sees the other's store
                with when(state.acquire() != _POSTED):
                    calls.wait(worker.condition, worker.mutex)
                worker.address_of("asleep").release(0)
                calls.unlock(worker.mutex)
