//! The `Table` class: finding repeats in a graph, and cutting pieces out of it.

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::PyBytes;

use crate::graph::cuts::{Kind, Limits};
use crate::graph::pieces::piece;
use crate::graph::repeats::find_repeats;
use crate::graph::table::Table;

/// A graph as flat tables. The stub documents the methods.
#[pyclass(frozen, name = "Table", module = "firesteel._core.graph")]
pub struct PyTable(Table);

type PieceParts<'py> = (Vec<u32>, Vec<u32>, Vec<u32>, Bound<'py, PyBytes>);

#[pymethods]
impl PyTable {
    #[new]
    fn new(
        leaves: usize,
        labels: Vec<u32>,
        offsets: Vec<u32>,
        operands: Vec<u32>,
        results: Vec<u32>,
    ) -> PyResult<Self> {
        let table = Table::new(leaves, labels, offsets, operands, &results);
        table.map(Self).map_err(PyValueError::new_err)
    }

    fn first_reads(&self) -> Vec<u32> {
        self.0.first_reads()
    }

    fn read_until(&self) -> Vec<u32> {
        self.0.read_until().to_vec()
    }

    fn find_repeats(
        &self,
        kinds: Vec<usize>,
        tints: Vec<u32>,
        pinned: Vec<u32>,
        together: Vec<(usize, usize)>,
    ) -> PyResult<Vec<(usize, usize)>> {
        let kinds: Vec<Kind> = (kinds.iter())
            .map(|&kind| Kind::ALL.get(kind).copied())
            .collect::<Option<_>>()
            .ok_or_else(|| PyValueError::new_err("a kind is a number from 0 to 4"))?;
        let limits = Limits { pinned, together };
        let found =
            find_repeats(&self.0, &kinds, &tints, &limits).map_err(PyValueError::new_err)?;
        Ok(found.iter().map(|rows| (rows.start, rows.end)).collect())
    }

    fn piece<'py>(&self, py: Python<'py>, start: usize, end: usize) -> PyResult<PieceParts<'py>> {
        let rows = self.0.span(start, end).map_err(PyValueError::new_err)?;
        let piece = piece(&self.0, rows);
        let wiring: Vec<u8> = piece.wiring.iter().flat_map(|w| w.to_le_bytes()).collect();
        let wiring = PyBytes::new(py, &wiring);
        Ok((piece.inputs, piece.feeds, piece.results, wiring))
    }
}
