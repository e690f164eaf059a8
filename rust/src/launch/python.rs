use std::mem::transmute;
use std::sync::atomic::{AtomicBool, Ordering};

use memmap2::{Mmap, MmapMut};
use pyo3::exceptions::{PySystemError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::{IntoPyDict, PyTuple, PyType};

use super::gpu::GpuLaunch;
use super::memory::MemoryCheck;
use super::sequence::{ARENA_BYTES, Sequence};
use super::tensors::{Arity, Direct, words_of};
use super::threads::{self, Entry, Parallel, Pool, Query};

/// A forked child has OpenMP's record of its parent's threads, and would wait for them forever.
static FORKED: AtomicBool = AtomicBool::new(false);

/// Calls machine code with the data pointers of tensors, then integers, then floats.
#[pyclass(frozen, weakref, module = "firesteel._core.launch")]
pub struct Launch {
    entry: Entry,
    _code: Mmap,
    pub(super) arity: Arity,
    /// How many threads the work is worth; `None` to ask the kernel.
    parts: Option<u32>,
    failures: Vec<(Py<PyType>, String)>,
    pool: Option<Pool>,
    pub(super) direct: Option<Direct>,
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
        pool: Option<[usize; 4]>,
        direct: Option<Direct>,
    ) -> PyResult<Self> {
        if code.is_empty() || pool.is_some_and(|addresses| addresses.contains(&0)) {
            return Err(PyValueError::new_err("A function is missing."));
        }
        let mut pages = MmapMut::map_anon(code.len())?;
        pages.copy_from_slice(code);
        let code = pages.make_exec()?;
        // SAFETY: none is null, and the loader passes functions of these types.
        let (entry, pool) = unsafe {
            let pool = pool.map(|[parallel, number, team, wanted]| Pool {
                parallel: transmute::<usize, Parallel>(parallel),
                thread_number: transmute::<usize, Query>(number),
                team_size: transmute::<usize, Query>(team),
                wanted_threads: transmute::<usize, Query>(wanted),
            });
            (transmute::<*const u8, Entry>(code.as_ptr()), pool)
        };
        Ok(Self {
            entry,
            _code: code,
            arity,
            parts,
            failures,
            pool,
            direct,
        })
    }

    #[pyo3(signature = (*args))]
    fn __call__(&self, args: &Bound<'_, PyTuple>) -> PyResult<()> {
        let py = args.py();
        let words = words_of(args, self.arity, self.direct.as_ref())?;
        // SAFETY: the launcher passes tensors of the layouts that the kernel was compiled for, and
        // `args` keeps them alive.
        let status = unsafe {
            match self.parts(&words) {
                0 => self.run(&words, 0),
                parts => py.detach(|| self.run(&words, parts)),
            }
        };
        self.result(py, status)
    }
}

impl Launch {
    /// How many threads the work is worth; 0 if it is too short to be worth giving up the GIL.
    ///
    /// # Safety
    /// `words` are the arguments that the kernel was compiled for.
    pub(super) unsafe fn parts(&self, words: &[i64]) -> u32 {
        // SAFETY: the caller's promise.
        self.parts
            .unwrap_or_else(|| unsafe { (self.entry)(words.as_ptr(), 0, 0) })
    }

    /// # Safety
    /// As for `parts`.
    pub(super) unsafe fn run(&self, words: &[i64], parts: u32) -> u32 {
        let pool = self.pool.filter(|_| !FORKED.load(Ordering::Relaxed));
        // SAFETY: the caller's promise.
        unsafe { threads::run(pool.as_ref(), self.entry, words, parts) }
    }

    pub(super) fn result(&self, py: Python<'_>, status: u32) -> PyResult<()> {
        if status == 0 {
            return Ok(());
        }
        Err(match self.failures.get(status as usize - 1) {
            Some((class, message)) => PyErr::from_type(class.bind(py).clone(), message.clone()),
            None => PySystemError::new_err("A kernel failed a check that it does not have."),
        })
    }
}

#[pyfunction]
fn note_fork() {
    FORKED.store(true, Ordering::Relaxed);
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
    module.add("ARENA_BYTES", ARENA_BYTES)?;
    module.add_class::<GpuLaunch>()?;
    module.add_class::<MemoryCheck>()?;
    module.add_class::<Sequence>()?;
    module.add_class::<Launch>()
}
