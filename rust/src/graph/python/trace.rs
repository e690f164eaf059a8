//! The `Wiring` class, which holds a lazy trace.

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

use crate::graph::trace::Trace;

/// The stub documents the methods.
#[pyclass(name = "Wiring", module = "firesteel._core.graph")]
pub struct Wiring(Trace);

fn no_such_row() -> PyErr {
    PyValueError::new_err("the trace has no such row")
}

#[pymethods]
impl Wiring {
    #[new]
    fn new() -> Self {
        Self(Trace::default())
    }

    fn push(&mut self, label: u64, operands: Vec<usize>) -> PyResult<usize> {
        self.0.push(label, &operands).ok_or_else(no_such_row)
    }

    fn operands(&self, row: usize) -> PyResult<Vec<usize>> {
        Ok(self.0.operands(row).ok_or_else(no_such_row)?.to_vec())
    }

    fn needed(&self, results: Vec<usize>) -> PyResult<(Vec<usize>, u128)> {
        self.0.needed(&results).ok_or_else(no_such_row)
    }
}
