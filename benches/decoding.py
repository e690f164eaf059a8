"""`generate` with weights of each size, beside llama.cpp: `python -m benches.decoding`.

It needs torchao, and for `--llama-bench` the `gguf` package. llama.cpp must be built for this CPU:
conda-forge's build uses no AVX2. Its rate is of the model alone, with no sampling.
"""

import argparse
import json
import statistics
import subprocess
import tempfile
import time
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import torch

import firesteel
from firesteel._compat.tensors.examples import plain_tensors
from firesteel.bench.timing import format_seconds, interleave, seconds_per_call
from firesteel.bench.worker import Worker

KINDS = ("float32", "bfloat16", "int8", "int8-activations", "int4")
PEERS = {"int8": "Q8_0", "int8-activations": "Q8_0", "int4": "Q4_0"}
CONTEXT = 16


def load(name: str, kind: str):
    """The quantised kinds are torchao's, of every linear layer, with bfloat16 around them."""
    from transformers import AutoModelForCausalLM

    dtype = torch.float32 if kind == "float32" else torch.bfloat16
    model = AutoModelForCausalLM.from_pretrained(name, dtype=dtype).eval()
    model.generation_config.eos_token_id = None
    if kind in PEERS:
        from torchao import quantization
        from torchao.prototype.quantization.int4 import PrototypeInt4WeightOnlyConfig

        config = {
            "int8": quantization.Int8WeightOnlyConfig,
            "int8-activations": quantization.Int8DynamicActivationInt8WeightConfig,
            "int4": partial(PrototypeInt4WeightOnlyConfig, group_size=32),
        }[kind]
        quantization.quantize_(model, config(set_inductor_config=False))
    return model


class Generation:
    """A model through `firesteel.compile`, in a process of its own."""

    def __init__(self, name: str, kind: str, options: argparse.Namespace) -> None:
        torch.set_num_threads(options.threads)
        self._model, self._options = load(name, kind), options
        self._compiled = firesteel.compile(self._model)
        self.token(), self.prompt()

    def token_bytes(self) -> int:
        layers = [x for x in self._model.modules() if isinstance(x, torch.nn.Linear)]
        parts = [plain_tensors(layer.weight) for layer in layers]
        return sum(x.nbytes for outer, *inner in parts for x in inner or [outer])

    def difference(self) -> float:
        """Measures the last of some tokens' logits against eager's, given the same tokens."""
        ours = self._generate(CONTEXT, 4, output_logits=True, return_dict_in_generate=True)
        with torch.no_grad():
            eager = self._model(ours.sequences[:, :-1], logits_to_keep=1).logits[:, 0].float()
        return float((ours.logits[-1] - eager).norm() / eager.norm())

    def token(self) -> float:
        count = self._options.tokens
        return (self._seconds(CONTEXT, 1 + count) - self._seconds(CONTEXT, 1)) / count

    def prompt(self) -> float:
        return self._seconds(self._options.prompt, 1)

    def _seconds(self, length: int, count: int) -> float:
        start = time.perf_counter()
        self._generate(length, count)
        return time.perf_counter() - start

    def _generate(self, length: int, count: int, **settings):
        tokens = torch.arange(100, 100 + length)[None]
        return self._compiled.generate(tokens, max_new_tokens=count, do_sample=False, **settings)


class Llama:
    """llama.cpp, with or without its flash attention, whichever is quicker."""

    def __init__(self, name: str, kind: str, options: argparse.Namespace) -> None:
        from . import gguf_file

        path = Path(tempfile.gettempdir()) / "model.gguf"
        self._bytes, self._options = gguf_file.write(load(name, "float32"), path, kind), options
        self._command = [options.llama_bench, "-m", path, "-t", options.threads, "-ngl", 0]

    def token_bytes(self) -> int:
        return self._bytes

    def difference(self) -> None:
        return None

    def token(self) -> float:
        return (
            self._seconds("-p", 0, "-d", CONTEXT, "-n", self._options.tokens) / self._options.tokens
        )

    def prompt(self) -> float:
        return self._seconds("-p", self._options.prompt, "-n", 0)

    def _seconds(self, *flags: object) -> float:
        command = map(str, [*self._command, *flags, "-fa", "0,1", "-r", 1, "-o", "json"])
        output = subprocess.run([*command], capture_output=True, check=True).stdout
        return min(run["avg_ns"] for run in json.loads(output)) / 1e9


def bandwidth(threads: int) -> float:
    """Takes the quickest of several ways to read 1 GiB, in bytes a second."""
    torch.set_num_threads(threads)
    matrix, vector = torch.ones(1 << 16, 1 << 12), torch.ones(1, 1 << 12)
    product = partial(firesteel.compile(torch.nn.functional.linear), vector, matrix)
    quarters = partial(
        firesteel.compile(lambda a, b, c, d: (a + b + c + d).sum()), *matrix.chunk(4)
    )
    ways = matrix.sum, partial(torch.mv, matrix, vector[0]), product, quarters
    return matrix.nbytes / min(seconds_per_call(way, 0) for way in ways for _ in range(6))


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M", help="any Llama")
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=KINDS)
    parser.add_argument("--llama-bench", type=Path, help="llama.cpp's program of that name")
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--tokens", type=int, default=48, help=f"made after {CONTEXT} given ones")
    parser.add_argument("--prompt", type=int, default=128, help="the tokens of the timed prompt")
    parser.add_argument("--rounds", type=int, default=3)
    return parser.parse_args()


def main() -> None:
    options = parse()
    jobs = dict.fromkeys(options.kinds, "Generation")
    if options.llama_bench:
        jobs |= {PEERS[kind]: "Llama" for kind in options.kinds if kind in PEERS}
    peak = bandwidth(options.threads)
    with ExitStack() as stack:
        folder, workers = Path(stack.enter_context(tempfile.TemporaryDirectory())), {}
        for kind, job in jobs.items():
            workers[kind] = stack.enter_context(Worker(folder / kind))
            workers[kind].create(f"benches.decoding:{job}", options.model, kind, options)

        def medians(method: str) -> dict[str, float]:
            timers = {kind: partial(worker.call, method) for kind, worker in workers.items()}
            readings = interleave(timers, options.rounds)
            return {kind: statistics.median(seconds) for kind, seconds in readings.items()}

        token, prompt = medians("token"), medians("prompt")
        print(f"{options.threads} thread(s) read {peak / 1e9:.1f} GB/s.\n")
        print("| Weights | tokens/s | against llama.cpp | of the bandwidth | prompt | from eager |")
        print("|---|--:|--:|--:|--:|--:|")
        for kind, worker in workers.items():
            peer, difference = token.get(PEERS.get(kind)), worker.call("difference")
            cells = (
                kind if kind in KINDS else f"llama.cpp {kind}",
                f"{1 / token[kind]:.1f}",
                f"{peer / token[kind]:.2f}x" if peer else "",
                f"{worker.call('token_bytes') / token[kind] / peak:.0%}",
                format_seconds(prompt[kind]),
                "" if difference is None else f"{difference:.0e}",
            )
            print(f"| {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
