"""Sentence embeddings from a transformers model, accelerated with one line.

pip install torch transformers
python examples/torch_embeddings.py --int8
"""

import argparse

import torch
from transformers import AutoModel, AutoTokenizer

from gemmsmith.torch import accelerate

SENTENCES = ["A cat sits on the mat.", "A kitten rests on a rug.", "Shares fell sharply today."]


def main() -> None:
    parser = argparse.ArgumentParser(description="Print the cosine similarities of some sentences.")
    parser.add_argument("sentences", nargs="*", default=SENTENCES)
    parser.add_argument(
        "--model", default="sentence-transformers/all-MiniLM-L6-v2", help="a name or a folder"
    )
    parser.add_argument("--int8", action="store_true", help="quantise the weights, and each row of input")
    arguments = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    model = AutoModel.from_pretrained(arguments.model)
    if arguments.int8:
        accelerate(model, weights="int8", quantize_input="row")
    else:
        accelerate(model)

    batch = tokenizer(arguments.sentences, padding=True, truncation=True, return_tensors="pt")
    with torch.inference_mode():
        tokens = model(**batch).last_hidden_state
    embeddings = torch.nn.functional.normalize((tokens * batch.attention_mask[..., None]).sum(1))
    for similarities, sentence in zip((embeddings @ embeddings.T).tolist(), arguments.sentences, strict=True):
        print(*(f"{similarity:6.3f}" for similarity in similarities), "", sentence)


if __name__ == "__main__":
    main()
