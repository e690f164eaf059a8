//! `firesteel._core.index`.

use std::borrow::Cow;
use std::hash::BuildHasher;

use pyo3::exceptions::{
    PyAttributeError, PyOverflowError, PyTypeError, PyValueError, PyZeroDivisionError,
};
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyFrozenSet, PyInt, PyMapping, PyString, PyTuple, PyType};
use pyo3::{IntoPyObjectExt, intern};
use rustc_hash::FxBuildHasher;

use super::atom::{Atom, Kind, Op};
use super::error::{Error, Result};
use super::loops::Nest;
use super::poly::{Poly, push_product};
use super::substitute::Substitution;
use super::table::{self, Table};
use super::{prove, query, rules};

type Object<'py> = Bound<'py, PyAny>;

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

/// An index that is not a constant.
#[pyclass(frozen, module = "firesteel._core.index")]
struct Expr {
    poly: Poly,
    hash: u64,
}

/// `None` for an object of another type.
fn operand<'a>(object: &'a Object<'_>) -> PyResult<Option<Cow<'a, Poly>>> {
    if let Ok(expr) = object.cast_exact::<Expr>() {
        Ok(Some(Cow::Borrowed(&expr.get().poly)))
    } else if object.is_instance_of::<PyInt>() {
        let value: i64 = object.extract().map_err(|_| Error::Overflow)?;
        Ok(Some(Cow::Owned(value.into())))
    } else {
        Ok(None)
    }
}

fn read<'a>(object: &'a Object<'_>) -> PyResult<Cow<'a, Poly>> {
    operand(object)?.ok_or_else(|| {
        PyTypeError::new_err(format!(
            "an index is an int or an Expr, not {}",
            object.get_type()
        ))
    })
}

fn read_leaf(object: &Object<'_>, what: &str, accepts: fn(&Atom) -> bool) -> PyResult<Atom> {
    let index = read(object)?;
    let leaf = index.as_atom().filter(|atom| accepts(atom)).cloned();
    leaf.ok_or_else(|| PyValueError::new_err(format!("{index} is not {what}")))
}

fn read_var(object: &Object<'_>) -> PyResult<Atom> {
    read_leaf(object, "a var", |atom| atom.extent().is_some())
}

fn wrap(py: Python<'_>, poly: impl Into<Poly>) -> PyResult<Object<'_>> {
    let poly = poly.into().within_limits()?;
    match poly.as_constant() {
        Some(value) => value.into_bound_py_any(py),
        None => Expr {
            hash: FxBuildHasher.hash_one(&poly),
            poly,
        }
        .into_bound_py_any(py),
    }
}

impl Expr {
    fn operate<'py>(
        &self,
        other: &Object<'py>,
        operation: impl FnOnce(&Poly, &Poly) -> Result<Poly>,
    ) -> PyResult<Object<'py>> {
        let py = other.py();
        match operand(other)? {
            Some(other) => wrap(py, operation(&self.poly, &other)?),
            None => Ok(py.NotImplemented().into_bound(py)),
        }
    }

    fn lacks(&self, attribute: &str) -> PyErr {
        PyAttributeError::new_err(format!("{} has no {attribute}", self.poly))
    }
}

#[pymethods]
impl Expr {
    #[getter]
    fn kind<'py>(&self, py: Python<'py>) -> &Bound<'py, PyString> {
        match self.poly.as_atom().map(Atom::kind) {
            Some(Kind::Var { .. }) => intern!(py, "var"),
            Some(Kind::Symbol { .. }) => intern!(py, "symbol"),
            Some(Kind::Binary(Op::FloorDiv, ..)) => intern!(py, "floordiv"),
            Some(Kind::Binary(Op::Mod, ..)) => intern!(py, "mod"),
            Some(Kind::Binary(Op::Min, ..)) => intern!(py, "min"),
            Some(Kind::Binary(Op::Max, ..)) => intern!(py, "max"),
            None if self.poly.as_term().is_some() => intern!(py, "mul"),
            None => intern!(py, "add"),
        }
    }

    #[getter]
    fn args<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        let args: Vec<Poly> = match (self.poly.as_atom().map(Atom::kind), self.poly.terms()) {
            (Some(Kind::Binary(_, a, b)), _) => vec![a.clone(), b.clone()],
            (Some(_), _) => Vec::new(),
            (None, [term]) => {
                let coefficient = (term.coefficient != 1).then(|| term.coefficient.into());
                coefficient
                    .into_iter()
                    .chain(term.factors.iter().map(Poly::from))
                    .collect()
            }
            (None, terms) => terms.iter().cloned().map(Poly::from).collect(),
        };
        PyTuple::new(
            py,
            args.into_iter()
                .map(|arg| wrap(py, arg))
                .collect::<PyResult<Vec<_>>>()?,
        )
    }

    #[getter]
    fn name(&self) -> PyResult<&str> {
        self.poly
            .as_atom()
            .and_then(Atom::name)
            .ok_or_else(|| self.lacks("name"))
    }

    #[getter]
    fn extent<'py>(&self, py: Python<'py>) -> PyResult<Object<'py>> {
        let extent = self.poly.as_atom().and_then(Atom::extent);
        wrap(py, extent.ok_or_else(|| self.lacks("extent"))?.clone())
    }

    fn __add__<'py>(&self, other: &Object<'py>) -> PyResult<Object<'py>> {
        self.operate(other, |a, b| a.add(b).map(rules::recombine))
    }

    fn __radd__<'py>(&self, other: &Object<'py>) -> PyResult<Object<'py>> {
        self.__add__(other)
    }

    fn __sub__<'py>(&self, other: &Object<'py>) -> PyResult<Object<'py>> {
        self.operate(other, |a, b| a.sub(b).map(rules::recombine))
    }

    fn __rsub__<'py>(&self, other: &Object<'py>) -> PyResult<Object<'py>> {
        self.operate(other, |a, b| b.sub(a).map(rules::recombine))
    }

    fn __mul__<'py>(&self, other: &Object<'py>) -> PyResult<Object<'py>> {
        self.operate(other, |a, b| a.mul(b).map(rules::recombine))
    }

    fn __rmul__<'py>(&self, other: &Object<'py>) -> PyResult<Object<'py>> {
        self.__mul__(other)
    }

    fn __floordiv__<'py>(&self, other: &Object<'py>) -> PyResult<Object<'py>> {
        self.operate(other, |a, b| rules::apply(Op::FloorDiv, a, b))
    }

    fn __rfloordiv__<'py>(&self, other: &Object<'py>) -> PyResult<Object<'py>> {
        self.operate(other, |a, b| rules::apply(Op::FloorDiv, b, a))
    }

    fn __mod__<'py>(&self, other: &Object<'py>) -> PyResult<Object<'py>> {
        self.operate(other, |a, b| rules::apply(Op::Mod, a, b))
    }

    fn __rmod__<'py>(&self, other: &Object<'py>) -> PyResult<Object<'py>> {
        self.operate(other, |a, b| rules::apply(Op::Mod, b, a))
    }

    fn __neg__<'py>(&self, py: Python<'py>) -> PyResult<Object<'py>> {
        wrap(py, self.poly.neg()?)
    }

    fn __eq__(&self, other: &Object<'_>) -> bool {
        other
            .cast_exact::<Expr>()
            .is_ok_and(|other| other.get().poly == self.poly)
    }

    fn __hash__(&self) -> u64 {
        self.hash
    }

    fn __repr__(&self) -> String {
        self.poly.to_string()
    }

    fn __reduce__<'py>(&self, py: Python<'py>) -> PyResult<(Object<'py>, (Table,))> {
        let restore = py.get_type::<Expr>().getattr(intern!(py, "_restore"))?;
        Ok((restore, (table::flatten(&self.poly),)))
    }

    #[classmethod]
    fn _restore<'py>(class: &Bound<'py, PyType>, rows: Table) -> PyResult<Object<'py>> {
        wrap(class.py(), table::restore(rows)?)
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
    module.add_function(wrap_pyfunction!(proves_le, module)?)?;
    module.add_function(wrap_pyfunction!(proves_divisible, module)?)?;
    module.add_function(wrap_pyfunction!(stride, module)?)?;
    module.add_function(wrap_pyfunction!(merge_dims, module)?)?;
    module.add_function(wrap_pyfunction!(split_dims, module)?)
}
