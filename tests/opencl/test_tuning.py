"""OpenCL's candidates, and the file in which the tuner keeps what it finds."""

import json
import random
from dataclasses import replace

import numpy as np
import pytest

import gemmsmith as gs
from gemmsmith import opencl
from gemmsmith.core.tuning import TuningFile, size_class
from gemmsmith.tuning.samples import KINDS, Sample
from gemmsmith.tuning.tuner import Trial
from tests.opencl.cases import rows

pytest.importorskip("pyopencl")


from gemmsmith.opencl import winners
from gemmsmith.opencl.config import Config
from gemmsmith.opencl.rig import Rig
from gemmsmith.opencl.search import neighbours
from gemmsmith.opencl.winners import Winner

SHAPE = (24, 40, 48)
UNUSUAL = Config("reshaped_rhs", "f32", m0=3, n0=2, k0=8, group_m=2, group_n=4, h0=2, transpose_b=True)


@pytest.fixture
def backend(queue, tmp_path, monkeypatch):
    """The default device, with an empty tuning file."""
    monkeypatch.setenv("GEMMSMITH_CACHE_DIR", str(tmp_path))
    backend = opencl.backend(0, ())
    fresh = winners.tuning_file(queue.device)
    fresh.revision = random.getrandbits(60)  # so that nothing selected under another file is reused
    monkeypatch.setattr(backend, "tuning", fresh)
    return backend


def test_selection_and_packing_use_what_was_kept(backend, rng):
    m, n, k = SHAPE
    a, b = (rng.integers(-4, 5, shape).astype(np.float32) for shape in ((m, k), (k, n)))
    early = gs.Gemm(b, device="opencl")
    key = winners.problem_key(Trial(Rig(backend), Sample(KINDS["float32"], *SHAPE), packed=True).problem)
    backend.tuning.keep(key, Winner(UNUSUAL, SHAPE, 1e-3).to_json())

    layer = gs.Gemm(b, device="opencl")
    assert layer.explain(a).chosen.startswith("opencl_reshaped_rhs_f32_3x2x8_tuned")
    np.testing.assert_array_equal(layer(a), a @ b)
    assert "tuned" not in early.explain(a).chosen  # it would have to reshape the weights at every call
    assert winners.tuning_file(backend.runtime.device).read() == {key: Winner(UNUSUAL, SHAPE, 1e-3)}


def assert_all_right(backend, configs):
    workloads = {"f32": "float16", "f16": "float16", "tf32": "fast-math", "s8": "int8"}
    rig = Rig(backend)
    for config in configs:
        kind = KINDS["int4" if config.method == "gemv_ptx" else workloads[config.arithmetic]]
        _, mismatch = Trial(rig, Sample(kind, 37, 70, 133), packed=config.method != "native").prepare(config)
        assert mismatch is None, config


@pytest.mark.usual("True-True")
@pytest.mark.parametrize("interleave", [False, True])
@pytest.mark.parametrize("transpose", [False, True])
def test_each_order_of_a_reshaped_block(interleave, transpose, backend):
    orders = dict.fromkeys(("interleave_a", "interleave_b"), interleave)
    orders |= dict.fromkeys(("transpose_a", "transpose_b"), transpose)
    assert_all_right(backend, [replace(UNUSUAL, method="reshaped", m0=2, k0=4, v0=4, **orders)])


@pytest.mark.exhaustive
@pytest.mark.parametrize("row", rows(), ids=lambda row: row.name)
def test_every_candidate_next_to_a_row_is_right(row, backend):
    assert_all_right(backend, neighbours(row.config, backend.profile))


def test_size_classes():
    assert size_class(1, 1448, 1449) == (1, 1024, 2048)


@pytest.fixture
def stored(tmp_path, monkeypatch):
    monkeypatch.setenv("GEMMSMITH_CACHE_DIR", str(tmp_path))
    file = TuningFile("GPU", "1.0", 1, Winner.parse)
    file.keep("key", Winner(UNUSUAL, SHAPE, 1e-3).to_json())
    return file


def test_another_driver_or_version_sees_no_results(stored):
    assert TuningFile("GPU", "1.1", 1, Winner.parse).read() == {}
    newer = TuningFile("GPU", "1.0", 2, Winner.parse)
    with pytest.warns(RuntimeWarning, match="its version is 1, not 2"):
        assert newer.entries() == {}
    newer.keep("other", Winner(UNUSUAL, SHAPE, 1.0).to_json())
    assert list(newer.read()) == ["other"]


def damaged_versions(text):
    source = random.Random(0)
    yield from (b"", b"[]", b"[" * 100_000, b"\xff\xfe", *(text[:end] for end in range(0, len(text), 7)))
    for _ in range(300):
        place = source.randrange(len(text))
        yield text[:place] + bytes([source.randrange(256)]) + text[place + 1 :]
    entry = json.loads(text)["entries"]["key"]
    for value in [10**400, *json.loads('[null, -1, 0, 1.5, NaN, "x", "1;", true, [], {}, [[1]]]')]:
        changes = [{name: value} for name in entry]
        changes += [{"config": entry["config"] | {name: value}} for name in (*vars(UNUSUAL), "new")]
        for change in changes:
            yield json.dumps(json.loads(text) | {"entries": {"key": entry | change}}).encode()


def test_a_damaged_file_gives_valid_entries_or_the_documented_error(stored):
    refused = 0
    for content in damaged_versions(stored.path.read_bytes()):
        stored.path.write_bytes(content)
        try:
            entries = stored.read()
        except ValueError as error:
            assert "gemmsmith tune" in str(error)
            refused += 1
        else:
            assert all(winner.config.items > 0 and winner.seconds > 0 for winner in entries.values())
    assert refused > 400
