use std::hash::{Hash, Hasher};

use pyo3::PyTraverseError;
use pyo3::exceptions::PyValueError;
use pyo3::gc::PyVisit;
use pyo3::prelude::*;
use pyo3::types::{PyTuple, PyType};
use rustc_hash::FxHasher;

use super::node::{Kind, Node, Object};
use super::{print, walk};

/// A node's type, context and number of children.
type Row<'py> = (Object<'py>, Object<'py>, usize);

/// The structure of a tree without its leaves.
#[pyclass(frozen, module = "firesteel.pytree")]
struct TreeSpec {
    nodes: Vec<Node>,
    #[pyo3(get)]
    num_leaves: usize,
}

#[pymethods]
impl TreeSpec {
    #[new]
    fn new(rows: Vec<Row<'_>>) -> PyResult<Self> {
        let node = |(class, context, arity)| {
            Ok(Node {
                kind: Kind::from_python(class, context, arity)?,
                arity,
            })
        };
        let nodes = rows.into_iter().map(node).collect::<PyResult<Vec<_>>>()?;
        if !walk::is_one_tree(&nodes) {
            return Err(PyValueError::new_err(
                "The rows of a TreeSpec must form one tree.",
            ));
        }
        let num_leaves = nodes
            .iter()
            .filter(|node| matches!(node.kind, Kind::Leaf))
            .count();
        Ok(Self { nodes, num_leaves })
    }

    #[getter]
    fn num_nodes(&self) -> usize {
        self.nodes.len()
    }

    #[getter]
    fn num_children(&self) -> usize {
        self.nodes[0].arity
    }

    fn is_leaf(&self) -> bool {
        matches!(self.nodes[0].kind, Kind::Leaf)
    }

    fn unflatten<'py>(&self, leaves: &Object<'py>) -> PyResult<Object<'py>> {
        let py = leaves.py();
        // A tuple, because a type's unflatten function could edit a list.
        let leaves: Bound<PyTuple> = py.get_type::<PyTuple>().call1((leaves,))?.cast_into()?;
        if leaves.len() != self.num_leaves {
            return Err(PyValueError::new_err(format!(
                "The structure has {} leaves, but {} were given.",
                self.num_leaves,
                leaves.len()
            )));
        }
        walk::unflatten(py, &self.nodes, leaves.iter())
    }

    fn flatten_up_to<'py>(&self, tree: &Object<'py>) -> PyResult<Vec<Object<'py>>> {
        walk::flatten_up_to(&self.nodes, tree)
    }

    fn __eq__(&self, py: Python<'_>, other: &Self) -> PyResult<bool> {
        // A whole tree is never the beginning of another, so the lengths need no comparing.
        for (mine, theirs) in self.nodes.iter().zip(&other.nodes) {
            if mine.arity != theirs.arity || !mine.kind.equals(py, &theirs.kind)? {
                return Ok(false);
            }
        }
        Ok(true)
    }

    fn __hash__(&self, py: Python<'_>) -> PyResult<u64> {
        let mut hasher = FxHasher::default();
        for node in &self.nodes {
            (std::mem::discriminant(&node.kind), node.arity).hash(&mut hasher);
            match &node.kind {
                Kind::Leaf | Kind::Tuple | Kind::List => {}
                Kind::Dict { keys } | Kind::OrderedDict { keys } => {
                    hasher.write_isize(keys.bind(py).to_tuple().hash()?);
                }
                // A registered type's context need not be hashable.
                Kind::NamedTuple { class } | Kind::Registered { class, .. } => {
                    hasher.write_isize(class.bind(py).hash()?);
                }
            }
        }
        Ok(hasher.finish())
    }

    fn __repr__(&self, py: Python<'_>) -> PyResult<String> {
        Ok(format!("TreeSpec({})", print::print(py, &self.nodes)?))
    }

    fn __reduce__<'py>(&self, py: Python<'py>) -> PyResult<(Bound<'py, PyType>, (Vec<Row<'py>>,))> {
        let row = |node: &Node| {
            let (class, context) = node.kind.to_python(py)?;
            Ok((class, context, node.arity))
        };
        let rows = self.nodes.iter().map(row).collect::<PyResult<_>>()?;
        Ok((py.get_type::<Self>(), (rows,)))
    }

    // A spec never changes, so a cycle through it has another member that can be cleared.
    fn __traverse__(&self, visit: PyVisit<'_>) -> Result<(), PyTraverseError> {
        let mut objects = self.nodes.iter().flat_map(|node| node.kind.objects());
        objects.try_for_each(|object| visit.call(object))
    }
}

#[pyfunction]
fn flatten<'py>(
    tree: &Object<'py>,
    is_leaf: Option<&Object<'py>>,
) -> PyResult<(Vec<Object<'py>>, TreeSpec)> {
    let mut nodes = Vec::new();
    let leaves = walk::flatten(tree, is_leaf, |node| nodes.push(node))?;
    let num_leaves = leaves.len();
    Ok((leaves, TreeSpec { nodes, num_leaves }))
}

#[pyfunction]
fn leaves<'py>(tree: &Object<'py>, is_leaf: Option<&Object<'py>>) -> PyResult<Vec<Object<'py>>> {
    walk::flatten(tree, is_leaf, drop)
}

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add("MAX_DEPTH", walk::MAX_DEPTH)?;
    module.add_class::<TreeSpec>()?;
    module.add_function(wrap_pyfunction!(flatten, module)?)?;
    module.add_function(wrap_pyfunction!(leaves, module)?)
}
