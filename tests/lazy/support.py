"""Calling a function through the lazy front end, as if it had run on plain tensors."""

import torch
from torch.utils._pytree import tree_leaves, tree_map

from firesteel import lazy
from firesteel.lazy.convert import _plain_copies, lazy_copies
from firesteel.lazy.memory import real
from firesteel.lazy.shapes import can_be_lazy
from firesteel.lazy.tensor import LazyTensor


def through_lazy(function, *args):
    """Updates of the arguments, shared memory and gradients all come back."""
    given = {id(x): x for x in tree_leaves(args) if torch.is_tensor(x) and can_be_lazy(x)}
    # With a second sharer, a copy keeps the whole storage and its own place in it.
    twins = dict(zip(given, lazy_copies([*given.values()] * 2)))
    others = {id(x): x for x in tree_leaves(args) if torch.is_tensor(x) and id(x) not in given}
    plain_twins = {key: x.detach().requires_grad_(x.requires_grad) for key, x in others.items()}
    returned = function(*tree_map(lambda x: (twins | plain_twins).get(id(x), x), args))
    lazy.sync()
    storages = {}
    for key, twin in twins.items():
        now, storage = real(twin._alias), given[key].untyped_storage()
        storage.resize_(now.untyped_storage().nbytes()).copy_(now.untyped_storage())
        given[key].data = twin._alias.layout.over(storage)
        storages[twin._alias.cell] = storage

    def plain(x):
        if not isinstance(x, LazyTensor):
            return x.detach() if torch.is_tensor(x) and x.grad_fn else x
        alias = x._alias
        return alias.layout.over(storages[alias.cell]) if alias.cell in storages else real(alias)

    results = tree_map(plain, returned)
    outputs = [x for x in tree_leaves(returned) if torch.is_tensor(x) and x.requires_grad]
    if not outputs:
        return results
    given, twins = given | others, twins | plain_twins
    keys = [key for key in given if given[key].requires_grad]
    pairs = zip(tree_leaves(returned), tree_leaves(results))
    values = [value for x, value in pairs if torch.is_tensor(x) and x.requires_grad]
    work = values, outputs, [twins[key] for key in keys]
    joined = dict(zip(map(id, values), _Join.apply(work, *[given[key] for key in keys])))
    return tree_map(lambda x: joined.get(id(x), x), results)


class _Join(torch.autograd.Function):
    """Its backward is that of the lazy results."""

    @staticmethod
    def forward(context, work, *inputs):
        values, context.outputs, context.twins = work
        return tuple(values)

    @staticmethod
    def backward(context, *tangents):
        tangents = [lazy.to_lazy(x) if can_be_lazy(x) else x for x in tangents]
        found = torch.autograd.grad(context.outputs, context.twins, tangents, allow_unused=True)
        # Together, so that gradients which share memory, or are one tensor, stay so.
        distinct = {id(x): x for x in found if isinstance(x, LazyTensor)}
        copies = dict(zip(distinct, _plain_copies([*distinct.values()])))
        return None, *[copies.get(id(x), x) for x in found]
