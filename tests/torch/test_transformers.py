"""Tiny, randomly initialised models of each family that a plain swap of modules would break."""

import copy

import pytest
import torch
import transformers
from torch.testing import assert_close

from gemmsmith.torch import accelerate, layers

TOKENS = torch.tensor([[5, 17, 3, 42, 8]])
COMMON = {"vocab_size": 50, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
SIZES = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
FAMILIES = {
    "BertForMaskedLM": SIZES,
    "LlamaForCausalLM": SIZES | {"tie_word_embeddings": True},
    "GPT2LMHeadModel": {"n_embd": 32, "n_layer": 2, "n_head": 2},
    "T5ForConditionalGeneration": {
        "d_model": 32,
        "d_kv": 16,
        "d_ff": 64,
        "num_layers": 1,
        "num_heads": 2,
        "decoder_start_token_id": 0,
    },
}


def build(name):
    family = getattr(transformers, name)
    return family(family.config_class(**COMMON, **FAMILIES[name])).eval()


def logits(model):
    extra = {"decoder_input_ids": TOKENS} if model.config.is_encoder_decoder else {}
    return model(input_ids=TOKENS, **extra).logits


@pytest.fixture(params=FAMILIES)
def models(request):
    eager = build(request.param)
    return eager, accelerate(copy.deepcopy(eager))


def test_every_linear_layer_is_replaced_and_agrees(models):
    eager, fast = models
    linear = [module for module in fast.modules() if type(module).__name__ in ("Linear", "Conv1D")]
    assert linear and all(isinstance(module, layers.Accelerated) for module in linear)
    assert any("forward" in vars(module) for module in fast.modules()), "no activation was fused"
    assert_close(logits(fast), logits(eager))
    with torch.inference_mode():
        assert_close(logits(fast), logits(eager))
    assert (fast.dtype, fast.device, fast.num_parameters()) == (
        eager.dtype,
        eager.device,
        eager.num_parameters(),
    )


def test_generate(models):
    if not models[0].can_generate():
        pytest.skip("an encoder")
    expected, actual = (model.generate(TOKENS, max_new_tokens=6, do_sample=False) for model in models)
    assert torch.equal(actual, expected)


def test_save_pretrained_keeps_every_key(models, tmp_path):
    eager, fast = models
    assert list(fast.state_dict()) == list(eager.state_dict())
    fast.save_pretrained(tmp_path)
    assert_close(type(eager).from_pretrained(tmp_path).state_dict(), eager.state_dict(), atol=0, rtol=0)


def test_tied_embeddings_stay_tied(models):
    for model in (*models, copy.deepcopy(models[1])):
        assert model.get_output_embeddings().weight is model.get_input_embeddings().weight
        with torch.no_grad():
            model.get_input_embeddings().weight.mul_(2)
    assert_close(logits(models[1]), logits(models[0]))


def test_the_output_head_of_a_4_bit_model_is_int8():
    fast = accelerate(build("LlamaForCausalLM"), weights="int4")
    assert "weights=int8" in repr(fast.lm_head)
    assert "weights=int4" in repr(fast.model.layers[0].mlp.up_proj)
    assert logits(fast).isfinite().all()


@pytest.mark.parametrize("name", ["GPT2LMHeadModel", "T5ForConditionalGeneration"])
def test_compile(name):
    eager = build(name)
    compiled = torch.compile(accelerate(copy.deepcopy(eager)), backend="aot_eager")
    with torch.no_grad():
        assert_close(logits(compiled), logits(eager))
