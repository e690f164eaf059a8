"""Saves a pretrained sentence encoder once, then serves it for any batch and length.

    python examples/sentence_encoder.py save encoder
    python examples/sentence_encoder.py serve encoder "A kitten naps." "Taxes rose." < queries.txt

Saving needs `transformers`. Serving needs only `tokenizers`, and no compiler.
"""

import argparse
import sys
from pathlib import Path

import torch
from torch import nn

import firesteel

LONGEST = 256


class Encoder(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, tokens: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        words = self.model(input_ids=tokens, attention_mask=mask).last_hidden_state
        return nn.functional.normalize((words * mask[..., None]).sum(1))


def save(name: str, folder: Path) -> None:
    from transformers import AutoModel, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(name)
    example = tokenizer(["An example.", "And a longer one."], padding=True, return_tensors="pt")
    sizes = {0: torch.export.Dim("batch"), 1: torch.export.Dim("length", min=2, max=LONGEST)}
    folder.mkdir(parents=True, exist_ok=True)
    firesteel.save(
        Encoder(AutoModel.from_pretrained(name)).eval(),
        folder / "model.firesteel",
        (example["input_ids"], example["attention_mask"]),
        dynamic_shapes=(sizes, sizes),
    )
    tokenizer.backend_tokenizer.enable_padding(pad_id=tokenizer.pad_token_id)
    tokenizer.backend_tokenizer.enable_truncation(LONGEST)
    tokenizer.backend_tokenizer.save(str(folder / "tokenizer.json"))


def serve(folder: Path, sentences: list[str]) -> None:
    """Prints the nearest of the sentences to each line of the input."""
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    encoder = firesteel.load(folder / "model.firesteel")

    def embed(texts: list[str]) -> torch.Tensor:
        rows = tokenizer.encode_batch(texts)
        return encoder(
            torch.tensor([row.ids for row in rows]),
            torch.tensor([row.attention_mask for row in rows]),
        )

    known = embed(sentences)
    for line in sys.stdin:
        likeness, nearest = (known @ embed([line])[0]).max(0)
        print(f"{likeness:.3f} {sentences[nearest]}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("action", choices=["save", "serve"])
    parser.add_argument("folder", type=Path)
    parser.add_argument("sentences", nargs="*", help="to serve: those to choose among")
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    options = parser.parse_args()
    if options.action == "save":
        save(options.model, options.folder)
    elif options.sentences:
        serve(options.folder, options.sentences)
    else:
        parser.error("serve needs at least one sentence")


if __name__ == "__main__":
    main()
