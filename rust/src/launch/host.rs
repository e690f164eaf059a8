//! Python as the runner's host.

use firesteel_runner::{Entered, Fault, Frame, Host, Kernel, Query};
use pyo3::exceptions::{PyNameError, PyOverflowError, PyZeroDivisionError};
use pyo3::intern;
use pyo3::prelude::*;

use super::calls::{Block, Call};
use super::python::Launch;
use super::runner::Runner;
use super::tensors::data_pointer;

pub struct Native(pub Py<Launch>);

impl AsRef<Kernel> for Native {
    fn as_ref(&self) -> &Kernel {
        &self.0.get().kernel
    }
}

pub struct PythonHost<'a, 'py> {
    pub py: Python<'py>,
    pub runner: Bound<'py, Runner>,
    /// From a step's mark to the context that it runs in.
    pub around: Option<&'a Bound<'py, PyAny>>,
}

impl<'py> Host for PythonHost<'_, 'py> {
    type Object = Bound<'py, PyAny>;
    type Kernel = Native;
    type Call = Call;
    type Block = Block;
    type Error = PyErr;

    fn call(&self, call: &Call, frame: &mut Frame<Self>) -> PyResult<()> {
        call.results.bind(call.value.build(self, frame)?, frame)
    }

    fn holds(&self, test: &Call, frame: &Frame<Self>) -> PyResult<bool> {
        test.value.build(self, frame)?.is_truthy()
    }

    fn enter<'a>(&self, block: &'a Block, frame: &Frame<Self>) -> PyResult<Entered<'a, Self>> {
        let (py, runner) = (self.py, block.runner.get());
        let inputs = block.inputs.iter().map(|input| input.build(self, frame));
        Ok(Entered {
            frame: runner.frame(py, inputs)?,
            program: &runner.program,
            host: PythonHost {
                py,
                runner: block.runner.bind(py).clone(),
                around: None,
            },
        })
    }

    fn leave(block: &Block, entered: &Entered<'_, Self>, frame: &mut Frame<Self>) -> PyResult<()> {
        let outputs = &block.runner.get().outputs;
        let results = outputs.build(&entered.host, &entered.frame)?;
        block.results.bind(results, frame)
    }

    fn integer(&self, number: &Self::Object) -> PyResult<i64> {
        number.extract()
    }

    fn float(&self, number: &Self::Object) -> PyResult<f64> {
        number.extract()
    }

    fn address(&self, tensor: &Self::Object) -> PyResult<i64> {
        data_pointer(tensor, self.runner.get().direct.as_ref())
    }

    fn measure(&self, tensor: &Self::Object, query: Query) -> PyResult<i64> {
        match query {
            Query::Size(dim) => tensor.call_method1(intern!(self.py, "size"), (dim,)),
            Query::Stride(dim) => tensor.call_method1(intern!(self.py, "stride"), (dim,)),
            Query::StorageOffset => tensor.call_method0(intern!(self.py, "storage_offset")),
        }?
        .extract()
    }

    fn scratch(&self, bytes: i64) -> PyResult<Self::Object> {
        self.runner.get().scratch.bind(self.py).call1((bytes,))
    }

    fn wait_for<R: Send>(&self, work: impl FnOnce() -> R + Send) -> PyResult<R> {
        let result = self.py.detach(work);
        self.py.check_signals()?;
        Ok(result)
    }

    fn is_watching(&self) -> bool {
        self.around.is_some()
    }

    fn watch(&self, mark: usize, step: impl FnOnce() -> PyResult<()>) -> PyResult<()> {
        let Some(around) = self.around else {
            return step();
        };
        let (py, context) = (self.py, around.call1((mark,))?);
        context.call_method0("__enter__")?;
        let result = step();
        // A watcher may raise its own error, but cannot swallow one: the step has no results.
        match &result {
            Ok(()) => context.call_method1("__exit__", (py.None(), py.None(), py.None())),
            Err(error) => {
                let raised = (error.get_type(py), error.value(py), error.traceback(py));
                context.call_method1("__exit__", raised)
            }
        }?;
        result
    }

    fn fault(&self, fault: Fault) -> PyErr {
        match fault {
            Fault::DivisionByZero => {
                PyZeroDivisionError::new_err("integer division or modulo by zero")
            }
            Fault::Overflow => PyOverflowError::new_err("A size does not fit in 64 bits."),
            Fault::Unset(register) => {
                let name = &self.runner.get().names[register];
                PyNameError::new_err(format!("A program uses {name}, which has no value."))
            }
        }
    }

    fn failed_check(&self, kernel: &Native, check: u32) -> PyErr {
        kernel.0.get().failure(self.py, check)
    }
}
