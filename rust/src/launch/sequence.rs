//! Several launches for one call from Python.

use std::mem::MaybeUninit;

use pyo3::exceptions::{PyIndexError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::PyTuple;

use super::python::Launch;
use super::tensors::{Arity, Words, data_pointer, words_of};

pub const ARENA_BYTES: usize = 1 << 15;

/// Memory for the buffers that live and die inside one call.
#[repr(align(64))]
struct Arena(#[expect(dead_code)] [u8; ARENA_BYTES]);

/// A kernel's argument: a constant, plus one of the sequence's arguments or, numbered after those,
/// the arena's address.
type Word = (Option<usize>, i64);

struct Step {
    launch: Py<Launch>,
    words: Vec<Word>,
}

impl Step {
    fn words(&self, given: &[i64]) -> Words {
        let base = |from: Option<usize>| from.map_or(0, |at| given[at]);
        self.words
            .iter()
            .map(|&(from, constant)| base(from).wrapping_add(constant))
            .collect()
    }
}

/// Runs launches in order, up to the first that fails. It takes tensors, then integers, then floats.
#[pyclass(frozen, module = "firesteel._core.launch")]
pub struct Sequence {
    arity: Arity,
    steps: Vec<Step>,
}

#[pymethods]
impl Sequence {
    #[new]
    fn new(arity: Arity, steps: Vec<(Py<Launch>, Vec<Word>)>) -> PyResult<Self> {
        let count = |arity: Arity| arity.0.saturating_add(arity.1).saturating_add(arity.2);
        let fits = |(launch, words): &(Py<Launch>, Vec<Word>)| {
            let is_given = |word: &Word| word.0.is_none_or(|at| at <= count(arity));
            words.len() == count(launch.get().arity) && words.iter().all(is_given)
        };
        if steps.is_empty() || !steps.iter().all(fits) {
            return Err(PyValueError::new_err(
                "A sequence needs kernels, and every argument of each.",
            ));
        }
        let steps = steps
            .into_iter()
            .map(|(launch, words)| Step { launch, words })
            .collect();
        Ok(Self { arity, steps })
    }

    #[pyo3(signature = (*args))]
    fn __call__(&self, args: &Bound<'_, PyTuple>) -> PyResult<()> {
        // On the stack, so that it belongs to this call alone and takes no time to allocate.
        let mut arena = MaybeUninit::<Arena>::uninit();
        self.run(&self.steps, arena.as_mut_ptr() as i64, args)
    }

    /// Runs one launch alone, for a watcher, who keeps the arena in a tensor from one to the next.
    #[pyo3(signature = (number, arena, /, *args))]
    fn step(
        &self,
        number: usize,
        arena: &Bound<'_, PyAny>,
        args: &Bound<'_, PyTuple>,
    ) -> PyResult<()> {
        match self.steps.get(number) {
            Some(step) => self.run(std::slice::from_ref(step), data_pointer(arena, None)?, args),
            None => Err(PyIndexError::new_err("The sequence has no such launch.")),
        }
    }
}

impl Sequence {
    fn run(&self, steps: &[Step], arena: i64, args: &Bound<'_, PyTuple>) -> PyResult<()> {
        let py = args.py();
        let mut given = words_of(args, self.arity, steps[0].launch.get().direct.as_ref())?;
        given.push(arena);
        for (at, step) in steps.iter().enumerate() {
            let (launch, words) = (step.launch.get(), step.words(&given));
            // SAFETY: as for one launch. Each offset lies inside the memory that it is added to.
            unsafe {
                if launch.parts(&words) > 0 {
                    // From the first long kernel on, the GIL is given up once for all.
                    let failed = py.detach(|| first_failure(&steps[at..], &given));
                    return failed.map_or(Ok(()), |(launch, status)| launch.result(py, status));
                }
                launch.result(py, launch.run(&words, 0))?;
            }
        }
        Ok(())
    }
}

/// # Safety
/// `given` makes the arguments that each kernel was compiled for.
unsafe fn first_failure<'a>(steps: &'a [Step], given: &[i64]) -> Option<(&'a Launch, u32)> {
    steps.iter().find_map(|step| {
        let (launch, words) = (step.launch.get(), step.words(given));
        // SAFETY: the caller's promise.
        let status = unsafe { launch.run(&words, launch.parts(&words)) };
        (status != 0).then_some((launch, status))
    })
}
