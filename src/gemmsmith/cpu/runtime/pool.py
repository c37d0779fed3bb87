"""The native thread pool.

Each thread starts on its own range of the tasks, so that it meets the same weights from call to call, and
then takes what is left of the others'. The caller never waits for a worker that has not begun: a sleeping or
descheduled one costs only its share. A caller that finds the pool busy works alone.
"""

from __future__ import annotations

import sys
import time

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
    Variable,
    branch,
    call,
    constant,
    fence,
    forever,
    give,
    loop,
    minimum,
    select,
    stack,
    when,
)
from ..compiler.isa import Isa
from ..gemm.records import Job, Work
from ..host.system import HUGE_PAGE_ADVICE
from ..host.threads import MOST_THREADS

SCRATCH_BYTES = 14 << 20
_HUGE_PAGE = 2 << 20
_SPIN_NANOSECONDS = 400_000  # outlasts the Python between two layers of a model
_POLITE_NANOSECONDS = 20_000  # after this, a spinning thread offers its core to others
_IDLE, _POSTED, _RUNNING = 0, 1, 2
_RANGE_BYTES = 128  # a pair of cache lines, since they are fetched in pairs
USABLE_SCRATCH = SCRATCH_BYTES - _RANGE_BYTES * MOST_THREADS


class Pool(Record):
    """Followed by a `Slot` for each worker. All zero but for `scratch_key`, it is a pool without workers."""

    scratch_key = Field()
    busy = Field()
    workers = Field()

    def slot(self, thread: Value) -> Slot:
        return Slot(self.address + thread * SLOT_BYTES)


class Slot(Record):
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


SLOT_BYTES = 256
AFFINITY_BYTES = 1024  # a mask of cores for new workers, after the slots
POOL_BYTES = SLOT_BYTES * (MOST_THREADS + 1) + AFFINITY_BYTES


class Team(Record):
    """One call, as its threads see it."""

    job = Field(PTR)
    operands = Field(PTR)
    threads = Field()
    ranges = Field(PTR)


class Range(Record):
    next = Field()
    end = Field()


def define_run(module: Module, isa: Isa, task: Function) -> Function:
    """`run(job, operands, first, stop)` performs those tasks; it gives 0 if scratch cannot be had."""
    scratch = _define_scratch(module)
    with module.function("take_part", PTR, I64) as take_part:
        _take_part(isa, task, scratch, Team(take_part.arguments[0]), take_part.arguments[1])
    with module.function("take_part_in_openmp", PTR) as in_openmp:
        team = Team(in_openmp.arguments[0])
        take_part(team.address, call(Job(team.job).openmp_thread, I32).to(I64))
    with module.function("wake_followers", PTR, I64, I64) as wake:
        _wake_followers(Pool(wake.arguments[0]), *wake.arguments[1:])
    with module.function("worker", PTR, result=PTR) as worker:
        _serve(isa, Slot(worker.arguments[0]), wake, take_part)

    with module.function("run", PTR, PTR, I64, I64, result=I64) as run:
        job, operands, first, stop = Job(run.arguments[0]), *run.arguments[1:]
        pool = Pool(job.pool)
        own = scratch(pool.address)
        with when(own == 0):
            give(constant(I64, 0))
        team = Team(stack(Team.size))
        team.job, team.operands, team.ranges = job.address, operands, own + USABLE_SCRATCH
        threads = minimum(job.threads, stop - first)
        with when((threads > 1) & (job.openmp_parallel != 0)):
            _deal(team, threads, first, stop)
            # The runtime rebuilds its team when the size changes, so always ask for the size that torch does.
            call(
                job.openmp_parallel,
                VOID,
                in_openmp.address,
                team.address,
                job.openmp_team.to(I32),
                constant(I32, 0),
            )
            give(constant(I64, 1))
        with when(threads > 1), when(pool.address_of("busy").replace_if(0, 1)):
            _hire(pool, threads - 1, worker)
            _deal(team, minimum(threads, pool.workers + 1), first, stop)
            _lead(isa, pool, team, wake, take_part)
            pool.address_of("busy").release(0)
            give(constant(I64, 1))
        _deal(team, constant(I64, 1), first, stop)
        take_part(team.address, 0)
        give(constant(I64, 1))
    return run


def _define_scratch(module: Module) -> Function:
    """The calling thread's scratch: touched only as far as it is used, and freed when the thread ends."""
    with module.function("scratch", PTR, result=PTR) as function:
        key = Pool(function.arguments[0]).scratch_key
        known = call("pthread_getspecific", PTR, key)
        with when(known != 0):
            give(known)
        place, size = stack(8), constant(I64, SCRATCH_BYTES)
        with when(call("posix_memalign", I32, place, constant(I64, _HUGE_PAGE), size) != 0):
            give(constant(PTR, 0))
        memory = place.load(PTR)
        if HUGE_PAGE_ADVICE:
            call("madvise", I32, memory, size - _HUGE_PAGE, constant(I32, HUGE_PAGE_ADVICE))
        call("pthread_setspecific", I32, key, memory)
        give(memory)
    return function


def _range_of(team: Team, thread: Value) -> Range:
    return Range(team.ranges + thread * _RANGE_BYTES)


def _deal(team: Team, threads: Value, first: Value, stop: Value) -> None:
    team.threads = threads
    start = Variable(first)
    with loop(1, threads) as thread:
        share = _range_of(team, thread - 1)
        share.next, share.end = start.value, first + (stop - first) * thread // threads
        start.set(share.end)
    last = _range_of(team, threads - 1)
    last.next, last.end = start.value, stop


def _take_part(isa: Isa, task: Function, scratch: Function, team: Team, thread: Value) -> None:
    job, threads = Job(team.job), team.threads
    with when(thread >= threads):
        give()
    work = Work(scratch(job.pool))
    with when(work.address == 0):
        give()  # the others will do its share
    work.job_address, work.operands, work.tabled, work.staged_b = job.address, team.operands, -1, -1
    float_mode = isa.enter_default_float_mode()
    _call_if_set(job.enter, work)
    with loop(thread, thread + threads) as turn:
        share = _range_of(team, select(turn < threads, turn, turn - threads))
        with forever() as leave_if:
            leave_if(share.address_of("next").acquire() >= share.end)
            index = share.address_of("next").fetch_add(1)
            leave_if(index >= share.end)
            task(work.address, index, (index + 1 < share.end).to(I64))
    _call_if_set(job.leave, work)
    if float_mode is not None:
        isa.restore_float_mode(float_mode)


def _call_if_set(function: Value, work: Work) -> None:
    with when(function != 0):
        call(function, VOID, work.address)


def _hire(pool: Pool, wanted: Value, worker: Function) -> None:
    """Start workers up to `wanted`, or as many as the system allows."""
    nothing, handle = constant(PTR, 0), stack(8)
    with forever() as leave_if:
        leave_if(pool.workers >= wanted)
        slot = pool.slot(pool.workers + 1)
        slot.thread, slot.pool = pool.workers + 1, pool.address
        call("pthread_mutex_init", I32, slot.mutex, nothing)
        call("pthread_cond_init", I32, slot.condition, nothing)
        leave_if(call("pthread_create", I32, handle, nothing, worker.address, slot.address) != 0)
        if sys.platform == "linux":  # it refuses an empty mask, which leaves the inherited one
            mask = pool.address + (POOL_BYTES - AFFINITY_BYTES)
            call("pthread_setaffinity_np", I32, handle.load(PTR), constant(I64, AFFINITY_BYTES), mask)
        call("pthread_detach", I32, handle.load(PTR))
        pool.workers = pool.workers + 1


def _lead(isa: Isa, pool: Pool, team: Team, wake: Function, take_part: Function) -> None:
    threads = team.threads
    with loop(1, threads) as thread:
        pool.slot(thread).team = team.address
        pool.slot(thread).address_of("state").release(_POSTED)
    fence()
    wake(pool.address, 0, threads)
    take_part(team.address, 0)
    with loop(1, threads) as thread:
        state = pool.slot(thread).address_of("state")
        with when(state.acquire() == _POSTED):
            state.replace_if(_POSTED, _IDLE)
        with when(state.acquire() != _IDLE):
            spinner = _Spinner(isa)
            with forever() as leave_if:
                leave_if(state.acquire() == _IDLE)
                spinner.spin()


def _wake_followers(pool: Pool, thread: Value, threads: Value) -> None:
    """Each thread wakes two more, so that no one makes all the system calls."""
    with loop(2 * thread + 1, minimum(2 * thread + 3, threads)) as follower:
        slot = pool.slot(follower)
        with when(slot.address_of("asleep").acquire() != 0):
            call("pthread_mutex_lock", I32, slot.mutex)
            call("pthread_mutex_unlock", I32, slot.mutex)
            call("pthread_cond_signal", I32, slot.condition)


def _serve(isa: Isa, slot: Slot, wake: Function, take_part: Function) -> None:
    state = slot.address_of("state")
    with forever():
        spinner = _Spinner(isa)
        with forever() as leave_if:
            leave_if(state.acquire() == _POSTED)
            leave_if(spinner.spin() > _SPIN_NANOSECONDS)
        with branch(state.replace_if(_POSTED, _RUNNING)) as (claimed, unclaimed):
            with claimed:
                wake(slot.pool, slot.thread, Team(slot.team).threads)
                take_part(slot.team, slot.thread)
                state.release(_IDLE)
            with unclaimed, when(spinner.waited.value > _SPIN_NANOSECONDS):
                call("pthread_mutex_lock", I32, slot.mutex)
                slot.address_of("asleep").release(1)
                fence()  # pairs with the leader's, so that one of the two sees the other's store
                with when(state.acquire() != _POSTED):
                    call("pthread_cond_wait", I32, slot.condition, slot.mutex)
                slot.address_of("asleep").release(0)
                call("pthread_mutex_unlock", I32, slot.mutex)


class _Spinner:
    def __init__(self, isa: Isa) -> None:
        self._isa, self._began, self._turns = isa, _now(), Variable(0)
        self.waited = Variable(0)

    def spin(self) -> Value:
        """Wait a moment; gives about how many nanoseconds have passed in all."""
        self._isa.pause()
        self._turns.add(1)
        with when(self._turns.value & 127 == 0):
            self.waited.set(_now() - self._began)
            with when(self.waited.value > _POLITE_NANOSECONDS):
                call("sched_yield", I32)
        return self.waited.value


def _now() -> Value:
    reading = stack(16)
    call("clock_gettime", I32, constant(I32, time.CLOCK_MONOTONIC), reading)
    nanoseconds: Value = reading.load(I64) * 1_000_000_000 + (reading + 8).load(I64)
    return nanoseconds
