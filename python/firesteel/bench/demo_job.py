"""The demo's work for one column of its table. It runs in a process of its own."""

import torch
import transformers

from .job import ModelJob, chosen_device
from .workloads import Call, Workload

# Charles Dickens, A Tale of Two Cities.
TEXT = (
    "It was the best of times, it was the worst of times, it was the age of wisdom, it was the age "
    "of foolishness, it was the epoch of belief, it was the epoch of incredulity, it was the "
    "season of Light, it was the season of Darkness, it was the spring of hope, it was the winter "
    "of despair, we had everything before us, we had nothing before us, we were all going direct "
    "to Heaven, we were all going direct the other"
)


class DemoJob(ModelJob):
    def __init__(self, name: str, contender: str, device: str | None) -> None:
        device = chosen_device(device)
        self._tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        self._tokens = self._tokenizer(TEXT, return_tensors="pt").input_ids.to(device)
        load = transformers.AutoModelForCausalLM.from_pretrained
        # Dropout stays off in fine-tuning too, so that the columns can be compared.
        model = load(name, dtype=torch.float32).to(device).eval()
        # Without a loss type, transformers logs a warning in mid-graph.
        model.loss_type = "ForCausalLM"
        super().__init__(Workload(model, self._run), False, contender, device)

    def take_up(self, task: str) -> None:
        self._training = task == "training"

    def next_word(self) -> str:
        (logits,), _ = self._step(self._compiled)
        return self._tokenizer.decode(logits[0, -1].argmax()).strip()

    def fine_tune(self) -> float:
        """Take one step. Returns the loss before it."""
        (loss,) = self._run(self._compiled)
        loss.backward()
        optimizer = torch.optim.SGD(self._workload.model.parameters(), lr=2e-3)
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    def _run(self, call: Call) -> list[torch.Tensor]:
        labels = {"labels": self._tokens} if self._training else {}
        output = call(input_ids=self._tokens, use_cache=False, **labels)
        return [output.loss if self._training else output.logits]
