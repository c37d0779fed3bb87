"""The ring of stages in shared memory, and the barriers that order the warps around it."""

from __future__ import annotations

from typing import Any

from ...core.dtypes import INT32
from .block import Block
from .builder import Predicate, Ptx, Value, at
from .tiles import Tiles

_BARRIER = 8  # bytes
_WARPS = 4  # in a warpgroup


class Pipeline:
    """A stage is `full` once its copies have landed, and `empty` once every warp that reads it is done.

    Each thread keeps its own place in the ring: a stage, and the parity of the number of laps.
    """

    def __init__(self, ptx: Ptx, block: Block, tiles: Tiles) -> None:
        self._ptx, self._block, self._tiles = ptx, block, tiles
        self.shared = ptx.special("shared")
        self._full = self.shared + block.barriers_start
        self._empty = self._full + block.stages * _BARRIER
        self._turns = self._empty + block.stages * _BARRIER
        self.stage, self._lap, self._turn = ptx.variable(0), ptx.variable(0), ptx.variable(0)

    def start(self, warp: Value) -> None:
        """Every thread of the cluster comes through here before any barrier is used."""
        ptx, block = self._ptx, self._block
        readers = _WARPS * block.team_size * block.sharers
        barriers = (
            (self._full, block.stages, 1),
            (self._empty, block.stages, readers),
            (self._turns, 2, _WARPS),
        )
        with ptx.when(warp == 0), ptx.when(ptx.elect()):
            for first, count, arrivals in barriers:
                for index in range(count):
                    ptx.emit("mbarrier.init.shared::cta.b64", at(first, index * _BARRIER), arrivals)
            ptx.emit("fence.mbarrier_init.release.cluster")
        ptx.emit("bar.sync", 0)
        if block.sharers > 1:
            meet_cluster(ptx, ordered=False)

    def advance(self) -> None:
        self.stage.set(self.stage + 1)
        around = self.stage == self._block.stages
        self.stage.set(0, when=around)
        self._lap.set(self._lap ^ 1, when=around)

    def skip(self, steps: Value) -> None:
        """Pass over the stages of the other team's tile."""
        ahead = self.stage + steps
        self._lap.set(self._lap ^ (ahead // self._block.stages & 1))
        self.stage.set(ahead % self._block.stages)

    def acquire(self, nbytes: Value) -> Value:
        """Wait until this stage may be filled. Gives the barrier that its copies report to."""
        self._wait(self._empty + self.stage * _BARRIER, self._lap ^ 1)
        full = self._full + self.stage * _BARRIER
        self._ptx.emit("mbarrier.arrive.expect_tx.shared::cta.b64", "_", at(full), nbytes)
        return full

    def await_data(self) -> None:
        self._wait(self._full + self.stage * _BARRIER, self._lap)

    def fillers(self, lane: Value) -> tuple[Predicate, Value]:
        """A lane for each block that copies into this one, and where that block's `empty` barriers start."""
        ptx, block, tiles = self._ptx, self._block, self._tiles
        if block.sharers == 1:
            return lane == 0, self._empty
        beside = tiles.rank(across=(tiles.across + lane + (1 - block.down)) & block.across - 1)
        rank = ptx.select(lane < block.down, tiles.rank(down=lane), beside)
        return lane < block.sharers, in_block(ptx, self._empty, rank)

    def release(self, stage: Value, fillers: tuple[Predicate, Value], when: Predicate | None = None) -> None:
        """Tell them that the warp has read `stage`."""
        signals, empty = fillers
        instruction = f"mbarrier.arrive.shared::{'cta' if self._block.sharers == 1 else 'cluster'}.b64"
        self._ptx.emit(
            instruction, "_", at(empty + stage * _BARRIER), when=signals & when if when else signals
        )

    def await_turn(self, team: Value) -> None:
        """A barrier knows only its lap's parity, so a team must not wait on stages that are laps ahead."""
        self._wait(self._turns + team * _BARRIER, self._turn ^ team ^ 1)
        self._turn.set(self._turn ^ 1)

    def pass_turn(self, team: Value, lane: Value) -> None:
        other = self._turns + (team ^ 1) * _BARRIER
        self._ptx.emit("mbarrier.arrive.shared::cta.b64", "_", at(other), when=lane == 0)

    def _wait(self, barrier: Value, parity: Value) -> None:
        ptx = self._ptx
        ptx.spin(lambda: ptx.test("mbarrier.try_wait.parity.shared::cta.b64", at(barrier), parity))


def in_block(ptx: Ptx, address: Value, rank: Any) -> Value:
    """The same place in the shared memory of another block of the cluster."""
    return ptx.compute("mapa.shared::cluster.u32", INT32, address, rank)


def meet_cluster(ptx: Ptx, ordered: bool) -> None:
    """Wait for the cluster's threads that have not exited. If `ordered`, their writes can then be read."""
    ptx.emit("barrier.cluster.arrive" if ordered else "barrier.cluster.arrive.relaxed")
    ptx.emit("barrier.cluster.wait")
