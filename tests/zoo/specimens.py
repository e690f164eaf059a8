"""What every library's models have in common: a name, a tiny build, and inputs that it takes."""

import copy
import importlib

import torch
from torch.utils._pytree import tree_leaves

LIBRARIES = ("transformers", "timm", "diffusers")


class CannotBuild(Exception):
    """No tiny form of the model runs in eager."""


def _adapter(library):
    return importlib.import_module(f"tests.zoo.from_{library}")


def names(libraries=LIBRARIES):
    return [f"{library}/{name}" for library in libraries for name in _adapter(library).names()]


def build(name):
    """The first of a model's tiny forms that runs forward and backward, with its keywords.

    An adapter offers pairs: a function that builds the model, and one that lists inputs for it.
    """
    library, _, kind = name.partition("/")
    errors = []
    for make, inputs_for in _adapter(library).attempts(kind):
        torch.manual_seed(0)
        try:
            model = _woken(make().train())
            choices = list(inputs_for(model))
        except Exception as error:
            errors.append(brief(error))
            continue
        first = None
        for inputs in choices:
            try:
                _try(copy.deepcopy(model), inputs)  # It may keep state that cannot be copied.
            except Exception as error:
                first = first or brief(error)
            else:
                return model, inputs
        errors.append(first or "no inputs are known for it")
    raise CannotBuild(" | ".join(dict.fromkeys(errors)))


def brief(error):
    return f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"


def _woken(model):
    """A weight or a scale that starts at nothing would hide the layers before it."""
    with torch.no_grad():
        for weight in model.parameters():
            if weight.is_floating_point() and not (weight.abs() > 1e-4).any():
                weight.normal_(0, 0.1)
    for module in model.modules():
        # Rates of dropping whole blocks rise with depth, and here there is hardly any.
        if isinstance(vars(module).get("drop_prob"), float):
            module.drop_prob = 0.0
    return model


def _try(model, inputs):
    results = [x for x in tree_leaves(model(**copy.deepcopy(inputs))) if torch.is_tensor(x)]
    trained = [x for x in results if x.requires_grad]
    if not trained or any(x.isnan().any() for x in trained):
        raise ValueError("no output has a gradient, or one is NaN")
    torch.autograd.backward(trained, [torch.ones_like(x) for x in trained])
