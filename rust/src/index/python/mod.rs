//! The functions of `firesteel._core.index`.

mod expr;

use pyo3::exceptions::{PyOverflowError, PyValueError, PyZeroDivisionError};
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyFrozenSet, PyMapping};

use self::expr::{Expr, Object, read, read_leaf, read_var, wrap};
use super::atom::{Atom, Op};
use super::error::{Error, Result};
use super::loops::Nest;
use super::poly::{Poly, push_product};
use super::substitute::Substitution;
use super::{prove, query, rules};

impl From<Error> for PyErr {
    fn from(error: Error) -> Self {
        let message = error.to_string();
        match error {
            Error::Overflow => PyOverflowError::new_err(message),
            Error::DivisionByZero => PyZeroDivisionError::new_err(message),
            Error::TooDeep | Error::TooLarge | Error::Invalid(_) => PyValueError::new_err(message),
        }
    }
}

#[pyfunction]
#[pyo3(signature = (name, low=None, high=None))]
fn symbol<'py>(
    py: Python<'py>,
    name: &str,
    low: Option<i64>,
    high: Option<i64>,
) -> PyResult<Object<'py>> {
    wrap(py, Atom::symbol(name, low, high)?)
}

#[pyfunction]
fn var<'py>(name: &str, extent: &Object<'py>) -> PyResult<Object<'py>> {
    wrap(extent.py(), Atom::var(name, read(extent)?.into_owned())?)
}

#[pyfunction]
fn minimum<'py>(a: &Object<'py>, b: &Object<'py>) -> PyResult<Object<'py>> {
    wrap(a.py(), rules::apply(Op::Min, &*read(a)?, &*read(b)?)?)
}

#[pyfunction]
fn maximum<'py>(a: &Object<'py>, b: &Object<'py>) -> PyResult<Object<'py>> {
    wrap(a.py(), rules::apply(Op::Max, &*read(a)?, &*read(b)?)?)
}

/// Any index, `None` excluded, as an argument with a default.
struct Offset(Poly);

impl<'py> FromPyObject<'_, 'py> for Offset {
    type Error = PyErr;

    fn extract(object: Borrowed<'_, 'py, PyAny>) -> PyResult<Self> {
        Ok(Self(read(&object)?.into_owned()))
    }
}

#[pyfunction]
#[pyo3(
    signature = (coordinates, strides, offset=Offset(Poly::default())),
    text_signature = "(coordinates, strides, offset=0)"
)]
fn dot<'py>(
    py: Python<'py>,
    coordinates: Vec<Object<'py>>,
    strides: Vec<Object<'py>>,
    offset: Offset,
) -> PyResult<Object<'py>> {
    if coordinates.len() != strides.len() {
        let (have, need) = (coordinates.len(), strides.len());
        return Err(PyValueError::new_err(format!(
            "{have} coordinates for {need} strides"
        )));
    }
    let mut terms = offset.0.into_terms();
    for (coordinate, stride) in coordinates.iter().zip(&strides) {
        push_product(&mut terms, &*read(coordinate)?, &*read(stride)?)?;
    }
    wrap(py, rules::recombine(Poly::sum(terms)?))
}

#[pyfunction]
fn substitute<'py>(index: &Object<'py>, mapping: &Bound<'py, PyMapping>) -> PyResult<Object<'py>> {
    let pair = |(key, value): (Object<'py>, Object<'py>)| {
        let leaf = read_leaf(&key, "a var or a symbol", |atom| atom.name().is_some())?;
        Ok((leaf, read(&value)?.into_owned()))
    };
    let pairs: PyResult<Vec<_>> = match mapping.cast_exact::<PyDict>() {
        Ok(dict) => dict.iter().map(pair).collect(),
        Err(_) => mapping
            .items()?
            .iter()
            .map(|item| pair(item.extract()?))
            .collect(),
    };
    wrap(index.py(), Substitution::new(pairs?).apply(&*read(index)?)?)
}

#[pyfunction]
fn evaluate(index: &Object<'_>, values: &Bound<'_, PyMapping>) -> PyResult<i64> {
    query::evaluate(&*read(index)?, &|name| {
        values.get_item(name)?.extract::<i64>()
    })
}

fn leaves<'py>(index: &Object<'py>, vars: bool) -> PyResult<Bound<'py, PyFrozenSet>> {
    let (py, index) = (index.py(), read(index)?);
    let mut leaves: Vec<&Atom> = index
        .leaves()
        .filter(|leaf| leaf.has_var() == vars)
        .collect();
    leaves.sort();
    leaves.dedup();
    PyFrozenSet::new(
        py,
        leaves
            .into_iter()
            .map(|a| wrap(py, a))
            .collect::<PyResult<Vec<_>>>()?,
    )
}

#[pyfunction]
fn variables<'py>(index: &Object<'py>) -> PyResult<Bound<'py, PyFrozenSet>> {
    leaves(index, true)
}

#[pyfunction]
fn symbols<'py>(index: &Object<'py>) -> PyResult<Bound<'py, PyFrozenSet>> {
    leaves(index, false)
}

#[pyfunction]
fn bounds(index: &Object<'_>) -> PyResult<(Option<i64>, Option<i64>)> {
    Ok(query::bounds(&*read(index)?))
}

#[pyfunction]
fn node_count(index: &Object<'_>) -> PyResult<u64> {
    Ok(read(index)?.size())
}

#[pyfunction]
fn proves_le(a: &Object<'_>, b: &Object<'_>) -> PyResult<bool> {
    Ok(prove::proves_le(&*read(a)?, &*read(b)?))
}

#[pyfunction]
fn proves_divisible(index: &Object<'_>, divisor: &Object<'_>) -> PyResult<bool> {
    Ok(query::proves_divisible(&*read(index)?, &*read(divisor)?)?)
}

#[pyfunction]
fn stride<'py>(index: &Object<'py>, var: &Object<'py>) -> PyResult<Option<Object<'py>>> {
    query::stride(&*read(index)?, &read_var(var)?)
        .map(|s| wrap(index.py(), s))
        .transpose()
}

type Loops<'py> = (Vec<Object<'py>>, Bound<'py, PyDict>);

fn reshape_nest<'py>(
    py: Python<'py>,
    variables: &[Object<'py>],
    indices: &[Object<'py>],
    reshape: fn(Nest) -> Result<Nest>,
) -> PyResult<Loops<'py>> {
    let loops = variables.iter().map(read_var).collect::<PyResult<_>>()?;
    let indices = indices.iter().map(|index| Ok(read(index)?.into_owned()));
    let nest = reshape(Nest::new(loops, indices.collect::<PyResult<_>>()?)?)?;
    let mapping = PyDict::new(py);
    for (old, new) in variables.iter().zip(nest.originals) {
        mapping.set_item(old, wrap(py, new)?)?;
    }
    Ok((
        nest.loops
            .into_iter()
            .map(|var| wrap(py, var))
            .collect::<PyResult<_>>()?,
        mapping,
    ))
}

#[pyfunction]
fn merge_dims<'py>(
    py: Python<'py>,
    variables: Vec<Object<'py>>,
    indices: Vec<Object<'py>>,
) -> PyResult<Loops<'py>> {
    reshape_nest(py, &variables, &indices, Nest::merge)
}

#[pyfunction]
fn split_dims<'py>(
    py: Python<'py>,
    variables: Vec<Object<'py>>,
    indices: Vec<Object<'py>>,
) -> PyResult<Loops<'py>> {
    reshape_nest(py, &variables, &indices, |nest| Ok(nest.split()))
}

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_class::<Expr>()?;
    module.add_function(wrap_pyfunction!(symbol, module)?)?;
    module.add_function(wrap_pyfunction!(var, module)?)?;
    module.add_function(wrap_pyfunction!(minimum, module)?)?;
    module.add_function(wrap_pyfunction!(maximum, module)?)?;
    module.add_function(wrap_pyfunction!(dot, module)?)?;
    module.add_function(wrap_pyfunction!(substitute, module)?)?;
    module.add_function(wrap_pyfunction!(evaluate, module)?)?;
    module.add_function(wrap_pyfunction!(variables, module)?)?;
    module.add_function(wrap_pyfunction!(symbols, module)?)?;
    module.add_function(wrap_pyfunction!(bounds, module)?)?;
    module.add_function(wrap_pyfunction!(node_count, module)?)?;
    module.add_function(wrap_pyfunction!(proves_le, module)?)?;
    module.add_function(wrap_pyfunction!(proves_divisible, module)?)?;
    module.add_function(wrap_pyfunction!(stride, module)?)?;
    module.add_function(wrap_pyfunction!(merge_dims, module)?)?;
    module.add_function(wrap_pyfunction!(split_dims, module)?)
}
