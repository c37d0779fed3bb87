"""Whole GenAI decoders, against ONNX Runtime."""

import pickle
import weakref

import numpy as np
import onnxruntime
import pytest

from benchmarks.decoder_files import CONTEXT, Sizes, random_decoder
from gemmsmith.graph.model import Model
from gemmsmith.onnx import InferenceSession
from tests.support import assert_same_bits

SIZES = Sizes(layers=2, hidden=128, intermediate=96, heads=4, kv_heads=2, vocabulary=50)
PASTS, PRESENTS = (
    [f"{kind}.{layer}.{part}" for layer in (0, 1) for part in ("key", "value")]
    for kind in ("past_key_values", "present")
)
TOKENS = np.random.default_rng(0).integers(SIZES.vocabulary, size=(2, 300))


@pytest.fixture(scope="module")
def file():
    return random_decoder(SIZES, accuracy_level=0).SerializeToString()


@pytest.fixture(scope="module")
def session(file):
    return InferenceSession(file)


def caches(length, batches=1, filler=0.0):
    return [np.full((batches, 2, length, 32), filler, np.float32) for _ in PASTS]


def feed(start, stop, pasts):
    tokens = TOKENS[: len(pasts[0]), :stop]
    return {
        "input_ids": tokens[:, start:],
        "attention_mask": np.ones(tokens.shape, np.int64),
        **dict(zip(PASTS, pasts, strict=True)),
    }


def in_place(session, start, stop, cache):
    return session.run(["logits"], feed(start, stop, cache), out=dict(zip(PRESENTS, cache, strict=True)))[0]


@pytest.fixture
def plans(monkeypatch):
    made, plan = [], Model._plan
    monkeypatch.setattr(Model, "_plan", lambda *arguments: made.append(1) or plan(*arguments))
    return made


@pytest.mark.parametrize("steps", [[(0, 7), (7, 8), (8, 9), (9, 16)], [(0, 1), (1, 2), (2, 3)]])
def test_plain_and_in_place_caches_agree_with_onnx_runtime(file, session, steps):
    peer, pasts, cache = onnxruntime.InferenceSession(file), caches(0), caches(20, filler=np.nan)
    for start, stop in steps:
        expected, actual = (each.run(None, feed(start, stop, pasts)) for each in (peer, session))
        for pair in zip(actual, expected, strict=True):
            np.testing.assert_allclose(*pair, atol=1e-3)
        pasts = actual[1:]
        np.testing.assert_allclose(in_place(session, start, stop, cache), expected[0], atol=1e-3)
        for whole, present in zip(cache, pasts, strict=True):
            np.testing.assert_allclose(whole[:, :, :stop], present, atol=1e-4)
            assert np.isnan(whole[:, :, stop:]).all()  # so it was not copied


def test_a_batch_of_prompts_that_are_padded_at_the_end(file, session):
    peer, cache, given = onnxruntime.InferenceSession(file), caches(12, 2), feed(0, 7, caches(12, 2))
    given["attention_mask"][1, 3:] = 0
    for _ in range(2):
        logits, *presents = peer.run(None, given)
        actual = session.run(
            ["logits"],
            given | dict(zip(PASTS, cache, strict=True)),
            out=dict(zip(PRESENTS, cache, strict=True)),
        )[0]
        real = given["attention_mask"][:, -logits.shape[1] :] == 1
        np.testing.assert_allclose(actual[real], logits[real], atol=1e-3)
        given = feed(7, 8, presents) | {
            "attention_mask": np.pad(given["attention_mask"], [(0, 0), (0, 1)], constant_values=1)
        }


def test_quantised_input_is_as_near_the_exact_answer_as_onnx_runtimes(session):
    file, given = random_decoder(SIZES, accuracy_level=4).SerializeToString(), feed(0, 7, caches(0))
    ours, exact = InferenceSession(file), session.run(None, given)[0]
    errors = [
        np.linalg.norm(each.run(None, given)[0] - exact)
        for each in (ours, onnxruntime.InferenceSession(file))
    ]
    assert 1e-3 * np.linalg.norm(exact) < errors[0] < 0.03 * np.linalg.norm(exact)
    assert errors[1] < 0.03 * np.linalg.norm(exact)
    assert [step.kind for step in ours.explain(given)].count("attention") == SIZES.layers


@pytest.mark.parametrize("shared", [True, False])
def test_a_new_token_costs_no_planning(session, plans, shared):
    cache, whole = caches(300 * shared), session.run(["logits"], feed(0, 300, caches(0)))[0]
    for start, stop in [(0, 2), *((position, position + 1) for position in range(2, 300))]:
        if shared:
            logits = in_place(session, start, stop, cache)
        else:
            logits, *cache = session.run(None, feed(start, stop, cache))
        np.testing.assert_allclose(logits, whole[:, start:stop], atol=1e-3)
        if stop == 3:
            plans.clear()
    assert not plans


@pytest.mark.exhaustive
def test_warming_up_covers_every_prompt_and_token(file, plans):
    session, cache = InferenceSession(file), caches(64)
    session.warm_up(feed(0, 20, cache))
    plans.clear()
    for start, stop in [(0, 1), (1, 2), (0, 3), (0, 13), (13, 30), (30, 31), (63, 64)]:
        in_place(session, start, stop, cache)
    assert not plans


def test_a_cache_too_short_is_an_error_and_stays_as_it_was(session):
    cache = caches(7)
    in_place(session, 0, 7, cache)
    before = np.array(cache)
    with pytest.raises(
        ValueError, match=r"cache is too short: out\['present.0.key'\] has room for 7 .* needs 8"
    ):
        in_place(session, 7, 8, cache)
    assert_same_bits(np.array(cache), before)


@pytest.mark.parametrize(
    ("changes", "error", "words"),
    [
        (feed(7, 8, caches(5)), ValueError, "cache is too short for new tokens from position 7"),
        ({"attention_mask": np.ones((1, 2), np.int64)}, ValueError, "7 new tokens, but 2 in all"),
        ({"attention_mask": np.ones((1, CONTEXT + 1), np.int64)}, ValueError, f"context holds {CONTEXT}"),
        ({"input_ids": np.full((1, 7), 50)}, IndexError, "index 50 is out of range"),
        ({PASTS[1]: np.zeros((1, 2, 0, 16), np.float32)}, ValueError, r"must be \(1, 2, tokens, 32\)"),
    ],
)
def test_bad_input_is_named(session, changes, error, words):
    with pytest.raises(error, match=words):
        session.run(None, feed(0, 7, caches(0)) | changes)


@pytest.mark.parametrize("layout", ["one block", "strided", "crossed"])
def test_caches_that_are_views_or_overlap(session, layout):
    pasts = list(np.zeros((4, 1, 2, 20, 32 * (1 + (layout == "strided"))), np.float32)[..., :32])
    targets = pasts[::-1] if layout == "crossed" else pasts
    in_place(session, 0, 7, pasts)
    expected = session.run(None, feed(7, 8, pasts))
    actual = session.run(None, feed(7, 8, pasts), out=dict(zip(PRESENTS, targets, strict=True)))
    for pair in zip(actual, expected, strict=True):
        assert_same_bits(*pair)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda cache: cache[3].setflags(write=False), "read-only"),
        (lambda cache: cache.append(cache.pop().astype("f8")), "has type float64"),
    ],
)
def test_a_cache_that_changes_between_tokens_is_checked_again(session, change, words):
    cache = caches(20)
    for start, stop in [(0, 7), (7, 8)]:
        in_place(session, start, stop, cache)
    change(cache)
    with pytest.raises((ValueError, TypeError), match=words):
        in_place(session, 8, 9, cache)


def test_the_session_does_not_keep_caches_alive(session):
    cache = caches(20)
    in_place(session, 0, 7, cache)
    reference = weakref.ref(cache[0])
    del cache
    assert reference() is None


def test_torch_tensors_grow_in_place(session):
    torch = pytest.importorskip("torch")
    cache = [torch.from_numpy(each) for each in caches(20, filler=np.nan)]
    assert_same_bits(in_place(session, 0, 7, cache).numpy(), in_place(session, 0, 7, caches(20)))
    assert not cache[0][:, :, :7].isnan().any() and cache[0][:, :, 7:].isnan().all()


def test_weights_are_packed_at_load_and_held_once(file):
    original = {tensor.name: tensor for tensor in random_decoder(SIZES).graph.initializer}
    weights = InferenceSession(file)._file.weights
    for name in (f"model.layers.1.mlp.down_proj.MatMul.weight_{part}" for part in ("Q4", "scales")):
        assert name not in weights._arrays
        assert weights.values(name).tobytes() == original[name].raw_data


def test_a_pickled_decoder_gives_the_same_bits_at_any_thread_count(session, threads):
    threads(1)
    expected = in_place(session, 0, 300, caches(300))
    threads(3)
    assert_same_bits(in_place(pickle.loads(pickle.dumps(session)), 0, 300, caches(300)), expected)
