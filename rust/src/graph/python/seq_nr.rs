//! Matching backward nodes to forward ones, in an FX graph or in a table.

use pyo3::exceptions::PyValueError;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::PyDict;

use crate::graph::seq_nr::{Tag, match_owners};

type Meta<'py> = Bound<'py, PyDict>;

/// For each row of a table, the row of the forward node that owns it, or None.
#[pyfunction]
fn seq_nr_owners(seq_nrs: Vec<Option<i64>>, backward: &[u8]) -> PyResult<Vec<Option<usize>>> {
    if seq_nrs.len() != backward.len() {
        return Err(PyValueError::new_err("The two columns differ in length."));
    }
    let tag = |(&number, &backward): (&Option<i64>, &u8)| match number {
        None => Tag::Unmatched,
        Some(number) if backward == 0 => Tag::Forward(number),
        Some(number) => Tag::Backward(number),
    };
    let tags: Vec<Tag> = seq_nrs.iter().zip(backward).map(tag).collect();
    let mut owners = vec![None; tags.len()];
    for (backward, forward) in match_owners(&tags) {
        owners[backward] = Some(forward);
    }
    Ok(owners)
}

/// Copies where each forward node came from into the `meta` of the backward nodes that it caused.
/// Returns the pairs `(backward, forward)` of metas whose forward node has annotations.
#[pyfunction]
fn copy_forward_origins<'py>(nodes: &Bound<'py, PyAny>) -> PyResult<Vec<(Meta<'py>, Meta<'py>)>> {
    let py = nodes.py();
    let (mut metas, mut tags) = (Vec::new(), Vec::new());
    for node in nodes.try_iter()? {
        let meta: Meta = node?.getattr(intern!(py, "meta"))?.cast_into()?;
        tags.push(read_tag(&meta)?);
        metas.push(meta);
    }
    let copies = [
        (
            intern!(py, "nn_module_stack"),
            intern!(py, "fwd_nn_module_stack"),
        ),
        (
            intern!(py, "source_fn_stack"),
            intern!(py, "fwd_source_fn_stack"),
        ),
        (intern!(py, "stack_trace"), intern!(py, "fwd_stack_trace")),
    ];
    let mut annotated = Vec::new();
    for (backward, forward) in match_owners(&tags) {
        let (backward, forward) = (&metas[backward], &metas[forward]);
        for (from, to) in copies {
            backward.set_item(to, forward.get_item(from)?)?;
        }
        if forward
            .get_item(intern!(py, "custom"))?
            .is_some_and(|custom| !custom.is_none())
        {
            annotated.push((backward.clone(), forward.clone()));
        }
    }
    Ok(annotated)
}

fn read_tag(meta: &Meta<'_>) -> PyResult<Tag> {
    let py = meta.py();
    let number = meta
        .get_item(intern!(py, "seq_nr"))?
        .filter(|number| !number.is_none());
    let Some(number) = number.map(|number| number.extract()).transpose()? else {
        return Ok(Tag::Unmatched);
    };
    let side = meta.get_item(intern!(py, "partitioner_tag"))?;
    if !side.map_or(Ok(false), |side| side.eq(intern!(py, "is_backward")))? {
        return Ok(Tag::Forward(number));
    }
    let sums_gradients = meta.get_item(intern!(py, "is_gradient_acc"))?;
    if sums_gradients.map_or(Ok(false), |flag| flag.is_truthy())? {
        return Ok(Tag::Unmatched);
    }
    Ok(Tag::Backward(number))
}

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_function(wrap_pyfunction!(seq_nr_owners, module)?)?;
    module.add_function(wrap_pyfunction!(copy_forward_origins, module)?)
}
