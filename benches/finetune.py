"""Fine-tunes pretrained distilgpt2 in eager and compiled, optimizer too, and compares the losses.

    python benches/finetune.py [steps]

The text is the project's licence, and dropout is off. Exits with 1 if the curves part.
"""

import copy
import sys
from pathlib import Path

import torch
from rich.progress import track
from transformers import AutoModelForCausalLM, AutoTokenizer

MODEL = "distilbert/distilgpt2"
LENGTH = 32
LARGEST_GAP = 0.01


def losses(model, batches, wrap, label):
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-5, foreach=True)
    forward, step = wrap(model), wrap(optimizer.step)
    found = []
    for batch in track(batches, label):
        loss = forward(input_ids=batch, labels=batch, use_cache=False).loss
        loss.backward()
        step()
        optimizer.zero_grad()
        found.append(loss.item())
    return torch.tensor(found)


def main():
    steps = int(sys.argv[1]) if len(sys.argv) > 1 else 200
    text = " ".join((Path(__file__).parents[1] / "LICENSE").read_text().split())
    tokens = torch.tensor(AutoTokenizer.from_pretrained(MODEL)(text, verbose=False).input_ids)
    starts = torch.randint(len(tokens) - LENGTH, (steps,), generator=torch.manual_seed(0))
    batches = [tokens[None, start : start + LENGTH].clone() for start in starts]
    model = AutoModelForCausalLM.from_pretrained(MODEL).eval()

    eager = losses(copy.deepcopy(model), batches, lambda f: f, "eager")
    ours = losses(model, batches, lambda f: torch.compile(f, backend="firesteel"), "firesteel")
    gap = (ours - eager).abs().max()
    for name, curve in (("eager", eager), ("firesteel", ours)):
        print(
            f"{name}: mean loss {curve[:10].mean():.4f} at first, {curve[-10:].mean():.4f} at last"
        )
    print(f"largest difference in {steps} steps: {gap:.1e}")
    return int(not gap < LARGEST_GAP)


if __name__ == "__main__":
    sys.exit(main())
