"""Llama decoders with random 4-bit weights, in the layout of ONNX Runtime GenAI's builder, and as GGUF."""

import json
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

BLOCK, EPSILON, CONTEXT = 32, 1e-5, 8192
ROTARY_BASE = 100_000.0  # SmolLM2's


class Sizes(NamedTuple):
    layers: int
    hidden: int
    intermediate: int
    heads: int
    kv_heads: int
    vocabulary: int


SIZES = {"135M": Sizes(30, 576, 1536, 9, 3, 49152), "1.1B": Sizes(22, 2048, 5632, 32, 4, 32000)}


class _Builder:
    """With a `data` file, the weights go there at once, so that no more than one is held."""

    def __init__(self, data=None):
        self.nodes, self.tensors, self.data, self.rng = [], [], data, np.random.default_rng(0)

    def constant(self, name, values):
        if self.data is None or values.size < 1024:
            self.tensors.append(numpy_helper.from_array(values, name))
            return name
        tensor = TensorProto(name=name, dims=values.shape, data_location=TensorProto.EXTERNAL)
        tensor.data_type = helper.np_dtype_to_tensor_dtype(values.dtype)
        place = {"location": Path(self.data.name).name, "offset": self.data.tell(), "length": values.nbytes}
        tensor.external_data.extend(
            onnx.StringStringEntryProto(key=k, value=str(v)) for k, v in place.items()
        )
        self.tensors.append(tensor)
        self.data.write(values)
        return name

    def node(self, op, *inputs, outputs=None, domain=None, **attributes):
        outputs = outputs or [f"{op}_{len(self.nodes)}"]
        self.nodes.append(helper.make_node(op, inputs, outputs, outputs[0], domain=domain, **attributes))
        return outputs[0]

    def microsoft(self, op, *inputs, **options):
        return self.node(op, *inputs, domain="com.microsoft", **options)

    def weights(self, name, depth, columns, gain=1.0):
        """Levels are symmetric about zero on average, since their scales have either sign."""
        codes = np.frombuffer(self.rng.bytes(columns * depth // 2), np.uint8).reshape(columns, -1, BLOCK // 2)
        scales = (self.rng.random(codes.shape[:2], np.float32) - 0.5) * (gain * 0.75 / depth**0.5)
        exact = scales.astype(np.float16).astype(np.float32)
        return self.constant(f"{name}.MatMul.weight_Q4", codes), self.constant(
            f"{name}.MatMul.weight_scales", exact
        )


def random_decoder(sizes, accuracy_level=4, last_only=False, data=None):
    """Its table of tokens is also its last layer. With `last_only`, only the last token gets logits."""
    build, (layers, hidden, intermediate, heads, kv_heads, vocabulary) = _Builder(data), sizes
    depth = hidden // heads

    def product(x, weights, k, n, **options):
        return build.microsoft(
            "MatMulNBits",
            x,
            *weights,
            K=k,
            N=n,
            bits=4,
            block_size=BLOCK,
            accuracy_level=accuracy_level,
            **options,
        )

    def layer(x, name, k, n, gain=1.0):
        return product(x, build.weights(name, k, n, gain), k, n)

    def norm(total, addend, name):
        """The normalised sum, and the sum."""
        gains = build.constant(f"{name}.weight", build.rng.uniform(0.5, 1.5, hidden).astype(np.float32))
        if addend is None:
            return build.node("SimplifiedLayerNormalization", total, gains, epsilon=EPSILON, axis=-1), total
        outputs = [name, "", "", f"{name}.sum"]
        build.microsoft(
            "SkipSimplifiedLayerNormalization", total, addend, gains, outputs=outputs, epsilon=EPSILON
        )
        return outputs[::3]

    def integers(values):
        return build.constant(f"integers {len(build.tensors)}", np.array(values, np.int64))

    ones = build.node("ReduceSum", "attention_mask", integers([1]), keepdims=0)
    last = build.node("Cast", build.node("Sub", ones, integers([1])), to=TensorProto.INT32)
    length = build.node("Gather", build.node("Shape", "attention_mask"), integers(1))
    length = build.node("Cast", length, to=TensorProto.INT32)
    angles = np.outer(np.arange(CONTEXT), ROTARY_BASE ** -(np.arange(0, depth, 2) / depth))
    tables = [build.constant(f"{f.__name__}_cache", f(angles).astype(np.float32)) for f in (np.cos, np.sin)]
    codes, scales = table = build.weights("lm_head", hidden, vocabulary, gain=hidden**0.5)
    rows = build.node("Reshape", codes, integers([vocabulary, hidden // 2]))
    total = build.microsoft("GatherBlockQuantized", rows, "input_ids", scales, bits=4, block_size=BLOCK)
    addend, pasts, presents = None, [], []
    for index in range(layers):
        name = f"model.layers.{index}"
        past, present = (
            [f"{kind}.{index}.{part}" for part in ("key", "value")] for kind in ("past_key_values", "present")
        )
        pasts, presents = pasts + past, presents + present
        x, total = norm(total, addend, f"{name}.input_layernorm")
        x = layer(x, f"{name}.attn.qkv_proj", hidden, (heads + 2 * kv_heads) * depth)
        x = build.microsoft(
            "GroupQueryAttention",
            *(x, "", "", *past, last, length, *tables),
            outputs=[f"{name}.attention", *present],
            num_heads=heads,
            kv_num_heads=kv_heads,
            do_rotary=1,
        )
        x = layer(x, f"{name}.attn.o_proj", hidden, hidden, gain=0.5)
        x, total = norm(total, x, f"{name}.post_attention_layernorm")
        gate, up = (layer(x, f"{name}.mlp.{part}_proj", hidden, intermediate) for part in ("gate", "up"))
        x = build.node("Mul", build.node("Mul", gate, build.node("Sigmoid", gate)), up)
        addend = layer(x, f"{name}.mlp.down_proj", intermediate, hidden, gain=0.5)
    x, _ = norm(total, addend, f"model.layers.{layers}.final_norm_layernorm")
    if last_only:
        x = build.node("Unsqueeze", build.node("Gather", x, integers(-1), axis=1), integers([1]))
    product(x, table, hidden, vocabulary, outputs=["logits"])

    def declared(names, shape, kind=TensorProto.FLOAT):
        return [helper.make_tensor_value_info(name, kind, shape) for name in names]

    inputs = declared(["input_ids"], ["batch_size", "sequence_length"], TensorProto.INT64)
    inputs += declared(["attention_mask"], ["batch_size", "total_sequence_length"], TensorProto.INT64)
    inputs += declared(pasts, ["batch_size", kv_heads, "past_sequence_length", "kv_cache_dim"])
    outputs = declared(["logits"], ["batch_size", 1 if last_only else "sequence_length", vocabulary])
    outputs += declared(presents, ["batch_size", kv_heads, "total_sequence_length", "kv_cache_dim"])
    graph = helper.make_graph(build.nodes, "decoder", inputs, outputs, build.tensors)
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10)


def write_genai(folder, sizes, last_only=True):
    with (folder / "model.onnx.data").open("wb") as data:
        model = random_decoder(sizes, last_only=last_only, data=data)
    (folder / "model.onnx").write_bytes(model.SerializeToString())
    decoder = {
        "filename": "model.onnx",
        "head_size": sizes.hidden // sizes.heads,
        "hidden_size": sizes.hidden,
        "num_attention_heads": sizes.heads,
        "num_hidden_layers": sizes.layers,
        "num_key_value_heads": sizes.kv_heads,
    }
    tokens = {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 2, "vocab_size": sizes.vocabulary}
    settings = {
        "model": {"type": "llama", "context_length": CONTEXT, "decoder": decoder, **tokens},
        "search": {"past_present_share_buffer": True, "max_length": CONTEXT},
    }
    (folder / "genai_config.json").write_text(json.dumps(settings))


def read_settings(folder):
    return json.loads((folder / "genai_config.json").read_text())["model"]


def write_gguf(folder, path):
    """The same levels and scales as Q4_0, from a Llama with a tied table and `ROTARY_BASE`."""
    import gguf

    settings = read_settings(folder)
    decoder = settings["decoder"]
    layers, heads, kv_heads = (
        decoder[f"num_{n}"] for n in ("hidden_layers", "attention_heads", "key_value_heads")
    )
    model = onnx.load(folder / "model.onnx", load_external_data=False)
    tensors, depth = {tensor.name: tensor for tensor in model.graph.initializer}, decoder["head_size"]
    writer = gguf.GGUFWriter(path, "llama")

    def values(name):
        return numpy_helper.to_array(TensorProto.FromString(tensors[name].SerializeToString()), str(folder))

    def blocks(name):
        """ONNX has neighbours in a byte, and Q4_0 one level from each half of the block."""
        codes, scales = values(f"{name}.MatMul.weight_Q4"), values(f"{name}.MatMul.weight_scales")
        first, second = (np.ascontiguousarray(half) for half in np.split(codes, 2, axis=2))
        even, odd = (first & 15) | (second << 4), (first >> 4) | (second & 0xF0)
        levels = (even | (odd.astype("<u2") << 8)).view(np.uint8)
        halves = scales.astype("<f2").reshape(*codes.shape[:2], 1).view(np.uint8)
        return np.concatenate([halves, levels], axis=2).reshape(len(codes), -1)

    def add(name, rows):
        writer.add_tensor(f"{name}.weight", rows, raw_dtype=gguf.GGMLQuantizationType.Q4_0)

    add("token_embd", blocks("lm_head"))
    writer.add_tensor("output_norm.weight", values(f"model.layers.{layers}.final_norm_layernorm.weight"))
    for index in range(layers):
        source, target = f"model.layers.{index}", f"blk.{index}"
        q, k, v = np.split(blocks(f"{source}.attn.qkv_proj"), [heads * depth, (heads + kv_heads) * depth])
        for part, rows in (("q", q), ("k", k)):  # llama.cpp rotates neighbours rather than halves
            add(
                f"{target}.attn_{part}",
                rows.reshape(-1, 2, depth // 2, rows.shape[1]).swapaxes(1, 2).reshape(rows.shape),
            )
        add(f"{target}.attn_v", v)
        add(f"{target}.attn_output", blocks(f"{source}.attn.o_proj"))
        for part in ("gate", "up", "down"):
            add(f"{target}.ffn_{part}", blocks(f"{source}.mlp.{part}_proj"))
        for part, name in (("attn", "input"), ("ffn", "post_attention")):
            writer.add_tensor(f"{target}.{part}_norm.weight", values(f"{source}.{name}_layernorm.weight"))
    writer.add_block_count(layers)
    writer.add_context_length(settings["context_length"])
    writer.add_embedding_length(decoder["hidden_size"])
    writer.add_feed_forward_length(tensors["model.layers.0.mlp.up_proj.MatMul.weight_Q4"].dims[0])
    writer.add_head_count(heads)
    writer.add_head_count_kv(kv_heads)
    writer.add_layer_norm_rms_eps(EPSILON)
    writer.add_rope_freq_base(ROTARY_BASE)
    writer.add_vocab_size(settings["vocab_size"])
    writer.add_tokenizer_model("none")
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def q4_0_bytes(folder):
    """Of the weights that a token reads."""
    tensors = onnx.load(folder / "model.onnx", load_external_data=False).graph.initializer
    return sum(tensor.dims[0] * tensor.dims[1] for tensor in tensors if tensor.name.endswith("_Q4")) * (
        BLOCK // 2 + 2
    )
