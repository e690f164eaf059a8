"""Training steps that differentiate a gradient, beside eager: `python -m benches.derivatives`.

A step computes the loss and the weights' gradients. Inductor cannot run any of them.
"""

import argparse
import statistics
from collections.abc import Callable
from functools import partial
from itertools import pairwise

import torch
from torch import Tensor, nn

from firesteel.bench.probes import compare
from firesteel.bench.timing import format_seconds, interleave, seconds_per_call

Model = Callable[[Tensor], Tensor]
Case = tuple[nn.Module, Callable[..., Tensor], tuple[Tensor, ...]]


def slope(y: Tensor, x: Tensor) -> Tensor:
    return torch.autograd.grad(y.sum(), x, create_graph=True)[0]


def burgers_residual(model: Model, points: Tensor) -> Tensor:
    u = model(points)[:, 0]
    u_t, u_x = slope(u, points).unbind(1)
    return (u_t + u * u_x - 0.01 * slope(u_x, points)[:, 1]).square().mean()


def wasserstein_loss(critic: Model, real: Tensor, fake: Tensor, between: Tensor) -> Tensor:
    steepness = slope(critic(between), between).flatten(1).norm(dim=1)
    return critic(fake).mean() - critic(real).mean() + 10 * (steepness - 1).square().mean()


def physics_informed(scale: float) -> Case:
    hidden = [x for a, b in pairwise([2, 64, 64, 64, 64]) for x in (nn.Linear(a, b), nn.Tanh())]
    points = torch.rand(round(4096 * scale), 2, requires_grad=True)
    return nn.Sequential(*hidden, nn.Linear(64, 1)), burgers_residual, (points,)


def dense_critic(scale: float, has_norms: bool) -> Case:
    layers: list[nn.Module] = []
    for a, b in pairwise([64, 256, 256, 256]):
        layers += [nn.Linear(a, b), *[nn.LayerNorm(b)] * has_norms, nn.LeakyReLU(0.2)]
    critic = nn.Sequential(*layers, nn.Linear(256, 1))
    return critic, wasserstein_loss, samples(round(512 * scale), 64)


def image_critic(scale: float) -> Case:
    layers: list[nn.Module] = []
    for a, b in pairwise([3, 32, 64, 128]):
        layers += [nn.Conv2d(a, b, 4, 2, 1), nn.InstanceNorm2d(b, affine=True), nn.LeakyReLU(0.2)]
    critic = nn.Sequential(*layers, nn.Flatten(), nn.Linear(128 * 4 * 4, 1))
    return critic, wasserstein_loss, samples(round(64 * scale), 3, 32, 32)


def samples(*shape: int) -> tuple[Tensor, ...]:
    real, fake = torch.randn(shape), torch.randn(shape)
    return real, fake, torch.lerp(real, fake, 0.3).requires_grad_()


CASES: dict[str, Callable[[float], Case]] = {
    "physics-informed MLP": physics_informed,
    "MLP critic with layer norms": partial(dense_critic, has_norms=True),
    "MLP critic without norms": partial(dense_critic, has_norms=False),
    "convolutional critic": image_critic,
}


def step(loss: Callable[..., Tensor], call: Model, model: nn.Module, inputs: tuple[Tensor, ...]):
    weights = [*model.parameters()]
    for x in (*weights, *inputs):
        x.grad = None
    (value := loss(call, *inputs)).backward()
    return [value], [torch.zeros_like(x) if x.grad is None else x.grad for x in weights]


def row(name: str, options: argparse.Namespace) -> str:
    torch.manual_seed(0)
    torch.compiler.reset()
    model, loss, inputs = CASES[name](options.scale)
    compiled = partial(torch.compile, backend="firesteel", fullgraph=True, dynamic=False)
    steps = {
        "eager": partial(step, loss, model, model, inputs),
        "loss": partial(step, compiled(loss), model, model, inputs),
        "model": partial(step, loss, compiled(model), model, inputs),
    }
    expected = steps["eager"]()
    for way, run in steps.items():
        if not compare(run(), expected)["right"]:
            raise SystemExit(f"The {name} gives a wrong result with its {way} compiled.")
    timers = {way: partial(seconds_per_call, run, options.seconds) for way, run in steps.items()}
    eager, *ours = map(statistics.median, interleave(timers, options.rounds).values())
    return (
        " | ".join(["| " + name, format_seconds(eager), *(f"{eager / x:.2f}x" for x in ours)])
        + " |"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="a part of the names of the cases to run")
    parser.add_argument("--scale", type=float, default=1.0, help="a factor for the batch sizes")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=0.3)
    options = parser.parse_args()
    print("| Training step | eager | loss compiled | model compiled |\n|---|--:|--:|--:|")
    for name in CASES:
        if options.only in name:
            print(row(name, options), flush=True)


if __name__ == "__main__":
    main()
