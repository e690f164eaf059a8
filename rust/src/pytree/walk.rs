//! Flattening and rebuilding. Every walk keeps its stack on the heap.

use pyo3::exceptions::{PyRecursionError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyList};

use super::node::{Kind, Known, Node, Object, Splitter};

/// How many containers may enclose a value.
pub const MAX_DEPTH: usize = 1000;

/// Returns the leaves of `tree`, and reports each node to `record`, parents first.
pub fn flatten<'py>(
    tree: &Object<'py>,
    is_leaf: Option<&Object<'py>>,
    mut record: impl FnMut(Node),
) -> PyResult<Vec<Object<'py>>> {
    let mut splitter = Splitter::new(tree.py())?;
    let mut leaves = Vec::new();
    let mut pending = vec![tree.clone()];
    // The enclosing containers, each with the place in `pending` where its children begin.
    let mut enclosing: Vec<(Object<'py>, usize)> = Vec::new();
    while let Some(value) = pending.pop() {
        let base = pending.len();
        let stop = match is_leaf {
            Some(is_leaf) => is_leaf.call1((&value,))?.is_truthy()?,
            None => false,
        };
        if stop || splitter.is_known_leaf(&value) {
            leaves.push(value);
            record(Node {
                kind: Kind::Leaf,
                arity: 0,
            });
            continue;
        }
        let kind = splitter.split(&value, &mut pending)?;
        if matches!(kind, Kind::Leaf) {
            leaves.push(value);
        } else {
            while enclosing.last().is_some_and(|&(_, start)| start > base) {
                enclosing.pop();
            }
            check_nesting(&enclosing, &value)?;
            pending[base..].reverse();
            enclosing.push((value, base));
        }
        record(Node {
            kind,
            arity: pending.len() - base,
        });
    }
    Ok(leaves)
}

fn check_nesting(enclosing: &[(Object<'_>, usize)], value: &Object<'_>) -> PyResult<()> {
    let Some(power) = enclosing.len().checked_ilog2() else {
        return Ok(());
    };
    // Brent's method: one comparison a container finds a cycle within a few turns of it.
    if enclosing[(1 << power) - 1].0.is(value) {
        let name = value.get_type().name()?;
        return Err(PyRecursionError::new_err(format!(
            "The tree has a cycle: a {name} contains itself."
        )));
    }
    if enclosing.len() >= MAX_DEPTH {
        return Err(PyRecursionError::new_err(format!(
            "The tree nests more than {MAX_DEPTH} containers deep."
        )));
    }
    Ok(())
}

pub fn unflatten<'py>(
    py: Python<'py>,
    nodes: &[Node],
    mut leaves: impl ExactSizeIterator<Item = Object<'py>>,
) -> PyResult<Object<'py>> {
    let too_few = || PyValueError::new_err("The leaves ran out while the tree was being rebuilt.");
    let mut built = Vec::new();
    // The unfinished containers, each with the length of `built` that completes it.
    let mut open: Vec<(&Node, usize)> = Vec::new();
    let mut rest = nodes;
    while let Some((node, after)) = rest.split_first() {
        rest = after;
        let is_leaf = |child: &Node| matches!(child.kind, Kind::Leaf);
        match node.kind {
            Kind::Leaf => built.push(leaves.next().ok_or_else(too_few)?),
            // A container of nothing but leaves takes them directly.
            _ if rest[..node.arity].iter().all(is_leaf) => {
                built.push(node.kind.join(py, leaves.by_ref().take(node.arity))?);
                rest = &rest[node.arity..];
            }
            _ => open.push((node, built.len() + node.arity)),
        }
        while let Some(&(parent, end)) = open.last() {
            if built.len() < end {
                break;
            }
            open.pop();
            let container = parent.kind.join(py, built.drain(end - parent.arity..))?;
            built.push(container);
        }
    }
    built.pop().ok_or_else(too_few)
}

/// The subtrees of `tree` that lie where `nodes` has its leaves.
pub fn flatten_up_to<'py>(nodes: &[Node], tree: &Object<'py>) -> PyResult<Vec<Object<'py>>> {
    let py = tree.py();
    let mut splitter = Splitter::new(py)?;
    let mut subtrees = Vec::new();
    let mut pending = vec![tree.clone()];
    for node in nodes {
        let Some(value) = pending.pop() else { break };
        if matches!(node.kind, Kind::Leaf) {
            subtrees.push(value);
            continue;
        }
        let base = pending.len();
        let found = splitter.split(&value, &mut pending)?;
        let arity = pending.len() - base;
        if arity != node.arity || !found.equals(py, &node.kind)? {
            match (node.kind.dict_keys(py)?, found.dict_keys(py)?) {
                (Some(keys), Some(_)) => {
                    pending.truncate(base);
                    values_by_key(&keys, value.cast()?, &mut pending)?;
                }
                _ => check_same_container(node, &Node { kind: found, arity }, &value)?,
            }
        }
        pending[base..].reverse();
    }
    Ok(subtrees)
}

fn values_by_key<'py>(
    keys: &Bound<'py, PyList>,
    dict: &Bound<'py, PyDict>,
    values: &mut Vec<Object<'py>>,
) -> PyResult<()> {
    for key in keys {
        let Some(value) = dict.get_item(&key)? else {
            return Err(mismatch(format!("the key {} is missing", key.repr()?)));
        };
        values.push(value);
    }
    if dict.len() != keys.len() {
        return Err(mismatch(format!(
            "expected the keys {keys}, got {}",
            dict.keys()
        )));
    }
    Ok(())
}

/// Says how two unequal nodes differ, unless it is only in a deque's `maxlen`, which torch allows.
fn check_same_container(expected: &Node, found: &Node, value: &Object<'_>) -> PyResult<()> {
    let py = value.py();
    let (class, context) = expected.kind.to_python(py)?;
    let (found_class, found_context) = found.kind.to_python(py)?;
    if !class.is(&found_class) || matches!(expected.kind, Kind::NamedTuple { .. }) {
        let named_tuple = class.is(&Known::get(py)?.named_tuple);
        let class = if named_tuple { context } else { class };
        Err(mismatch(format!(
            "expected {class}, got {}",
            value.get_type()
        )))
    } else if expected.arity != found.arity {
        Err(mismatch(format!(
            "expected {} items in {class}, got {}",
            expected.arity, found.arity
        )))
    } else if class.is(&Known::get(py)?.deque) {
        Ok(())
    } else {
        Err(mismatch(format!(
            "expected {class} with context {context}, got {found_context}"
        )))
    }
}

fn mismatch(detail: String) -> PyErr {
    PyValueError::new_err(format!("The trees differ in structure: {detail}."))
}

/// Whether `nodes` is exactly one tree, as the other walks take for granted.
pub fn is_one_tree(nodes: &[Node]) -> bool {
    let mut awaited = 1usize;
    for node in nodes {
        let leaf_with_children = matches!(node.kind, Kind::Leaf) && node.arity > 0;
        if awaited == 0 || node.arity > nodes.len() || leaf_with_children {
            return false;
        }
        awaited = awaited - 1 + node.arity;
    }
    awaited == 0
}
