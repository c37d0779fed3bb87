"""The five invariants of the design, and the proof that the test of each fails when it is broken."""

import dataclasses
import multiprocessing
import os
import signal

import numpy as np
import pytest

import gemmsmith as gs
from gemmsmith.core import kernel as kernel_module
from gemmsmith.core.geometry import Frame, Walk
from gemmsmith.core.kernel import Capability, objections
from gemmsmith.core.scope import Scope
from gemmsmith.operators.devices import find_backend
from gemmsmith.verify import Case, Placed, Trial, check, legal
from gemmsmith.verify.probes import EXAMPLES
from tests.support import assert_same_bits

CAUGHT = 42  # an exit status
QUANTISED = Case(a="uint8", b="int8", a_scale="tensor", a_zero="row", b_scale="column", b_zero="column")


def undeclared_capabilities_exclude_a_kernel():
    for capability in Capability:
        typed = Case(a="float32" if capability.name.startswith("QUANTIZE") else "int8", b="int8")
        problem = Trial(legal(typed.but(b_scale="column").but(**EXAMPLES[capability][0]))).problem()
        types = tuple(types for kernel in gs.kernels() for types in kernel.types)
        kernel = kernel_module.Kernel(
            name="partial", types=types, capabilities=frozenset(Capability) - {capability}
        )
        assert list(objections(kernel, problem, kernel_module.needs(problem))) == [
            f"does not support {capability.value}"
        ]


def the_two_views_are_independent():
    for changes in EXAMPLES[Capability.VIEWS]:
        assert check(Case(**changes)) is None


def no_operand_needs_padding():
    for entry in ("matmul", "layer"):
        for edge in ("start", "end"):
            assert check(Case(entry=entry, edge=edge, m=7, n=19, k=5, bias="row")) is None


def a_cached_decision_depends_only_on_its_key():
    values = np.arange(2 * 5 * 7, dtype=np.float32).reshape(2, 5, 7)
    layer = gs.Gemm(np.eye(7, dtype=np.float32))
    for layout in ("dense", "padded", "dense", "transposed", "padded"):
        a, out = Placed(values, layout).array, Placed(0 * values, layout).array
        np.testing.assert_array_equal(layer(a), values)
        np.testing.assert_array_equal(layer(a, out=out), values)


def side_data_is_indexed_logically():
    for changes in EXAMPLES[Capability.VIEWS]:
        assert check(QUANTISED.but(out="int32", **changes)) is None
    trial = Trial(QUANTISED.but(view="a", batch="a", a_layout="padded"))
    stage = gs.Requantize.fixed_point(1583594044, 10, 3)
    sums = gs.matmul(trial.a, trial.b, out_dtype="int32")
    nothing = np.zeros((*sums.shape[:-1], 0), np.int8), np.zeros((0, sums.shape[-1]), np.int8)
    unfused = gs.matmul(*nothing, bias=sums, requantize=stage)
    assert_same_bits(gs.matmul(trial.a, trial.b, requantize=stage).data, unfused.data)


def forget_that_accumulating_is_a_need(monkeypatch):
    monkeypatch.delitem(kernel_module._NEEDED, Capability.ACCUMULATE)


def take_outs_planes_to_be_unpadded(monkeypatch):
    of_out = Frame.of_out

    def flat(frame, spec):
        access = of_out(frame, spec)
        return access._replace(rows=Walk.over([(frame.m, access.rows.stride)]))

    monkeypatch.setattr(Frame, "of_out", flat)


def plan_for(monkeypatch, alter):
    backend = type(find_backend("cpu", {}))
    plan = backend.plan
    monkeypatch.setattr(backend, "plan", lambda self, problem, *rest: plan(self, alter(problem), *rest))


def treat_the_last_tile_as_whole(monkeypatch):
    plan_for(monkeypatch, lambda problem: dataclasses.replace(problem, n=problem.n + -problem.n % 4))


def keep_the_first_plan(monkeypatch):
    """Either the key or the guards would be enough to tell the calls apart."""
    monkeypatch.setattr(Scope, "_guard", lambda *_: None)
    monkeypatch.setattr(type(find_backend("cpu", {})), "classifier", lambda _: lambda *arrays: 0)


def walk_zero_points_with_the_planes_of_a(monkeypatch):
    def alter(problem):
        if "a_zero" not in problem.terms:
            return problem
        term, rows = problem.terms["a_zero"], problem.a.access.rows
        physical = Walk(tuple((size, -(-stride // rows.stride) * 4) for size, stride in rows.axes))
        moved = term._replace(access=term.access._replace(rows=physical))
        return dataclasses.replace(problem, terms={**problem.terms, "a_zero": moved})

    plan_for(monkeypatch, alter)


BREAKS = {
    undeclared_capabilities_exclude_a_kernel: forget_that_accumulating_is_a_need,
    the_two_views_are_independent: take_outs_planes_to_be_unpadded,
    no_operand_needs_padding: treat_the_last_tile_as_whole,
    a_cached_decision_depends_only_on_its_key: keep_the_first_plan,
    side_data_is_indexed_logically: walk_zero_points_with_the_planes_of_a,
}


@pytest.mark.parametrize("invariant", BREAKS, ids=lambda invariant: invariant.__name__)
def test_invariant_holds(invariant):
    invariant()


def check_when_broken(invariant):
    BREAKS[invariant](pytest.MonkeyPatch())
    try:
        invariant()
    except AssertionError:
        os._exit(CAUGHT)


@pytest.mark.parametrize("invariant", BREAKS, ids=lambda invariant: invariant.__name__)
def test_breaking_it_is_caught(invariant):
    # In a new process, since broken code may crash, and sound plans may be cached in this one.
    child = multiprocessing.get_context("spawn").Process(target=check_when_broken, args=(invariant,))
    child.start()
    child.join()
    assert child.exitcode in (CAUGHT, -signal.SIGSEGV, -signal.SIGBUS)
