//! A tensor's data pointer, without the cost of calling its Python method where that is safe.

use std::ffi::c_void;
use std::mem::transmute;

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::PyType;

/// Takes a pointer to an `at::Tensor`. Returns 0 on success, and never throws.
type Read = unsafe extern "C" fn(tensor: *const c_void, pointer: *mut i64) -> i32;

/// The address of a `Read`, where a Python tensor holds its `at::Tensor`, and the plain types.
#[derive(FromPyObject)]
pub struct Direct(usize, usize, Vec<Py<PyType>>);

pub fn data_pointer(tensor: &Bound<'_, PyAny>, direct: Option<&Direct>) -> PyResult<i64> {
    let class = tensor.get_type_ptr().cast();
    if let Some(Direct(read, offset, plain)) = direct.filter(|direct| direct.0 != 0) {
        if plain.iter().any(|plain| plain.as_ptr() == class) {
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
    }
    // Also for a tensor that has no storage, so that torch words the error.
    tensor
        .call_method0(intern!(tensor.py(), "data_ptr"))?
        .extract()
}
