import copy
import dataclasses
import gc
import pickle
import subprocess
import sys
import weakref
from collections import OrderedDict, defaultdict, deque, namedtuple

import pytest
import torch
import torch.utils._pytree as reference
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.fx.immutable_collections import immutable_dict, immutable_list

from firesteel import pytree

Pair = namedtuple("Pair", "left right")
Span = namedtuple("Span", "start stop")


class PlainList(list):
    """Not registered, so a leaf."""


class PlainTuple(tuple):
    _fields = ("not", "enough")


@dataclasses.dataclass
class Box:
    content: object
    label: object


reference.register_pytree_node(
    Box, lambda box: ([box.content], box.label), lambda items, label: Box(items[0], label)
)


def reordered(items):
    result = OrderedDict(items)
    if result:
        result.move_to_end(next(iter(result)))
    return result


def containers(children):
    items = st.lists(children, max_size=3)
    dicts = st.dictionaries(st.sampled_from(["b", "a", 0, None]), children, max_size=3)
    return st.one_of(
        *(items.map(make) for make in (list, tuple, deque, immutable_list)),
        *(dicts.map(make) for make in (dict, reordered, immutable_dict)),
        items.map(lambda values: deque(values, maxlen=5)),
        dicts.map(lambda values: defaultdict(list, values)),
        st.builds(Pair, children, children),
        st.builds(Span, children, children),
        st.builds(Box, children, st.sampled_from([None, "x", ["unhashable"]])),
        st.tuples(children, children).map(torch.return_types.max),
    )


LEAVES = st.sampled_from(
    [None, 1, 2.5, "ab", PlainList([1]), PlainTuple([2]), {3}, torch.Size([4])]
)
TREES = st.recursive(LEAVES, containers, max_leaves=8)
STOPS = st.sampled_from([None, lambda x: isinstance(x, tuple), lambda x: isinstance(x, dict)])
quick = settings(derandomize=True, deadline=None, max_examples=150, database=None)


def assert_same_tree(actual, expected):
    actual_leaves, actual_spec = reference.tree_flatten(actual)
    expected_leaves, expected_spec = reference.tree_flatten(expected)
    assert actual_spec == expected_spec
    assert actual_leaves == expected_leaves


@quick
@given(TREES, STOPS)
def test_flattens_and_rebuilds_as_torch_does(tree, is_leaf):
    expected, expected_spec = reference.tree_flatten(tree, is_leaf)
    leaves, spec = pytree.tree_flatten(tree, is_leaf)
    assert list(map(id, leaves)) == list(map(id, expected))
    assert list(map(id, pytree.tree_leaves(tree, is_leaf))) == list(map(id, expected))
    for name in ("num_leaves", "num_nodes", "num_children"):
        assert getattr(spec, name) == getattr(expected_spec, name)
    assert spec.is_leaf() == expected_spec.is_leaf()

    numbers = range(len(leaves))
    rebuilt = reference.tree_unflatten(numbers, expected_spec)
    for same in (spec, copy.deepcopy(spec), pytree.tree_structure(tree, is_leaf)):
        assert same == spec and hash(same) == hash(spec)
        assert_same_tree(pytree.tree_unflatten(numbers, same), rebuilt)


NEAR_MISSES = [
    *([1, 2], [1], [[1], 2], [1, [2]], [], (), (1, 2), 1, None, immutable_list([1, 2])),
    *(deque([1, 2]), deque([1, 2], maxlen=2), deque([1]), Pair(1, 2), Span(1, 2)),
    *({"a": 1, "b": 2}, {"b": 2, "a": 1}, {"a": 1, "c": 2}, {"a": 1}, {}, OrderedDict(b=2, a=1)),
    *(defaultdict(list, a=1, b=2), defaultdict(int, b=2, a=1), defaultdict(int, a=1, c=2)),
    *(immutable_dict(a=1, b=2), immutable_dict(b=2, a=1), Box(1, "x"), Box(1, "y"), Box([1], "x")),
]


def test_pairs_of_trees_compare_and_map_as_in_torch():
    for first in NEAR_MISSES:
        for second in NEAR_MISSES:
            one, two = [0, first, 3], [0, second, 4]
            equal = reference.tree_structure(one) == reference.tree_structure(two)
            assert (pytree.tree_structure(one) == pytree.tree_structure(two)) == equal
            try:
                expected = reference.tree_map(lambda a, b: f"{a} {b}", one, two)
            except ValueError:
                with pytest.raises(ValueError, match="differ in structure"):
                    pytree.tree_map(lambda a, b: f"{a} {b}", one, two)
            else:
                assert_same_tree(pytree.tree_map(lambda a, b: f"{a} {b}", one, two), expected)


def test_map_takes_is_leaf_and_several_trees():
    trees = {"a": [1, 2], "b": ([3],)}, {"a": 10, "b": (20,)}, {"b": (1,), "a": 2}
    total = pytree.tree_map(
        lambda x, y, z: sum(x) + y * z, *trees, is_leaf=lambda x: type(x) is list
    )
    assert total == {"a": 23, "b": (23,)}


def test_a_type_counts_only_while_it_is_registered():
    # The way Hugging Face declares its outputs: a dataclass that is also an OrderedDict.
    class Output(OrderedDict):
        pass

    output = Output(logits=1, cache=(2, 3))
    assert pytree.tree_leaves(output) == [output]
    reference.register_pytree_node(
        Output,
        lambda value: (value.values(), list(value)),
        lambda items, keys: Output(zip(keys, items)),
        serialized_type_name="tests.Output",
    )
    leaves, spec = pytree.tree_flatten(output)
    assert leaves == [1, 2, 3]
    assert_same_tree(pytree.tree_unflatten(leaves, spec), output)
    reference._deregister_pytree_node(Output)
    with pytest.raises(ValueError, match="not registered"):
        pytree.tree_unflatten(leaves, spec)


def test_hugging_face_outputs():
    from transformers.modeling_outputs import BaseModelOutput

    output = BaseModelOutput(last_hidden_state=torch.ones(1), attentions=(torch.zeros(1),))
    mapped = pytree.tree_map(lambda x: x + 1, output)
    assert type(mapped) is BaseModelOutput and mapped.hidden_states is None
    assert (mapped.last_hidden_state.item(), mapped.attentions[0].item()) == (2, 1)


def test_a_spec_prints_and_pickles():
    tree = {"a": [1, (2,)], "b": OrderedDict(c=()), 3: Pair(4, deque([5], maxlen=2))}
    spec = pytree.tree_structure(tree)
    text = "{'a': [*, (*,)], 'b': OrderedDict({'c': ()}), 3: Pair(*, deque[2](*))}"
    assert repr(spec) == f"TreeSpec({text})"
    assert pickle.loads(pickle.dumps(spec)).unflatten([1, 2, 4, 5]) == tree
    assert spec != text


@pytest.mark.parametrize(
    "rows",
    [
        [],
        [(list, None, 2), (None, None, 0)],
        [(None, None, 0), (None, None, 0)],
        [(None, None, 1), (None, None, 0)],
        [(dict, [], 1), (None, None, 0)],
        [(list, None, 2**64 - 1), (list, None, 2)],
    ],
)
def test_a_damaged_spec_is_refused(rows):
    with pytest.raises(ValueError, match=r"one tree|one key"):
        pytree.TreeSpec(rows)


def test_unflatten_checks_its_arguments():
    spec = pytree.tree_structure([1, 2])
    for wrong in ([1], [1, 2, 3]):
        with pytest.raises(ValueError, match=f"2 leaves, but {len(wrong)}"):
            pytree.tree_unflatten(wrong, spec)
    with pytest.raises(TypeError, match="needs a TreeSpec"):
        pytree.tree_unflatten([1, 2], [1, 2])
    assert pytree.tree_unflatten(spec, (3, 4)) == [3, 4]
    assert pytree.tree_unflatten([3], reference.tree_structure({"a": 0})) == {"a": 3}


@pytest.mark.parametrize("hold", [lambda owner: {owner: 1}, lambda owner: Box(1, owner)])
def test_a_cycle_through_a_spec_is_collected(hold):
    class Owner:
        pass

    owner = Owner()
    owner.spec = pytree.tree_structure(hold(owner))
    alive = weakref.ref(owner)
    del owner
    gc.collect()
    assert alive() is None


def test_references_are_released_also_after_an_error():
    leaf = object()
    tree = [leaf, {leaf: Box(leaf, leaf)}, Pair(leaf, 0), leaf]
    before = sys.getrefcount(leaf)
    pytree.tree_map(lambda a, b: b, tree, tree)
    with pytest.raises(ZeroDivisionError):
        pytree.tree_flatten(tree, lambda x: x == 0 and 1 / 0)
    assert sys.getrefcount(leaf) == before


def test_a_callback_may_edit_the_tree():
    tree = {"a": 1, "b": [2, 3]}
    leaves = pytree.tree_leaves(tree, lambda x: x == 1 and tree.clear())
    assert leaves == [1, 2, 3]


@pytest.mark.parametrize(("lead_in", "length"), [(0, 1), (0, 3), (5, 2), (100, 70)])
def test_a_cycle_raises(lead_in, length):
    chain = [[0] for _ in range(lead_in + length)]
    for outer, inner in zip(chain, [*chain[1:], chain[lead_in]]):
        outer.append(inner)
    with pytest.raises(RecursionError, match="cycle"):
        pytree.tree_flatten(chain[0])


def test_sharing_is_no_cycle():
    shared = [[1]]
    assert pytree.tree_leaves([shared, shared, [shared, [shared]]]) == [1] * 4


DEEP = """
import pickle, threading
from firesteel import pytree

def work():
    tree = 0
    for _ in range(1000):
        tree = [tree]
    leaves, spec = pytree.tree_flatten(pytree.tree_map(max, tree, tree))
    assert leaves == [0] and len(repr(spec)) > 2000
    assert {spec} == {pickle.loads(pickle.dumps(spec))}
    try:
        pytree.tree_flatten([tree])
    except RecursionError as error:
        print(error)

threading.stack_size(128 * 1024)
threading.Thread(target=work).start()
"""


@pytest.mark.slow
def test_the_nesting_limit_holds_on_a_small_stack():
    done = subprocess.run([sys.executable, "-c", DEEP], capture_output=True, text=True, check=True)
    assert done.stdout == "The tree nests more than 1000 containers deep.\n", done.stderr
