"""Small, randomly initialised models of many of transformers' architectures, each with an input."""

import torch
import transformers

_SMALL = {
    "vocab_size": 64,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
}
_DECODER = _SMALL | {"num_key_value_heads": 1, "head_dim": 16}
_EXPERTS = _DECODER | {"num_experts_per_tok": 2}
_PAIR = {
    "vocab_size": 64,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "decoder_start_token_id": 1,
}
_BART = _PAIR | {"d_model": 32}
for _side in ("encoder", "decoder"):
    _BART |= {f"{_side}_layers": 1, f"{_side}_attention_heads": 2, f"{_side}_ffn_dim": 64}
_T5 = _PAIR | {"d_model": 32, "d_kv": 16, "d_ff": 64, "num_layers": 1, "num_heads": 2}
_VIT = _SMALL | {"image_size": 32, "patch_size": 8}
_STAGES = {"hidden_sizes": [8, 16], "depths": [1, 1]}
_WAVE = _SMALL | {
    "conv_dim": (16, 16),
    "conv_stride": (4, 2),
    "conv_kernel": (8, 3),
    "num_conv_pos_embeddings": 8,
    "num_conv_pos_embedding_groups": 2,
}

# Each name, with its kind of input and its configuration.
ARCHITECTURES = {
    "BertForMaskedLM": ("text", _SMALL),
    "RobertaModel": ("text", _SMALL),
    "AlbertModel": ("text", _SMALL | {"embedding_size": 16}),
    "DistilBertModel": ("text", _SMALL | {"hidden_dim": 64}),
    "DebertaV2Model": ("text", _SMALL),
    "MPNetModel": ("text", _SMALL),
    "ModernBertModel": ("text", _SMALL | {"cls_token_id": 1, "sep_token_id": 2}),
    "SqueezeBertModel": ("text", _SMALL | {"embedding_size": 32}),
    "GPT2LMHeadModel": ("text", _SMALL),
    "GPTNeoXForCausalLM": ("text", _SMALL),
    "OPTForCausalLM": ("text", _SMALL | {"ffn_dim": 64, "word_embed_proj_dim": 16}),
    "BloomForCausalLM": ("text", _SMALL | {"pretraining_tp": 2, "slow_but_exact": True}),
    "FalconForCausalLM": ("text", _SMALL),
    "LlamaForCausalLM": ("text", _DECODER | {"tie_word_embeddings": True}),
    "MistralForCausalLM": ("text", _DECODER),
    "Qwen2ForCausalLM": ("text", _DECODER),
    "Qwen3ForCausalLM": ("text", _DECODER),
    "Gemma2ForCausalLM": ("text", _DECODER),
    "Phi3ForCausalLM": ("text", _SMALL),
    "MixtralForCausalLM": ("text", _EXPERTS | {"num_local_experts": 4}),
    "Qwen3MoeForCausalLM": ("text", _EXPERTS | {"num_experts": 4, "moe_intermediate_size": 32}),
    "GptOssForCausalLM": ("text", _EXPERTS | {"num_local_experts": 4}),
    "MambaForCausalLM": ("text", _SMALL | {"state_size": 4}),
    "T5ForConditionalGeneration": ("text", _T5),
    "BartForConditionalGeneration": ("text", _BART),
    "ViTModel": ("image", _VIT),
    "BeitModel": ("image", _VIT),
    "Dinov2Model": ("image", _VIT),
    "CLIPVisionModel": ("image", _VIT),
    "SiglipVisionModel": ("image", _VIT),
    "SwinModel": (
        "image",
        {"image_size": 32, "embed_dim": 16, "depths": [1, 1], "num_heads": [2, 2], "window_size": 4},
    ),
    "ResNetModel": ("image", _STAGES | {"embedding_size": 8}),
    "RegNetModel": ("image", _STAGES | {"embedding_size": 8, "groups_width": 4}),
    "ConvNextModel": ("image", _STAGES | {"num_stages": 2}),
    "MobileNetV2Model": ("image", {"image_size": 32, "depth_multiplier": 0.25, "initializer_range": 0.3}),
    "Wav2Vec2Model": ("wave", _WAVE),
    "HubertModel": ("wave", _WAVE),
    "WavLMModel": ("wave", _WAVE),
    "WhisperModel": ("spectrum", _BART | {"num_mel_bins": 8, "max_source_positions": 10}),
    "ASTModel": ("frames", _SMALL | {"num_mel_bins": 16, "max_length": 24, "patch_size": 8}),
}


def build(name, **changes):
    """The model, and the keywords to call it with."""
    torch.manual_seed(0)
    kind, settings = ARCHITECTURES[name]
    family = getattr(transformers, name)
    model = family(family.config_class(**settings | changes)).eval()
    for parameter_name, parameter in model.named_parameters():
        if parameter_name.endswith("bias"):  # they start as zeros, which would hide one that is dropped
            parameter.data.normal_(std=0.1)
    tokens = torch.randint(3, 64, (2, 5))
    inputs = {
        "text": {"input_ids": tokens, "attention_mask": torch.tensor([[1, 1, 1, 1, 1], [1, 1, 1, 0, 0]])},
        "image": {"pixel_values": torch.randn(2, 3, 32, 32)},
        "wave": {"input_values": torch.randn(2, 200)},
        "spectrum": {"input_features": torch.randn(2, 8, 20)},
        "frames": {"input_values": torch.randn(2, 24, 16)},
    }[kind]
    return model, inputs | ({"decoder_input_ids": tokens} if model.config.is_encoder_decoder else {})
