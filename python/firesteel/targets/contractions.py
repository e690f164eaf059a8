"""Turns each contraction into a target's own kernel, or else into a call of the library's."""

from dataclasses import replace
from itertools import zip_longest

import torch

from ..ir.contraction import bare
from ..ir.plan import Call, Contraction, Plan, Step
from ..ir.target import KernelTable, Targets

aten = torch.ops.aten


def choose_contraction_kernels(plan: Plan, targets: Targets, compiled: KernelTable) -> Plan:
    steps: list[Step] = []
    buffers = dict(plan.buffers)
    pairs = zip_longest(plan.steps, plan.steps[1:])
    for step, following in pairs:
        if not isinstance(step, Contraction):
            steps.append(step)
            continue
        target = targets(step.result.device)
        if isinstance(following, Contraction) and (
            call := target.own_pair(plan, step, following, compiled)
        ):
            steps.append(call)
            next(pairs)
        elif call := target.own_contraction(plan, step, compiled):
            steps.append(call)
        else:
            steps += [*step.formulas, library_call(bare(step)), *filter(None, [step.epilogue])]
            if step.window:
                name = step.result.buffer
                buffers[name] = buffers[name]._replace(source="result")
    return replace(plan, steps=tuple(steps), buffers=buffers)


def library_call(step: Contraction) -> Call:
    """Builds the ATen call of a bare contraction. A convolution allocates its own result."""
    left, right, bias, result = step.left, step.right, step.bias, step.result
    if step.window:
        *settings, groups = step.window
        no_padding = [0] * len(step.window.stride)
        args = (left, right, bias, *map(list, settings), False, no_padding, groups)
        target = aten.convolution.default
        return Call(target, args, {}, result.buffer, "library", step.op, origins=step.origins)
    operands = (left, right) if bias is None else (bias, left, right)
    target, written = getattr(aten, step.op.split(".")[1]).out, frozenset({result.buffer})
    return Call(
        target, operands, {"out": result}, None, "library", step.op, written, True, step.origins
    )
