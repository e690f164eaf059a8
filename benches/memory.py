"""Training's peak memory and speed beside eager and Inductor, each contender in its own process.

    python -m benches.memory head [MODEL ...]   # a large vocabulary: qwen, gpt2, smollm2
    python -m benches.memory budget             # half the memory, beside the other ways to save it
    python -m benches.memory losses             # exits with 1 if they stray further than eager's

`--scale` shrinks the number of tokens, and `--rounds 0` measures memory alone.
"""

import argparse
import copy
import statistics
import sys
import tempfile
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import torch
import transformers
from rich.console import Console
from rich.table import Table

from firesteel.bench import probes
from firesteel.bench.contenders import prepare
from firesteel.bench.timing import format_seconds, interleave, seconds_per_call

from .harness import models
from .harness.runner import start_worker

_SMALL_QWEN = {"hidden_size": 512, "intermediate_size": 1536, "num_hidden_layers": 4}
_SMOLLM2 = {"hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30}
# Each gives a model with random weights, and the shape of a step's tokens.
MODELS = {
    "qwen": lambda: (
        transformers.Qwen3ForCausalLM(
            transformers.Qwen3Config(
                **_SMALL_QWEN, num_attention_heads=8, num_key_value_heads=4, head_dim=64
            )
        ),
        (2, 1024),
    ),
    "gpt2": lambda: (models.build("gpt2", True).model, (1, 1024)),
    "smollm2": lambda: (
        transformers.LlamaForCausalLM(
            transformers.LlamaConfig(
                **_SMOLLM2,
                vocab_size=49152,
                num_attention_heads=9,
                num_key_value_heads=3,
                tie_word_embeddings=True,
            )
        ),
        (1, 1024),
    ),
    "llama": lambda: (models.build("llama", True).model, (2, 512)),
}


class StepJob:
    """A training step. `settings` are keywords of the compile, and the three that are popped."""

    def __init__(self, name, scale, contender, settings):
        torch.manual_seed(0)
        self._model, (batch, length) = MODELS[name]()
        self._tokens = torch.randint(self._model.config.vocab_size, (batch, int(length * scale)))
        if settings.pop("checkpoints", False):
            self._model.gradient_checkpointing_enable({"use_reentrant": False})
        if share := settings.pop("activation_memory_budget", None):
            torch._functorch.config.activation_memory_budget = share
        if settings.pop("returns_logits", False):
            compiled = prepare(contender, self._model, **settings)
            self._forward = lambda: compiled(**self._inputs())
        else:
            loss = prepare(contender, lambda inputs: self._model(**inputs).loss, **settings)
            self._forward = lambda: {"loss": loss(self._inputs())}

    def _inputs(self):
        return {"input_ids": self._tokens, "labels": self._tokens, "use_cache": False}

    def _step(self):
        results = self._forward()  # Logits live on through backward, as in a training loop.
        results["loss"].backward()
        gradients = [parameter.grad for parameter in self._model.parameters()]
        self._model.zero_grad()
        return results["loss"].item(), gradients

    def measure(self):
        loss, gradients = self._step()
        norm = torch.nn.utils.get_total_norm(gradients).item()
        gradient_bytes = sum(gradient.nbytes for gradient in gradients)
        del gradients
        own = {x.untyped_storage().data_ptr() for x in (*self._model.parameters(), self._tokens)}
        sizes = {}

        def note(x):
            sizes[x.untyped_storage().data_ptr()] = x.untyped_storage().nbytes()
            return x.detach()

        peak = probes.peak_bytes(self._step)
        with torch.autograd.graph.saved_tensors_hooks(note, lambda x: x):
            self._forward()
        kept = sum(size for address, size in sizes.items() if address not in own)
        return {"loss": loss, "norm": norm, "peak": peak, "gradients": gradient_bytes, "kept": kept}

    def time(self):
        with torch.compiler.set_stance("fail_on_recompile"):
            return seconds_per_call(self._step, 0.5)


def compare(name, contenders, args):
    """Print a row for each (title, contender, settings)."""
    with ExitStack() as stack:
        found, timers = {}, {}
        for title, contender, settings in contenders:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            worker = stack.enter_context(start_worker(folder))
            worker.create("benches.memory:StepJob", name, args.scale, contender, settings)
            found[title], timers[title] = worker.call("measure"), partial(worker.call, "time")
            print(name, title, found[title], file=sys.stderr, flush=True)
            if not args.rounds:
                worker.close()
        times = interleave(timers, args.rounds) if args.rounds else {}
    heads = "peak MiB", "less gradients", "kept MiB", "step", "loss", "gradient norm"
    table = Table(name, *heads)
    for title, row in found.items():
        sizes = row["peak"], row["peak"] - row["gradients"], row["kept"]
        step = format_seconds(statistics.median(times[title])) if times else ""
        figures = *(f"{size / 2**20:.0f}" for size in sizes), step
        table.add_row(title, *figures, f"{row['loss']:.5f}", f"{row['norm']:.5f}")
    Console(width=140).print(table)


def head(args):
    with_logits = {"returns_logits": True}
    contenders = [
        ("eager", "eager", {}),
        ("Inductor, loss alone", "inductor", {}),
        ("firesteel, loss alone", "firesteel", {}),
        ("Inductor, with logits", "inductor", with_logits),
        ("firesteel.compile, with logits", "firesteel.compile", with_logits),
        (
            "firesteel.compile, drop_logits",
            "firesteel.compile",
            {**with_logits, "options": {"drop_logits": True}},
        ),
    ]
    for name in args.models or ["qwen", "gpt2", "smollm2"]:
        compare(name, [x for x in contenders if args.only in x[0]], args)


def budget(args):
    contenders = [
        ("firesteel", "firesteel", {}),
        *(
            (f"firesteel, budget {x}", "firesteel", {"options": {"memory_budget": x}})
            for x in (0.5, 0.08)
        ),
        ("eager, checkpoints", "eager", {"checkpoints": True}),
        ("Inductor", "inductor", {}),
        ("Inductor, checkpoints", "inductor", {"checkpoints": True}),
        ("Inductor, budget 0.33", "inductor", {"activation_memory_budget": 0.33}),
    ]
    compare("llama", [x for x in contenders if args.only in x[0]], args)


def losses(args):
    """Fine-tune distilgpt2 on the project's licence for 20 steps."""
    name = "distilbert/distilgpt2"
    text = " ".join((Path(__file__).parents[1] / "LICENSE").read_text().split())
    tokens = torch.tensor(
        transformers.AutoTokenizer.from_pretrained(name)(text, verbose=False).input_ids
    )
    length = int(256 * args.scale)
    starts = torch.randint(len(tokens) - length, (20,), generator=torch.manual_seed(0))
    start = transformers.AutoModelForCausalLM.from_pretrained(name).eval()

    def curve(model, contender, **settings):
        def loss(batch):
            logits = model(input_ids=batch[None], use_cache=False).logits[0]
            return torch.nn.functional.cross_entropy(logits[:-1], batch[1:])

        loss, found = prepare(contender, loss, **settings), []
        optimizer = torch.optim.AdamW(model.parameters(), lr=2e-5, fused=True)
        for first in starts:
            (value := loss(tokens[first : first + length].clone())).backward()
            optimizer.step()
            optimizer.zero_grad()
            found.append(value.item())
        return torch.tensor(found, dtype=torch.float64)

    exact, gaps = curve(copy.deepcopy(start).double(), "eager"), []
    for contender, settings in (
        ("eager", {}),
        ("firesteel", {"options": {"memory_budget": 0.6}}),
        ("firesteel", {}),
    ):
        gap = (curve(copy.deepcopy(start), contender, **settings) - exact).abs()
        gaps.append(gap.mean())
        print(f"{contender} {settings}: from float64 by {gap.mean():.1e}, at most {gap.max():.1e}")
    return int(not max(gaps[1:]) <= 2 * gaps[0])


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("what", choices=("head", "budget", "losses"))
    parser.add_argument("models", nargs="*", metavar="MODEL", help=", ".join(MODELS))
    parser.add_argument("--scale", type=float, default=1.0)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", default="", help="the contenders whose titles have this text")
    args = parser.parse_args()
    if unknown := set(args.models) - set(MODELS):
        parser.error(f"no such model: {', '.join(sorted(unknown))}")
    return {"head": head, "budget": budget, "losses": losses}[args.what](args)


if __name__ == "__main__":
    sys.exit(main())
