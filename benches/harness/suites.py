"""What each suite has to know. Suites that ask for the same thing share one measurement."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

MODES = ("inference", "training")
CACHES = ("cold", "primed", "warm")
RUN = "run"

PRETRAINED = ("distilgpt2", "bert", "resnet18", "llama")
COMPILE = ("llama", "gpt2", "bert", "t5", "vit", "resnet50")
GENERATION = "generation"
DEPTHS = {8: "llama-8", 16: "llama-16", 32: "llama", 64: "llama-64"}
SPEED = ("llama", "decoding", "gpt2", "bert", "t5", "vit", "resnet50", "convnext")
QUICK = ("llama-4", "resnet18")
MODELS = tuple(dict.fromkeys(PRETRAINED + SPEED))

MAIN = ("inductor", "firesteel")
OURS = ("firesteel", "firesteel.compile")
REMEDIES = ("inductor-layers", "inductor-nested")
EVERY = ("aot_eager", "inductor", "inductor-layers", "firesteel", "firesteel.compile")
FROZEN = ("inductor-frozen", "firesteel-frozen")


class Need(NamedTuple):
    model: str
    mode: str
    contender: str
    what: str  # The first call with one of `CACHES`, or `RUN`.

    @property
    def key(self) -> str:
        return "/".join(self)


def needs(suite: str, models: Sequence[str] | None) -> Iterator[Need]:
    """With `models`, the suite is run on those instead of its own."""
    match suite:
        case "pretrained":
            yield from _cross(models or PRETRAINED, MAIN, ["cold", RUN])
        case "compile":
            llamas = [model for model in models or COMPILE if model.startswith("llama")]
            others = [model for model in models or COMPILE if model not in llamas]
            yield from _cross(others, ["inductor"], ["primed"])
            yield from _cross(llamas, ["inductor", "inductor-precompile"], ["cold", "warm"])
            yield from _cross(llamas, REMEDIES, ["cold"])
            yield from _cross(others, ["firesteel"], ["cold", "warm"])
            yield from _cross(llamas, OURS, ["cold", "warm"])
            yield from _cross(llamas, [*OURS, "firesteel-no-reuse"], [RUN])
        case "generate":
            whats = ["cold", "warm", RUN]
            yield from _cross([GENERATION], ["firesteel.compile"], whats, modes=["inference"])
        case "depth":
            yield from _cross(models or DEPTHS.values(), [*MAIN, "firesteel.compile"], ["cold"])
        case "speed":
            yield from _cross(models or SPEED, EVERY, ["cold", RUN])
            yield from _cross(models or SPEED, MAIN, ["warm"])
            yield from _cross(models or SPEED, FROZEN, ["cold", RUN], modes=["inference"])
        case "quick":
            yield from _cross(models or QUICK, MAIN, ["cold", RUN], modes=["inference"])


def _cross(
    models: Iterable[str],
    contenders: Sequence[str],
    whats: Sequence[str],
    modes: Sequence[str] = MODES,
) -> Iterator[Need]:
    for model in models:
        decodes = model.startswith("decoding")
        for mode in ["inference"] if decodes else modes:
            if RUN in whats:
                yield Need(model, mode, "eager", RUN)
            for contender in contenders:
                # With a KV cache each layer recompiles, and past Dynamo's limit runs eagerly.
                if not (decodes and contender == "inductor-layers"):
                    yield from (Need(model, mode, contender, what) for what in whats)
