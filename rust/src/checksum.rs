//! A hash of memory that takes about as long as reading it, and the check of tensors against it.

use pyo3::buffer::PyBuffer;
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::PyList;
use xxhash_rust::xxh3::xxh3_128;

use crate::launch::tensors::{Direct, data_pointer};
use crate::prefetch::{LINE_BYTES, prefetch};

const SPANS_AHEAD: usize = 3;
const BYTES_AHEAD: usize = 512;

#[pyfunction]
fn checksum(memory: PyBuffer<u8>) -> PyResult<u128> {
    if !memory.is_c_contiguous() {
        return Err(PyValueError::new_err("the memory has gaps"));
    }
    if memory.len_bytes() == 0 {
        return Ok(xxh3_128(&[]));
    }
    // SAFETY: a contiguous buffer has this many readable bytes for as long as it is held.
    let bytes = unsafe { std::slice::from_raw_parts(memory.buf_ptr().cast(), memory.len_bytes()) };
    Ok(xxh3_128(bytes))
}

/// Where some tensors lay, and checksums of their memory. Each call checks hundreds of tensors,
/// and finds none of them in a cache.
#[pyclass(frozen, module = "firesteel._core.checksum")]
struct Checksums {
    /// The identity and the address of each.
    tensors: Vec<(usize, i64)>,
    /// The address, the length and the checksum of each span.
    spans: Vec<(usize, usize, u128)>,
    direct: Option<Direct>,
}

#[pymethods]
impl Checksums {
    #[new]
    fn new(
        tensors: Vec<Bound<'_, PyAny>>,
        spans: Vec<PyBuffer<u8>>,
        direct: Option<Direct>,
    ) -> PyResult<Self> {
        let placed = |x: &Bound<'_, PyAny>| Ok((x.as_ptr() as usize, data_pointer(x, None)?));
        let measured =
            |span: PyBuffer<u8>| Ok((span.buf_ptr() as usize, span.len_bytes(), checksum(span)?));
        Ok(Self {
            tensors: tensors.iter().map(placed).collect::<PyResult<_>>()?,
            spans: spans.into_iter().map(measured).collect::<PyResult<_>>()?,
            direct,
        })
    }

    #[staticmethod]
    fn joined(py: Python<'_>, parts: Vec<Bound<'_, Self>>) -> Self {
        let parts = || parts.iter().map(Bound::get);
        Self {
            tensors: parts().flat_map(|x| &x.tensors).copied().collect(),
            spans: parts().flat_map(|x| &x.spans).copied().collect(),
            direct: parts().find_map(|x| Some(x.direct.as_ref()?.clone_ref(py))),
        }
    }

    fn hold_for(&self, tensors: &Bound<'_, PyList>) -> PyResult<bool> {
        if tensors.len() != self.tensors.len() {
            return Ok(false);
        }
        for (tensor, &(identity, address)) in tensors.iter().zip(&self.tensors) {
            if tensor.as_ptr() as usize != identity
                || data_pointer(&tensor, self.direct.as_ref())? != address
            {
                return Ok(false);
            }
        }
        Ok(self
            .spans
            .iter()
            .enumerate()
            .all(|(at, &(start, length, sum))| {
                if let Some(&(next, length, _)) = self.spans.get(at + SPANS_AHEAD) {
                    (next..next + length.min(BYTES_AHEAD))
                        .step_by(LINE_BYTES)
                        .for_each(prefetch);
                }
                // SAFETY: the spans are the tensors' memory, which has just been seen to be alive.
                unsafe { xxh3_128(std::slice::from_raw_parts(start as *const u8, length)) == sum }
            }))
    }
}

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_class::<Checksums>()?;
    module.add_function(wrap_pyfunction!(checksum, module)?)
}
