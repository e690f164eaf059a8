//! `firesteel._core.graph`.

mod edits;
mod nodes;
mod seq_nr;
mod table;
mod trace;

use pyo3::prelude::*;

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_class::<table::PyTable>()?;
    module.add_class::<trace::Wiring>()?;
    module.add_function(wrap_pyfunction!(nodes::read_nodes, module)?)?;
    edits::register(module)?;
    seq_nr::register(module)
}
