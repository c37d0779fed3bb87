"""The estimate, for cards that need not be here, and the tuner's corrections to it."""

import json

import numpy as np
import pytest

import gemmsmith as gs
from gemmsmith import verify
from gemmsmith.core.kernel import needs, objections
from gemmsmith.core.passes import LONGEST_EXACT_PART
from gemmsmith.cuda import cost, winners
from gemmsmith.cuda.schedule import split_k
from gemmsmith.cuda.table import TABLE, kernels_for
from tests.cuda.emulation import A100, H100

pytestmark = pytest.mark.usefixtures("private_cache")


@pytest.fixture
def private_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("GEMMSMITH_CACHE_DIR", str(tmp_path))


def blank(*shape, dtype=np.float16):
    return np.broadcast_to(np.zeros((), dtype), shape)


def test_names_are_unique_and_ampere_has_every_family_but_float8s():
    assert len({kernel.name for kernel in TABLE}) == len(TABLE)
    assert {kernel.family for kernel in kernels_for(A100)} == {
        k.family for k in TABLE if "e4m3" not in k.family
    }


def test_tiles_follow_the_shape(emulated):
    emulated.backend.card = H100

    def tile(m, n, k, dtype=np.float16):
        chosen = gs.explain(blank(m, k, dtype=dtype), blank(k, n, dtype=dtype), device="cuda").chosen
        return next(kernel.tile for kernel in TABLE if kernel.name == chosen)

    assert tile(1, 8192, 4096)[0] <= 64
    assert min(tile(6000, 6000, 6000)[:2]) >= 128
    assert tile(6000, 6000, 6000, np.float32)[0] == 64


@pytest.mark.parametrize(
    ("shape", "weights", "methods"),
    [
        ((6000, 10240, 2560), "float16", ("wgmma", "pingpong")),
        ((1000, 2051, 512), "float16", ("persistent",)),  # ragged rows leave faster through shared memory
        ((1, 12288, 4096), "int4", ("decoding",)),
        ((5, 40, 64), "int4", ("gemv",)),  # too small to wait for Triton
    ],
)
def test_methods_follow_the_shape(shape, weights, methods, emulated):
    emulated.backend.card = H100
    m, n, k = shape
    b = np.zeros((n, k), weights).T
    b = gs.Quantized(b, 1.0) if weights == "int4" else b
    assert gs.explain(np.zeros((m, k), np.float16), b, device="cuda").chosen.split("_")[1] in methods


def test_k_is_cut_only_to_fill_the_card_or_to_keep_sums_exact():
    def parts(family, **fields):
        problem = verify.Trial(verify.Case(b_layout="transposed", **fields)).problem()
        able = [k for k in TABLE if k.family == family and not any(objections(k, problem, needs(problem)))]
        options = [(cost.cheapest(problem, k, H100), k) for k in able]
        option, kernel = min(options, key=lambda entry: entry[0])
        return option.cut.parts, split_k(problem, kernel, 1)[1] * kernel.tile[2]

    assert parts("f32", m=4, n=64, k=16384)[0] > 4
    assert parts("f32", m=2048, n=2048, k=64)[0] == 1
    assert parts("s8", a="uint8", b="uint8", out="int64", m=1, n=1, k=100_000)[1] <= LONGEST_EXACT_PART


def test_measurements_overrule_the_estimate(emulated):
    a, b = blank(100, 64), blank(64, 64)
    before = gs.explain(a, b, device="cuda")
    slowest = [c.name for c in before.candidates if c.estimate and "masked" in c.name][-1]
    problem = verify.Trial(verify.Case(a="float16", b="float16", m=120, n=64, k=64)).problem()
    emulated.backend.tuning.keep(winners.problem_key(problem), {slowest: [1.0, 1], before.chosen: [2.0, 1]})
    assert gs.explain(a, b, device="cuda").chosen == slowest != before.chosen
    assert gs.explain(a[:10], b, device="cuda").chosen != slowest


@pytest.mark.parametrize("entry", [[1e-6, 0], [1e-6, 10**9], [-1, 1], [1e-6, 1.5], "fast", None])
def test_a_damaged_entry_is_ignored(entry, emulated):
    file = emulated.backend.tuning
    file.keep("key", {"kernel": [1e-6, 1]})
    content = json.loads(file.path.read_text())
    file.path.write_text(json.dumps(content | {"entries": {"key": {"kernel": entry}}}))
    with pytest.warns(RuntimeWarning, match="using the defaults"):
        assert winners.tuning_file(emulated.backend.memory.gpu).entries() == {}
