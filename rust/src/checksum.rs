//! A hash of memory that takes about as long as reading it, and the check of a tensor against one.

use pyo3::buffer::PyBuffer;
use pyo3::exceptions::PyValueError;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::PyString;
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

/// What a tensor was. Each call checks hundreds of these, and finds none of them in a cache.
#[pyclass(frozen, module = "firesteel._core.checksum")]
struct Stamp {
    identity: usize,
    /// The attribute that counts its writes.
    counter: Py<PyString>,
    version: i64,
    address: usize,
    /// The address, the length and the checksum of each span.
    spans: Vec<(usize, usize, u128)>,
    is_rest_clean: Option<Py<PyAny>>,
}

#[pymethods]
impl Stamp {
    #[new]
    fn new(
        tensor: &Bound<'_, PyAny>,
        counter: Py<PyString>,
        spans: Vec<PyBuffer<u8>>,
        is_rest_clean: Option<Py<PyAny>>,
    ) -> PyResult<Self> {
        let measured =
            |span: PyBuffer<u8>| Ok((span.buf_ptr() as usize, span.len_bytes(), checksum(span)?));
        Ok(Self {
            identity: tensor.as_ptr() as usize,
            version: tensor.getattr(&counter)?.extract()?,
            counter,
            address: address_of(tensor)?,
            spans: spans.into_iter().map(measured).collect::<PyResult<_>>()?,
            is_rest_clean,
        })
    }

    fn holds_for(&self, tensor: &Bound<'_, PyAny>) -> PyResult<bool> {
        // An inference tensor that has taken the object's place has no count.
        let version = || tensor.getattr(&self.counter).ok()?.extract().ok();
        let is_same = tensor.as_ptr() as usize == self.identity
            && version() == Some(self.version)
            && address_of(tensor)? == self.address;
        // SAFETY: the spans are the tensor's memory, which has just been seen to be alive.
        let is_unchanged = |&(start, length, sum): &(usize, usize, u128)| unsafe {
            xxh3_128(std::slice::from_raw_parts(start as *const u8, length)) == sum
        };
        if !(is_same && self.spans.iter().all(is_unchanged)) {
            return Ok(false);
        }
        match &self.is_rest_clean {
            Some(ask) => ask.bind(tensor.py()).call0()?.is_truthy(),
            None => Ok(true),
        }
    }
}

fn address_of(tensor: &Bound<'_, PyAny>) -> PyResult<usize> {
    (tensor.call_method0(intern!(tensor.py(), "data_ptr"))?).extract()
}

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_class::<Stamp>()?;
    module.add_function(wrap_pyfunction!(checksum, module)?)
}
