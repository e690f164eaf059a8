//! Launches a loaded CUDA kernel through the driver.

use std::ffi::c_void;
use std::mem::transmute;
use std::ptr::null_mut;

use pyo3::exceptions::{PyRuntimeError, PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::PyTuple;
use smallvec::SmallVec;

const MOST_PROGRAMS: u64 = (1 << 31) - 1;

type LaunchKernel = unsafe extern "C" fn(
    function: usize,
    grid_x: u32,
    grid_y: u32,
    grid_z: u32,
    block_x: u32,
    block_y: u32,
    block_z: u32,
    shared_bytes: u32,
    stream: usize,
    parameters: *mut *mut c_void,
    extra: *mut *mut c_void,
) -> i32;
type TakeContext = unsafe extern "C" fn(context: *mut usize) -> i32;
type PushContext = unsafe extern "C" fn(context: usize) -> i32;

/// Takes the number of programs, then the kernel's pointers and integers, then its floats.
#[pyclass(frozen, module = "firesteel._core.launch")]
pub struct GpuLaunch {
    launch_kernel: LaunchKernel,
    current_context: TakeContext,
    push_context: PushContext,
    pop_context: TakeContext,
    function: usize,
    context: usize,
    threads: u32,
    shared_bytes: u32,
    integers: usize,
    floats: usize,
    /// Null pointers that follow the arguments.
    hidden: usize,
    current_stream: Py<PyAny>,
    /// From the driver's code to an exception.
    error: Py<PyAny>,
}

#[pymethods]
impl GpuLaunch {
    #[new]
    fn new(
        driver: [usize; 4],
        handles: (usize, usize),
        shape: (u32, u32),
        arity: (usize, usize, usize),
        current_stream: Py<PyAny>,
        error: Py<PyAny>,
    ) -> PyResult<Self> {
        if driver.contains(&0) {
            return Err(PyValueError::new_err("A function is missing."));
        }
        let [launch, current, push, pop] = driver;
        // SAFETY: none is null, and the loader passes the driver's functions of these types.
        Ok(unsafe {
            Self {
                launch_kernel: transmute::<usize, LaunchKernel>(launch),
                current_context: transmute::<usize, TakeContext>(current),
                push_context: transmute::<usize, PushContext>(push),
                pop_context: transmute::<usize, TakeContext>(pop),
                function: handles.0,
                context: handles.1,
                threads: shape.0,
                shared_bytes: shape.1,
                integers: arity.0,
                floats: arity.1,
                hidden: arity.2,
                current_stream,
                error,
            }
        })
    }

    #[pyo3(signature = (programs, /, *args))]
    fn __call__(&self, programs: u64, args: &Bound<'_, PyTuple>) -> PyResult<()> {
        let py = args.py();
        if programs > MOST_PROGRAMS {
            let message = format!("A kernel needs {programs} blocks; CUDA allows 2**31 - 1.");
            return Err(PyRuntimeError::new_err(message));
        }
        if args.len() != self.integers + self.floats {
            return Err(PyTypeError::new_err("The kernel takes other arguments."));
        }
        let mut words = SmallVec::<[i64; 32]>::new();
        for (at, arg) in args.iter_borrowed().enumerate() {
            words.push(if at < self.integers {
                arg.extract()?
            } else {
                arg.extract::<f64>()?.to_bits() as i64
            });
        }
        words.resize(words.len() + self.hidden, 0);
        let stream = self.current_stream.bind(py).call0()?.extract()?;
        // The driver waits when its queue is full.
        // SAFETY: the launcher passes the arguments that the kernel was compiled for.
        match py.detach(|| unsafe { self.run(programs as u32, stream, &mut words) }) {
            0 => Ok(()),
            code => Err(PyErr::from_value(self.error.bind(py).call1((code,))?)),
        }
    }
}

impl GpuLaunch {
    /// # Safety
    /// `words` are the kernel's arguments. One of 32 bits is read from the low end of its word.
    unsafe fn run(&self, programs: u32, stream: usize, words: &mut [i64]) -> i32 {
        let mut parameters: SmallVec<[*mut c_void; 32]> = words
            .iter_mut()
            .map(|word| (word as *mut i64).cast())
            .collect();
        let mut current = 0;
        // SAFETY: the caller's promise. The driver copies the arguments before it returns.
        unsafe {
            (self.current_context)(&mut current);
            // Another device may be current, or, in a new thread, none.
            let switches = current != self.context;
            if switches && let code @ 1.. = (self.push_context)(self.context) {
                return code;
            }
            let code = (self.launch_kernel)(
                self.function,
                programs,
                1,
                1,
                self.threads,
                1,
                1,
                self.shared_bytes,
                stream,
                parameters.as_mut_ptr(),
                null_mut(),
            );
            if switches {
                (self.pop_context)(&mut current);
            }
            code
        }
    }
}
