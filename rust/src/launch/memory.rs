//! Finds tensors whose storage has been freed or shrunk, before a kernel is given their address.

use std::ffi::c_void;
use std::mem::transmute;
use std::ptr::null;
use std::slice;

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::{PyTuple, PyType};

/// Takes a pointer to an `at::Tensor`. Returns 0 on success, and never throws.
type Get<T> = unsafe extern "C" fn(tensor: *const c_void, answer: *mut T) -> i32;
type ElementSize = unsafe extern "C" fn(dtype: i32) -> usize;

/// Calls `examine` with each argument that it cannot itself show to lie within its storage.
#[pyclass(frozen, module = "firesteel._core.launch")]
pub struct MemoryCheck {
    storage_size: Get<i64>,
    storage_offset: Get<i64>,
    rank: Get<i64>,
    sizes: Get<*const i64>,
    strides: Get<*const i64>,
    dtype: Get<i32>,
    element_size: ElementSize,
    /// Where a Python tensor of one of the plain types holds its `at::Tensor`.
    offset: usize,
    plain: Vec<Py<PyType>>,
    examine: Py<PyAny>,
}

#[pymethods]
impl MemoryCheck {
    #[new]
    fn new(
        functions: [usize; 7],
        offset: usize,
        plain: Vec<Py<PyType>>,
        examine: Py<PyAny>,
    ) -> PyResult<Self> {
        if functions.contains(&0) {
            return Err(PyValueError::new_err("A function is missing."));
        }
        let [size, start, rank, sizes, strides, dtype, element] = functions;
        // SAFETY: none is null, and the loader passes torch's functions of these types.
        Ok(unsafe {
            Self {
                storage_size: transmute::<usize, Get<i64>>(size),
                storage_offset: transmute::<usize, Get<i64>>(start),
                rank: transmute::<usize, Get<i64>>(rank),
                sizes: transmute::<usize, Get<*const i64>>(sizes),
                strides: transmute::<usize, Get<*const i64>>(strides),
                dtype: transmute::<usize, Get<i32>>(dtype),
                element_size: transmute::<usize, ElementSize>(element),
                offset,
                plain,
                examine,
            }
        })
    }

    #[pyo3(signature = (*tensors))]
    fn __call__(&self, tensors: &Bound<'_, PyTuple>) -> PyResult<()> {
        tensors.iter_borrowed().try_for_each(|x| self.require(&x))
    }
}

impl MemoryCheck {
    pub(super) fn require(&self, tensor: &Bound<'_, PyAny>) -> PyResult<()> {
        let class = tensor.get_type_ptr().cast();
        let is_plain = self.plain.iter().any(|plain| plain.as_ptr() == class);
        // SAFETY: the loader has checked the offset on an object of this type.
        if !(is_plain && unsafe { self.fits(tensor.as_ptr().byte_add(self.offset).cast()) }) {
            self.examine.bind(tensor.py()).call1((tensor,))?;
        }
        Ok(())
    }

    /// # Safety
    /// `tensor` points to an `at::Tensor`.
    unsafe fn fits(&self, tensor: *const c_void) -> bool {
        let (mut bytes, mut start, mut rank, mut dtype) = (0, 0, 0, 0);
        let (mut sizes, mut strides) = (null(), null());
        // SAFETY: the caller's promise. The tensor has `rank` sizes and as many strides.
        unsafe {
            let is_known = (self.storage_size)(tensor, &mut bytes) == 0
                && (self.storage_offset)(tensor, &mut start) == 0
                && (self.rank)(tensor, &mut rank) == 0
                && (self.sizes)(tensor, &mut sizes) == 0
                && (self.strides)(tensor, &mut strides) == 0
                && (self.dtype)(tensor, &mut dtype) == 0;
            if !is_known {
                return false;
            }
            let dims = |first| match rank {
                ..=0 => &[],
                _ => slice::from_raw_parts(first, rank as usize),
            };
            let elements = extent(start, dims(sizes), dims(strides));
            elements.saturating_mul((self.element_size)(dtype) as i64) <= bytes
        }
    }
}

/// How many elements a storage must hold.
fn extent(start: i64, sizes: &[i64], strides: &[i64]) -> i64 {
    if sizes.contains(&0) {
        return 0;
    }
    let span = |(size, stride): (&i64, &i64)| size.saturating_sub(1).saturating_mul(*stride);
    let spans = sizes.iter().zip(strides).map(span);
    spans.fold(start.saturating_add(1), i64::saturating_add)
}
