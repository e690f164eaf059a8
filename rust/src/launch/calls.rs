//! Calls of Python functions that a program makes, with arguments built from its variables.

use firesteel_runner::{Expression, Fault, Frame, Host, Register, Value};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyList, PyTuple};
use smallvec::SmallVec;

use super::host::PythonHost;
use super::memory::MemoryCheck;
use super::runner::Runner;

pub enum Argument {
    Constant(Py<PyAny>),
    Variable(Register),
    Integer(Expression),
    Tuple(Vec<Argument>),
    List(Vec<Argument>),
    Dict(Vec<(Argument, Argument)>),
    /// A function, a tuple of its arguments, and perhaps a dict of its keywords.
    Result(Box<(Argument, Argument, Option<Argument>)>),
    /// `None`, once these tensors have passed the check.
    Memory(Py<MemoryCheck>, Vec<Register>),
}

/// Where the parts of a result go.
pub enum Pattern {
    Ignore,
    Variable(Register),
    Unpack(Vec<Pattern>),
}

pub struct Call {
    pub value: Argument,
    pub results: Pattern,
}

/// A call of another program that stays in the runner.
pub struct Block {
    pub runner: Py<Runner>,
    pub inputs: Vec<Argument>,
    pub results: Pattern,
}

/// An argument that is built when Python takes it, so that a sequence is filled in place.
struct Built<'a, 'h, 'py>(
    &'a Argument,
    &'a PythonHost<'h, 'py>,
    &'a Frame<PythonHost<'h, 'py>>,
);

impl<'py> IntoPyObject<'py> for Built<'_, '_, 'py> {
    type Target = PyAny;
    type Output = Bound<'py, PyAny>;
    type Error = PyErr;

    #[inline(always)]
    fn into_pyobject(self, py: Python<'py>) -> PyResult<Self::Output> {
        match self.0 {
            Argument::Constant(value) => Ok(value.bind(py).clone()),
            other => other.build(self.1, self.2),
        }
    }
}

impl Argument {
    pub fn build<'py>(
        &self,
        host: &PythonHost<'_, 'py>,
        frame: &Frame<PythonHost<'_, 'py>>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let py = host.py;
        let built = |argument| Built(argument, host, frame);
        Ok(match self {
            Self::Constant(value) => value.bind(py).clone(),
            Self::Variable(register) => match &frame[*register] {
                Value::Object(value) => value.clone(),
                Value::Integer(value) => value.into_pyobject(py)?.into_any(),
                _ => return Err(host.fault(Fault::Unset(*register))),
            },
            Self::Integer(value) => value.integer(host, frame)?.into_pyobject(py)?.into_any(),
            Self::Tuple(items) => PyTuple::new(py, items.iter().map(built))?.into_any(),
            Self::List(items) => PyList::new(py, items.iter().map(built))?.into_any(),
            Self::Dict(pairs) => {
                let dict = PyDict::new(py);
                for (key, value) in pairs {
                    dict.set_item(key.build(host, frame)?, value.build(host, frame)?)?;
                }
                dict.into_any()
            }
            Self::Memory(check, tensors) => {
                for register in tensors {
                    match &frame[*register] {
                        Value::Object(tensor) => check.get().require(tensor)?,
                        _ => return Err(host.fault(Fault::Unset(*register))),
                    }
                }
                py.None().into_bound(py)
            }
            Self::Result(call) => {
                let (function, args, keywords) = &**call;
                let args = args.build(host, frame)?.cast_into::<PyTuple>()?;
                let keywords = match keywords {
                    Some(dict) => Some(dict.build(host, frame)?.cast_into::<PyDict>()?),
                    None => None,
                };
                function.build(host, frame)?.call(args, keywords.as_ref())?
            }
        })
    }
}

impl Pattern {
    pub fn bind<'py>(
        &self,
        value: Bound<'py, PyAny>,
        frame: &mut [Value<Bound<'py, PyAny>>],
    ) -> PyResult<()> {
        match self {
            Self::Ignore => {}
            Self::Variable(register) => frame[*register] = Value::Object(value),
            Self::Unpack(parts) => {
                let items = value.try_iter()?.take(parts.len() + 1);
                let items: SmallVec<[_; 8]> = items.collect::<PyResult<_>>()?;
                if items.len() != parts.len() {
                    let message = format!("A call did not return {} values.", parts.len());
                    return Err(PyValueError::new_err(message));
                }
                for (part, item) in parts.iter().zip(items) {
                    part.bind(item, frame)?;
                }
            }
        }
        Ok(())
    }
}
