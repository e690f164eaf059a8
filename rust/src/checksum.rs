//! A hash of memory that takes about as long as reading it.

use pyo3::buffer::PyBuffer;
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use xxhash_rust::xxh3::xxh3_128;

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

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_function(wrap_pyfunction!(checksum, module)?)
}
