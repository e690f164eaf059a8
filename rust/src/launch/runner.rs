//! A loaded program, as a Python callable.

use firesteel_runner::{Limits, Program, Register, Value};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyList};

use super::calls::{Argument, Block, Call};
use super::host::{Native, PythonHost};
use super::reader::Reader;
use super::tensors::Direct;

/// Runs a program on a list of its inputs, which it empties so that they die early.
#[pyclass(frozen, module = "firesteel._core.launch")]
pub struct Runner {
    pub(super) program: Program<Native, Call, Block>,
    /// Of each register.
    pub(super) names: Vec<String>,
    inputs: Vec<Register>,
    constants: Vec<(Register, Py<PyAny>)>,
    pub(super) outputs: Argument,
    /// From a number of bytes to a tensor.
    pub(super) scratch: Py<PyAny>,
    pub(super) direct: Option<Direct>,
}

#[pymethods]
impl Runner {
    #[new]
    fn new(
        inputs: &Bound<'_, PyAny>,
        steps: &Bound<'_, PyAny>,
        outputs: &Bound<'_, PyAny>,
        constants: &Bound<'_, PyDict>,
        limits: (i64, i64),
        scratch: Py<PyAny>,
        direct: Option<Direct>,
    ) -> PyResult<Self> {
        let (mut reader, (slack, arena)) = (Reader::default(), limits);
        let inputs = reader.each(inputs, Reader::register)?;
        let program = Program::new(reader.each(steps, Reader::step)?, Limits { slack, arena });
        let outputs = reader.argument(outputs)?;
        let mut used = Vec::new();
        for (register, name) in reader.names.iter().enumerate() {
            used.extend(constants.get_item(name)?.map(|x| (register, x.unbind())));
        }
        Ok(Self {
            program,
            names: reader.names,
            inputs,
            constants: used,
            outputs,
            scratch,
            direct,
        })
    }

    /// With `around`, each marked step runs alone, inside the context that it makes of the mark.
    #[pyo3(signature = (args, around = None, /))]
    fn __call__<'py>(
        this: &Bound<'py, Self>,
        args: &Bound<'py, PyList>,
        around: Option<&Bound<'py, PyAny>>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let (py, runner) = (args.py(), this.get());
        let mut frame = runner.frame(py, args.iter().map(Ok))?;
        args.del_slice(0, runner.inputs.len())?;
        let host = PythonHost {
            py,
            runner: this.clone(),
            around,
        };
        // SAFETY: the reader numbered the registers, and the compiler wrote the steps.
        unsafe { runner.program.run(&host, &mut frame)? };
        runner.outputs.build(&host, &frame)
    }
}

impl Runner {
    /// The variables that a call starts with.
    pub(super) fn frame<'py>(
        &self,
        py: Python<'py>,
        inputs: impl ExactSizeIterator<Item = PyResult<Bound<'py, PyAny>>>,
    ) -> PyResult<Vec<Value<Bound<'py, PyAny>>>> {
        if inputs.len() != self.inputs.len() {
            let (wanted, given) = (self.inputs.len(), inputs.len());
            let message = format!("The program takes {wanted} inputs, not {given}.");
            return Err(PyValueError::new_err(message));
        }
        let mut frame = Vec::new();
        frame.resize_with(self.names.len(), || Value::Unset);
        for (register, constant) in &self.constants {
            frame[*register] = Value::Object(constant.bind(py).clone());
        }
        for (register, input) in self.inputs.iter().zip(inputs) {
            frame[*register] = Value::Object(input?);
        }
        Ok(frame)
    }
}
