"""GGUF files and GPTQ and AWQ checkpoints, each beside an eager model with the same rounded weights."""

import copy
import json
import pickle

import gguf
import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from torch import nn
from torch.testing import assert_close

import gemmsmith as gs
from gemmsmith.torch import load, save
from gemmsmith.torch.packed_weight import PackedWeight
from tests.torch.architectures import build
from tests.torch.support import blank, relative_error, untouched

TYPES = gguf.GGMLQuantizationType


def logits(model, inputs):
    with torch.no_grad():
        return model(**inputs).logits


def holds_no_float_matrix(model):
    matrices = [p for p in model.parameters() if p.ndim > 1 and min(p.shape) > 4]
    return all(type(p) is PackedWeight and p.plain is None for p in matrices)


def write_gguf(path, model, family, kinds=(TYPES.Q4_0, TYPES.Q8_0, TYPES.Q5_1), edit=lambda tensors: None):
    """As llama.cpp's converter does. The model's own weights are rounded to match."""
    config, tensors = model.config, {}
    architecture = next(key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == family)
    names = gguf.get_tensor_name_map(architecture, config.num_hidden_layers)
    heads = {"q_proj": config.num_attention_heads, "k_proj": config.num_key_value_heads}
    for index, (name, parameter) in enumerate(model.named_parameters()):
        values = parameter.detach().numpy()
        kind = kinds[index % len(kinds)] if values.ndim > 1 else TYPES.F32
        parts = {name if name.endswith(("weight", "bias")) else f"{name}.weight": values}
        if name.endswith("gate_up_proj"):
            halves = zip(("gate_proj.weight", "up_proj.weight"), np.split(values, 2, 1), strict=True)
            parts = {name.replace("gate_up_proj", part): half for part, half in halves}
        for part, weights in parts.items():
            raw = gguf.quantize(weights.copy(), kind)
            weights[...] = gguf.dequantize(raw, kind)
            if family == "llama" and (count := heads.get(part.split(".")[-2])):
                raw = raw.reshape(count, 2, len(raw) // count // 2, -1).swapaxes(1, 2).reshape(raw.shape)
            tensors[names.get_name(part, (".weight", ".bias"))] = raw, kind
    edit(tensors)
    writer = gguf.GGUFWriter(path, family)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(heads["q_proj"])
    writer.add_head_count_kv(heads["k_proj"])
    for name, (raw, kind) in tensors.items():
        writer.add_tensor(name, raw, raw_dtype=kind)
    for step in (
        writer.write_header_to_file,
        writer.write_kv_data_to_file,
        writer.write_tensors_to_file,
        writer.close,
    ):
        step()
    return path


@pytest.mark.parametrize(
    ("name", "family"),
    [
        ("LlamaForCausalLM", "llama"),
        ("MistralForCausalLM", "llama"),
        ("Qwen2ForCausalLM", "qwen2"),
        ("Qwen3ForCausalLM", "qwen3"),
        ("MixtralForCausalLM", "llama"),
        ("Qwen3MoeForCausalLM", "qwen3moe"),
    ],
)
def test_gguf(tmp_path, name, family):
    eager, inputs = build(name, initializer_range=0.2)  # large enough for the order of q and k to matter
    model = load(blank(eager), write_gguf(tmp_path / "model.gguf", eager, family))
    assert relative_error(logits(model, inputs), logits(eager, inputs)) < 2e-5
    assert holds_no_float_matrix(model)
    assert_close(model.state_dict(), eager.state_dict())


@pytest.mark.parametrize("kind", [TYPES.F32, TYPES.F16, TYPES.BF16])
def test_gguf_of_floats(tmp_path, kind):
    eager, inputs = build("LlamaForCausalLM", initializer_range=0.2)
    model = load(blank(eager), write_gguf(tmp_path / "model.gguf", eager, "llama", [kind]))
    assert relative_error(logits(model, inputs), logits(eager, inputs)) < 2e-5
    assert model.lm_head.weight is model.model.embed_tokens.weight


def test_a_model_from_gguf_is_a_model_like_any_other(tmp_path):
    eager, inputs = build("LlamaForCausalLM")
    model = load(blank(eager), write_gguf(tmp_path / "model.gguf", eager, "llama"), quantize_input="block")
    expected = logits(model, inputs)
    assert 1e-4 < relative_error(expected, logits(eager, inputs)) < 0.03
    save(model, tmp_path / "model")
    for twin in (
        load(blank(eager), tmp_path / "model"),
        copy.deepcopy(model),
        pickle.loads(pickle.dumps(model)),
    ):
        assert torch.equal(logits(twin, inputs), expected) and holds_no_float_matrix(twin)
    with pytest.raises(IndexError):
        model(torch.tensor([[-1]]))
    for each in (model, eager):
        each.model.embed_tokens.weight.data[3:] *= -1
    assert relative_error(logits(model, inputs), logits(eager, inputs)) < 0.03


def as_q2_k(tensors):
    tensors["blk.0.ffn_down.weight"] = np.zeros((32, 84), np.uint8), TYPES.Q2_K


def test_gguf_that_does_not_fit(tmp_path):
    eager, _ = build("LlamaForCausalLM", intermediate_size=256)
    path = write_gguf(tmp_path / "model.gguf", eager, "llama")
    (tmp_path / "cut.gguf").write_bytes(path.read_bytes()[:-200])
    cases = [
        ({"intermediate_size": 64}, path, ValueError, "'model.layers.0.mlp.gate_proj.weight' has shape"),
        (
            {"num_hidden_layers": 3},
            path,
            ValueError,
            "lacks the tensor 'model.layers.2.self_attn.q_proj.weight'",
        ),
        ({"num_hidden_layers": 1}, path, ValueError, "no tensor '(model.layers|blk).1"),
        ({"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8}, path, ValueError, "2 heads"),
        ({}, tmp_path / "cut.gguf", ValueError, "truncated or damaged at 'blk.1"),
        (
            {},
            write_gguf(tmp_path / "q2", eager, "llama", edit=as_q2_k),
            gs.UnsupportedError,
            "down_proj.*Q2_K",
        ),
        ({}, write_gguf(tmp_path / "gemma", eager, "gemma"), gs.UnsupportedError, "gemma"),
    ]
    for changes, file, error, cause in cases:
        model = blank(build("LlamaForCausalLM", **{"intermediate_size": 256} | changes)[0])
        with untouched(model), pytest.raises(error, match=cause):
            load(model, file)


def words(levels, axis, places=range(8)):
    eights = np.moveaxis(levels, axis, -1).reshape(levels.shape[1 - axis], -1, 8).astype(np.uint32)
    packed = sum(eights[..., source] << np.uint32(4 * place) for place, source in enumerate(places))
    return torch.from_numpy(np.moveaxis(packed, -1, axis).copy().view(np.int32))


def write_folder(folder, model, settings, edit=lambda tensors: None):
    """With random levels in two shards. The model's own weights are set to match."""
    rng, is_awq = np.random.default_rng(0), settings["quant_method"] == "awq"
    tensors = {
        name: parameter.data.copy_(parameter.half()).half() for name, parameter in model.named_parameters()
    }
    for name, layer in model.named_modules():
        if name == "lm_head" or type(layer).__name__ not in ("Linear", "Conv1D"):
            continue
        weight = layer.weight.data.T if isinstance(layer, nn.Linear) else layer.weight.data
        depth, columns = weight.shape
        groups = np.arange(depth) // 32
        groups = rng.permutation(groups) if settings.get("desc_act") else groups
        levels, zeros = rng.integers(0, 16, (depth, columns)), rng.integers(6, 10, (depth // 32, columns))
        scales = rng.uniform(0.01, 0.03, zeros.shape).astype(np.float16)
        weight.copy_(torch.from_numpy((levels - zeros[groups]) * scales[groups].astype(np.float32)))
        del tensors[f"{name}.weight"]
        tensors[f"{name}.scales"] = torch.from_numpy(scales)
        if is_awq:
            order = (0, 2, 4, 6, 1, 3, 5, 7)
            tensors |= {f"{name}.qweight": words(levels, 1, order), f"{name}.qzeros": words(zeros, 1, order)}
        else:
            tensors[f"{name}.qweight"] = words(levels, 0)
            tensors[f"{name}.qzeros"] = words(zeros - (settings.get("checkpoint_format") != "gptq_v2"), 1)
            tensors[f"{name}.g_idx"] = torch.from_numpy(groups).int()
            tensors.setdefault(f"{name}.bias", torch.zeros(columns).half())
    edit(tensors)
    for shard in (0, 1):
        save_file(dict(list(tensors.items())[shard::2]), folder / f"model-{shard}.safetensors")
    (folder / "config.json").write_text(json.dumps({"quantization_config": {"bits": 4} | settings}))
    return folder


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("LlamaForCausalLM", {"quant_method": "gptq", "desc_act": True}),
        ("Qwen2ForCausalLM", {"quant_method": "gptq", "checkpoint_format": "gptq_v2"}),
        ("GPT2LMHeadModel", {"quant_method": "gptq"}),
        ("MistralForCausalLM", {"quant_method": "awq", "version": "GEMM"}),
    ],
)
def test_quantised_checkpoints(tmp_path, name, settings):
    eager, inputs = build(name)
    model = load(blank(eager), write_folder(tmp_path, eager, settings))
    assert relative_error(logits(model, inputs), logits(eager, inputs)) < 2e-5
    assert all(p.plain is None for p in model.parameters() if type(p) is PackedWeight)
    assert_close(model.state_dict(), eager.state_dict())


LAYER = "model.layers.1.mlp.up_proj"


@pytest.mark.parametrize(
    ("settings", "edit", "error", "cause"),
    [
        ({"bits": 8}, lambda tensors: None, gs.UnsupportedError, "8-bit gptq"),
        ({"quant_method": "awq", "version": "gemv"}, lambda tensors: None, gs.UnsupportedError, "gemv"),
        ({}, lambda tensors: tensors.pop(f"{LAYER}.qzeros"), ValueError, f"{LAYER}.qzeros"),
        ({}, lambda tensors: tensors[f"{LAYER}.scales"].fill_(torch.inf), ValueError, f"{LAYER}.*finite"),
        ({}, lambda tensors: tensors[f"{LAYER}.bias"].fill_(1), ValueError, f"no tensor '{LAYER}.bias'"),
    ],
)
def test_checkpoints_that_do_not_fit(tmp_path, settings, edit, error, cause):
    model, _ = build("LlamaForCausalLM")
    write_folder(tmp_path, model, {"quant_method": "gptq"} | settings, edit)
    with untouched(model), pytest.raises(error, match=cause):
        load(model, tmp_path)
