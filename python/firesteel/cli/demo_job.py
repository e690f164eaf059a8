"""The demo's work for one column of its table. It runs in a process of its own."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import transformers

from .._compat.runtime import import_dynamo
from ..bench.timing import seconds_per_call

# Charles Dickens, A Tale of Two Cities.
TEXT = (
    "It was the best of times, it was the worst of times, it was the age of wisdom, it was the age "
    "of foolishness, it was the epoch of belief, it was the epoch of incredulity, it was the "
    "season of Light, it was the season of Darkness, it was the spring of hope, it was the winter "
    "of despair, we had everything before us, we had nothing before us, we were all going direct "
    "to Heaven, we were all going direct the other"
)


class DemoJob:
    def __init__(self, name: str, compiler: str, device: str | None) -> None:
        import_dynamo()  # Every backend needs it, so no backend is charged for it.
        self._compiler = compiler
        self._device = device or ("cuda" if torch.cuda.is_available() else "cpu")
        self._tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        self._tokens = self._tokenizer(TEXT, return_tensors="pt").input_ids.to(self._device)
        load = transformers.AutoModelForCausalLM.from_pretrained
        # Dropout stays off in fine-tuning too, so that the columns can be compared.
        self._model = load(name, dtype=torch.float32).to(self._device).eval()
        # Without a loss type, transformers logs a warning in mid-graph.
        self._model.loss_type = "ForCausalLM"
        self._compiled: Any = None

    def device_name(self) -> str:
        return torch.cuda.get_device_name() if self._device == "cuda" else "the CPU"

    def first_call(self, task: str) -> tuple[float, float]:
        """How long it takes, and its largest difference from eager."""
        step = partial(self._finished, task)
        start = time.perf_counter()
        if self._compiled is None:
            self._compiled = self._compile()
        results = step(self._compiled)
        seconds = time.perf_counter() - start
        pairs = zip(results, step(self._model), strict=True)
        return seconds, torch.stack([(a - b).abs().max() for a, b in pairs]).max().item()

    def time(self, task: str) -> float:
        return seconds_per_call(partial(self._finished, task, self._compiled), at_least=0.2)

    def next_word(self) -> str:
        (logits,) = self.inference(self._compiled)
        return self._tokenizer.decode(logits[0, -1].argmax()).strip()

    def fine_tune(self) -> float:
        """Take one step. Returns the loss before it."""
        loss = self.training(self._compiled)[0]
        torch.optim.SGD(self._model.parameters(), lr=2e-3).step()
        return loss.item()

    def inference(self, model: Callable[..., Any]) -> list[torch.Tensor]:
        with torch.no_grad():
            return [model(input_ids=self._tokens, use_cache=False).logits]

    def training(self, model: Callable[..., Any]) -> list[torch.Tensor]:
        self._model.zero_grad()
        loss = model(input_ids=self._tokens, labels=self._tokens, use_cache=False).loss
        loss.backward()
        return [loss.detach(), *(p.grad for p in self._model.parameters() if p.grad is not None)]

    def _finished(self, task: str, model: Callable[..., Any]) -> list[torch.Tensor]:
        """The task's results, once the device has computed them."""
        results = getattr(self, task)(model)
        torch.get_device_module(self._device).synchronize()
        return results

    def _compile(self) -> Any:
        if self._compiler == "firesteel":
            from ..regions import compile

            return compile(self._model)
        if self._compiler == "eager":
            return self._model
        return torch.compile(self._model, backend=self._compiler)
