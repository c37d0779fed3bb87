"""Answer a question with a small language model on quantised weights.

pip install torch transformers
python examples/torch_generate.py "Why is the sky blue?"
"""

import argparse
from time import perf_counter

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from gemmsmith.torch import accelerate


def main() -> None:
    parser = argparse.ArgumentParser(description="Generate text greedily.")
    parser.add_argument("prompt", nargs="?", default="What is the capital of France?")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name or a folder")
    parser.add_argument("--weights", choices=["float32", "bfloat16", "int8", "int4", "uint4"], default="int8")
    parser.add_argument("--tokens", type=int, default=64, help="the most to generate")
    arguments = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32)
    accelerate(model, weights=None if arguments.weights == "float32" else arguments.weights)

    prompt = arguments.prompt
    if tokenizer.chat_template:
        chat = [{"role": "user", "content": prompt}]
        prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
    batch = tokenizer(prompt, return_tensors="pt")
    start = perf_counter()
    tokens = model.generate(**batch, max_new_tokens=arguments.tokens, do_sample=False)
    seconds = perf_counter() - start
    answer = tokens[0, batch.input_ids.shape[1] :]
    print(tokenizer.decode(answer, skip_special_tokens=True))
    print(f"[{len(answer)} tokens in {seconds:.2f} s, the prompt and any first compilation included]")


if __name__ == "__main__":
    main()
