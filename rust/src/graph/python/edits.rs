//! Which nodes of a live FX graph a pass has edited.
//!
//! FX replaces a node's argument tuple on every edit, so a node whose fields are the same objects
//! as before is unchanged and is not hashed. The old fields are kept alive until they have been
//! compared, so an address in a hash cannot have passed to another object.

use pyo3::exceptions::PyKeyError;
use pyo3::gc::PyVisit;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyFloat, PyInt, PyList, PySlice, PyString, PyTuple};
use pyo3::{PyTraverseError, intern};
use rustc_hash::FxHashMap;
use xxhash_rust::xxh3::xxh3_128;

type Object<'py> = Bound<'py, PyAny>;

struct Seen {
    node: Py<PyAny>,
    /// The op, target, arguments and keywords.
    call: [Py<PyAny>; 4],
    value: Option<Py<PyAny>>,
}

impl Seen {
    fn read(node: Object<'_>) -> PyResult<Self> {
        let py = node.py();
        let field = |name| node.getattr(name).map(Bound::unbind);
        let call = [
            field(intern!(py, "op"))?,
            field(intern!(py, "target"))?,
            field(intern!(py, "_args"))?,
            field(intern!(py, "_kwargs"))?,
        ];
        let meta = node.getattr(intern!(py, "meta"))?.cast_into::<PyDict>()?;
        let value = meta.get_item(intern!(py, "val"))?.map(Bound::unbind);
        Ok(Self {
            node: node.unbind(),
            call,
            value,
        })
    }

    fn has_call_of(&self, py: Python<'_>, other: &Self) -> PyResult<bool> {
        let untouched = self
            .call
            .iter()
            .zip(&other.call)
            .all(|(mine, theirs)| mine.is(theirs));
        Ok(untouched || self.hash(py)? == other.hash(py)?)
    }

    fn has_value_of(&self, other: &Self) -> bool {
        self.value.as_ref().map(Py::as_ptr) == other.value.as_ref().map(Py::as_ptr)
    }

    /// Numbers, strings and containers count by type and value, and the rest by identity.
    fn hash(&self, py: Python<'_>) -> PyResult<u128> {
        let mut bytes = Vec::new();
        let mut pending: Vec<Object> = self.call.iter().map(|part| part.bind(py).clone()).collect();
        while let Some(item) = pending.pop() {
            bytes.extend((item.get_type_ptr() as usize).to_le_bytes());
            let before = pending.len();
            let word = if let Ok(tuple) = item.cast::<PyTuple>() {
                pending.extend(tuple.iter());
                0
            } else if let Ok(list) = item.cast::<PyList>() {
                pending.extend(list.iter());
                0
            } else if let Ok(dict) = item.cast::<PyDict>() {
                pending.extend(dict.iter().flat_map(|(key, value)| [key, value]));
                0
            } else if item.is_instance_of::<PySlice>() {
                for name in ["start", "stop", "step"] {
                    pending.push(item.getattr(name)?);
                }
                0
            } else {
                scalar_word(&item)
            };
            bytes.extend((pending.len() - before).to_le_bytes());
            bytes.extend(word.to_le_bytes());
        }
        Ok(xxh3_128(&bytes))
    }
}

fn scalar_word(item: &Object<'_>) -> u128 {
    let by_value = if let Ok(float) = item.cast_exact::<PyFloat>() {
        let float = if float.value().is_nan() {
            f64::NAN
        } else {
            float.value()
        };
        Some(float.to_bits().into())
    } else if item.is_exact_instance_of::<PyInt>() {
        item.extract::<i64>().ok().map(|int| (int as u64).into())
    } else if let Ok(text) = item.cast_exact::<PyString>() {
        text.to_str().ok().map(|text| xxh3_128(text.as_bytes()))
    } else {
        None
    };
    by_value.unwrap_or(1 << 64 | item.as_ptr() as u128)
}

/// The nodes of one graph as they were when last looked at.
#[pyclass(module = "firesteel._core.graph")]
#[derive(Default)]
struct EditTracker {
    seen: Vec<Seen>,
    positions: FxHashMap<usize, usize>,
}

impl EditTracker {
    fn find(&self, node: &Object<'_>) -> Option<usize> {
        self.positions.get(&(node.as_ptr() as usize)).copied()
    }
}

#[pymethods]
impl EditTracker {
    #[new]
    fn new() -> Self {
        Self::default()
    }

    /// Looks again. Returns the nodes that are new or make another call, and the old nodes whose
    /// `meta["val"]` is another object.
    fn scan<'py>(&mut self, nodes: &Object<'py>) -> PyResult<[Vec<Object<'py>>; 2]> {
        let py = nodes.py();
        let mut now = Self::default();
        now.seen.reserve(self.seen.len());
        now.positions.reserve(self.seen.len());
        let (mut edited, mut revalued) = (Vec::new(), Vec::new());
        for node in nodes.try_iter()? {
            let node = node?;
            let seen = Seen::read(node.clone())?;
            now.positions.insert(node.as_ptr() as usize, now.seen.len());
            let before = self.find(&node).map(|position| &self.seen[position]);
            if before.is_some_and(|before| !before.has_value_of(&seen)) {
                revalued.push(node.clone());
            }
            if !before.map_or(Ok(false), |before| before.has_call_of(py, &seen))? {
                edited.push(node);
            }
            now.seen.push(seen);
        }
        *self = now;
        Ok([edited, revalued])
    }

    /// The node's place in the graph at the last scan.
    fn position(&self, node: &Object<'_>) -> PyResult<usize> {
        self.find(node)
            .ok_or_else(|| PyKeyError::new_err(format!("{node} is not in the graph")))
    }

    /// Takes the node as it is now to be unedited.
    fn accept(&mut self, node: Object<'_>) -> PyResult<()> {
        let position = self.position(&node)?;
        self.seen[position] = Seen::read(node)?;
        Ok(())
    }

    fn __traverse__(&self, visit: PyVisit<'_>) -> Result<(), PyTraverseError> {
        for seen in &self.seen {
            let mut objects = seen.call.iter().chain([&seen.node]).chain(&seen.value);
            objects.try_for_each(|object| visit.call(object))?;
        }
        Ok(())
    }

    fn __clear__(&mut self) {
        *self = Self::default();
    }
}

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_class::<EditTracker>()
}
