//! Python's arguments as a kernel's: data pointers, integers and the bits of floats.

use std::ffi::c_void;
use std::mem::transmute;

use firesteel_runner::Arity;
use pyo3::exceptions::PyTypeError;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyTuple, PyType};
use smallvec::SmallVec;

type Words = SmallVec<[i64; 32]>;

/// Takes a pointer to an `at::Tensor`. Returns 0 on success, and never throws.
type Read = unsafe extern "C" fn(tensor: *const c_void, pointer: *mut i64) -> i32;

/// The address of a `Read`, where a Python tensor holds its `at::Tensor`, and the plain types.
#[derive(FromPyObject)]
pub struct Direct(usize, usize, Vec<Py<PyType>>);

impl Direct {
    pub fn clone_ref(&self, py: Python<'_>) -> Self {
        Self(
            self.0,
            self.1,
            self.2.iter().map(|x| x.clone_ref(py)).collect(),
        )
    }
}

pub fn words_of(
    args: &Bound<'_, PyTuple>,
    (tensors, integers, floats): Arity,
    direct: Option<&Direct>,
) -> PyResult<Words> {
    if args.len() != tensors + integers + floats {
        return Err(PyTypeError::new_err(format!(
            "The kernel takes {tensors} tensors, {integers} integers and {floats} floats, \
             not {} arguments.",
            args.len()
        )));
    }
    let mut words = Words::new();
    for (at, arg) in args.iter_borrowed().enumerate() {
        words.push(if at < tensors {
            data_pointer(&arg, direct)?
        } else if at < tensors + integers {
            arg.extract()?
        } else {
            arg.extract::<f64>()?.to_bits() as i64
        });
    }
    Ok(words)
}

/// Without the cost of calling the tensor's Python method, where that is safe.
pub fn data_pointer(tensor: &Bound<'_, PyAny>, direct: Option<&Direct>) -> PyResult<i64> {
    let class = tensor.get_type_ptr().cast();
    if let Some(Direct(read, offset, plain)) = direct.filter(|direct| direct.0 != 0)
        && plain.iter().any(|plain| plain.as_ptr() == class)
    {
        let mut pointer = 0;
        // SAFETY: the loader has checked the offset on an object of this type.
        let status = unsafe {
            let held = tensor.as_ptr().byte_add(*offset).cast();
            transmute::<usize, Read>(*read)(held, &mut pointer)
        };
        if status == 0 {
            return Ok(pointer);
        }
    }
    // Also for a tensor that has no storage, so that torch words the error.
    tensor
        .call_method0(intern!(tensor.py(), "data_ptr"))?
        .extract()
}
