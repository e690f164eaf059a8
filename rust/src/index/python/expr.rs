//! The `Expr` class, and the passage of indices between Python and Rust.

use std::borrow::Cow;
use std::hash::BuildHasher;

use pyo3::exceptions::{PyAttributeError, PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::{PyInt, PyString, PyTuple, PyType};
use pyo3::{IntoPyObjectExt, intern};
use rustc_hash::FxBuildHasher;

use crate::index::atom::{Atom, Kind, Op};
use crate::index::error::{Error, Result};
use crate::index::poly::Poly;
use crate::index::rules;
use crate::index::table::{self, Table};

pub type Object<'py> = Bound<'py, PyAny>;

/// An index that is not a constant.
#[pyclass(frozen, module = "firesteel._core.index")]
pub struct Expr {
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

pub fn read<'a>(object: &'a Object<'_>) -> PyResult<Cow<'a, Poly>> {
    operand(object)?.ok_or_else(|| {
        PyTypeError::new_err(format!(
            "an index is an int or an Expr, not {}",
            object.get_type()
        ))
    })
}

pub fn read_leaf(object: &Object<'_>, what: &str, accepts: fn(&Atom) -> bool) -> PyResult<Atom> {
    let index = read(object)?;
    let leaf = index.as_atom().filter(|atom| accepts(atom)).cloned();
    leaf.ok_or_else(|| PyValueError::new_err(format!("{index} is not {what}")))
}

pub fn read_var(object: &Object<'_>) -> PyResult<Atom> {
    read_leaf(object, "a var", |atom| atom.extent().is_some())
}

pub fn wrap(py: Python<'_>, poly: impl Into<Poly>) -> PyResult<Object<'_>> {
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
