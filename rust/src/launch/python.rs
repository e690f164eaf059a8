use firesteel_runner::{Arity, Kernel, Pool, Queue};
use pyo3::exceptions::{PySystemError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::{IntoPyDict, PyTuple, PyType};

use super::gpu::GpuLaunch;
use super::memory::MemoryCheck;
use super::runner::Runner;
use super::tensors::{Direct, words_of};

/// Calls machine code with the data pointers of tensors, then integers, then floats.
#[pyclass(frozen, weakref, module = "firesteel._core.launch")]
pub struct Launch {
    pub(super) kernel: Kernel,
    failures: Vec<(Py<PyType>, String)>,
    direct: Option<Direct>,
}

#[pymethods]
impl Launch {
    #[new]
    #[pyo3(signature = (code, arity, parts, failures, pool, direct = None))]
    fn new(
        code: &[u8],
        arity: Arity,
        parts: Option<u32>,
        failures: Vec<(Py<PyType>, String)>,
        pool: Option<[usize; 5]>,
        direct: Option<Direct>,
    ) -> PyResult<Self> {
        if code.is_empty() || pool.is_some_and(|addresses| addresses.contains(&0)) {
            return Err(PyValueError::new_err("A function is missing."));
        }
        // SAFETY: the loader passes a compiled kernel and OpenMP's functions.
        let kernel = unsafe { Kernel::new(code, arity, parts, pool.map(|x| Pool::new(x)))? };
        Ok(Self {
            kernel,
            failures,
            direct,
        })
    }

    #[pyo3(signature = (*args))]
    fn __call__(&self, args: &Bound<'_, PyTuple>) -> PyResult<()> {
        let py = args.py();
        let mut queue = Queue::default();
        queue.give(0, &words_of(args, self.kernel.arity, self.direct.as_ref())?);
        // SAFETY: the caller passes tensors of the layouts that the kernel was compiled for, and
        // `args` keeps them alive.
        unsafe { queue.launch(&self.kernel) };
        let failure = match queue.is_short() {
            true => queue.run(),
            false => py.detach(|| queue.run()),
        };
        failure.map_or(Ok(()), |(_, check)| Err(self.failure(py, check)))
    }
}

impl Launch {
    /// The error for a check with this number, counted from 1.
    pub(super) fn failure(&self, py: Python<'_>, check: u32) -> PyErr {
        match self.failures.get(check as usize - 1) {
            Some((class, message)) => PyErr::from_type(class.bind(py).clone(), message.clone()),
            None => PySystemError::new_err("A kernel failed a check that it does not have."),
        }
    }
}

#[pyfunction]
fn note_fork() {
    firesteel_runner::note_fork();
}

/// Where the built-in matmul for an instruction set starts, if this CPU can run one.
#[pyfunction]
#[cfg_attr(not(target_arch = "x86_64"), allow(unused_variables))]
fn matmul_address(instruction_set: &str) -> Option<usize> {
    #[cfg(target_arch = "x86_64")]
    return crate::matmul::entry_for(instruction_set).map(|entry| entry as usize);
    #[cfg(not(target_arch = "x86_64"))]
    None
}

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    let py = module.py();
    let hook = [("after_in_child", wrap_pyfunction!(note_fork, module)?)].into_py_dict(py)?;
    py.import("os")?
        .call_method("register_at_fork", (), Some(&hook))?;
    module.add_function(wrap_pyfunction!(matmul_address, module)?)?;
    module.add_class::<GpuLaunch>()?;
    module.add_class::<MemoryCheck>()?;
    module.add_class::<Runner>()?;
    module.add_class::<Launch>()
}
