"""The error of the CPU target's own float32 functions, and the fits behind their coefficients.

python benches/math_accuracy.py              # every 251st float32, beside eager's error
python benches/math_accuracy.py --every 1    # all of them: minutes for each function
python benches/math_accuracy.py --fit        # prints the coefficients
"""

import argparse
import math

import torch
from rich.console import Console
from rich.table import Table

from firesteel.context.options import Options
from firesteel.ir.target import KernelRequest
from firesteel.ir.text import parse_kernel
from firesteel.targets.llvm import compile_kernels
from firesteel.targets.llvm.functions import FLOAT32

LN2 = math.log(2)
BATCH = 1 << 20


def compiled(function):
    kernel = parse_kernel(
        "n0 = symbol(0, None)\nwith kernel('cpu'), outer(i0=n0):\n"
        f"    store(p1[i0], {function}(load(f32, p0[i0])))"
    )
    (generated,) = compile_kernels([KernelRequest(function, kernel, {"n0": BATCH})], Options())
    launch = generated.kernel.load()

    def run(x):
        result = torch.empty_like(x)
        launch(x, result, len(x))
        return result

    return run


def ulps(got, exact):
    """The error in units of float32's last place. A wrong NaN or infinity is infinitely wrong."""
    place = torch.frexp(exact.abs().clamp(2.0**-126, 2.0**127)).exponent - 24
    error = ((got.double() - exact).abs() / 2.0 ** place.double()).nan_to_num(math.inf, math.inf)
    return error.masked_fill((got == exact.float()) & got.isinf() | got.isnan() & exact.isnan(), 0)


def worst_errors(function, every):
    """For firesteel and for eager: the largest error, and the argument that has it."""
    reference = getattr(torch, function)
    contenders, worst = (compiled(function), reference), [(0.0, 0.0)] * 2
    for start in range(-(1 << 31), 1 << 31, BATCH * every):
        bits = torch.arange(start, min(start + BATCH * every, 1 << 31), every)
        x = bits.int().view(torch.float32)
        exact = reference(x.double())
        for at, contender in enumerate(contenders):
            error, where = ulps(contender(x), exact).max(0)
            worst[at] = max(worst[at], (error.item(), x[where].item()))
    return worst


def minimax(low, high, count, target, weight):
    """The float32 coefficients, lowest power first, that minimise the largest weighted error."""
    angles = (torch.arange(2000, dtype=torch.float64) + 0.5) * math.pi / 2000
    x = (low + high) / 2 + (high - low) / 2 * angles.cos()
    basis = x[:, None] ** torch.arange(count) * weight(x)[:, None]
    rest, found = target(x) * weight(x), []
    # Each coefficient is rounded before the later ones are fitted, so they make up for it.
    for power in range(count):
        emphasis = torch.ones_like(x)
        for _ in range(200):  # Lawson's iteration.
            root = emphasis.sqrt()[:, None]
            fit = torch.linalg.lstsq(basis[:, power:] * root, rest[:, None] * root, driver="gels")
            emphasis *= (basis[:, power:] @ fit.solution[:, 0] - rest).abs()
            emphasis = emphasis / emphasis.sum() + 1e-14
        found.append(fit.solution[0, 0].float().item())
        rest = rest - found[-1] * basis[:, power]
    return found, rest.abs().max().item()


def _erfc_factor(t):
    return torch.special.erfcx(2 / t - 2) / t


def _erfinv_factor(depth):
    x = (-(-depth).expm1()).sqrt()
    return x.erfinv() / x


def _erfinv_fit(low, high, depth):
    return low, high, 9, lambda t: _erfinv_factor(depth(t)), lambda t: 1 / _erfinv_factor(depth(t))


# For each polynomial: its range, its length, what it stands for, and what turns its error into
# the relative error of the result.
FITS = {
    "_EXP": (-0.347, 0.347, 5, lambda r: r.expm1() / r, lambda r: r.abs() / r.exp()),
    "_EXPM1": (-0.347, 0.347, 5, lambda r: (r.expm1() - r) / r**2, lambda r: r**2 / r.expm1()),
    "_EXP2M1": (-0.5, 0.5, 6, lambda r: (r * LN2).expm1() / r, lambda r: r / (r * LN2).expm1()),
    "_LOG": (-0.293, 0.4143, 8, lambda f: (f.log1p() - f) / f**2, lambda f: f**2 / f.log1p()),
    "_ERF": (0, 4, 8, lambda x: x.erfc().log2() / x, lambda x: LN2 * x * x.erfc() / x.erf()),
    "_ERFC": (0.165, 1, 10, _erfc_factor, lambda t: 1 / _erfc_factor(t)),
    "_SIN": (0, 0.63, 3, lambda s: (s.sqrt().sin() / s.sqrt() - 1) / s, lambda s: s),
    "_COS": (0, 0.63, 4, lambda s: (s.sqrt().cos() - 1) / s, lambda s: s / s.sqrt().cos()),
    "_ERFINV_NEAR": _erfinv_fit(-2.5, 2.5, lambda t: t + 2.5),
    "_ERFINV_FAR": _erfinv_fit(5**0.5 - 3, 1, lambda t: (t + 3) ** 2),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("functions", nargs="*", default=list(FLOAT32))
    parser.add_argument("--every", type=int, default=251)
    parser.add_argument("--fit", action="store_true")
    args = parser.parse_args()
    if args.fit:
        for name, problem in FITS.items():
            coefficients, error = minimax(*problem)
            print(f"{name} = ({', '.join(f'{c:.9g}' for c in coefficients)})  # {error:.1e}")
        return
    table = Table("function", "firesteel, ulp", "at", "eager, ulp")
    for function in args.functions:
        (error, where), (eager, _) = worst_errors(function, args.every)
        table.add_row(function, f"{error:.2f}", f"{where:.9g}", f"{eager:.2f}")
    Console().print(table)


if __name__ == "__main__":
    main()
