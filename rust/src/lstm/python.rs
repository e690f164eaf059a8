//! Each array comes as its address. The caller vouches that it is contiguous float32 of the size
//! that the layer gives it, and that those which are written overlap no other.

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

use super::{Backward, Forward, Layer};

fn layer((length, batch, width): (usize, usize, usize), reverse: bool) -> PyResult<Layer> {
    if length == 0 || batch == 0 || width == 0 {
        return Err(PyValueError::new_err("the layer has no elements"));
    }
    Ok(Layer {
        length,
        batch,
        width,
        reverse,
    })
}

unsafe fn read<'a>(address: usize, count: usize) -> &'a [f32] {
    // SAFETY: the caller vouches for it.
    unsafe { std::slice::from_raw_parts(address as *const f32, count) }
}

unsafe fn write<'a>(address: usize, count: usize) -> &'a mut [f32] {
    if address == 0 {
        return &mut [];
    }
    // SAFETY: the caller vouches for it.
    unsafe { std::slice::from_raw_parts_mut(address as *mut f32, count) }
}

#[pyfunction]
fn forward(
    py: Python<'_>,
    sizes: (usize, usize, usize),
    reverse: bool,
    addresses: [usize; 7],
) -> PyResult<()> {
    let layer = layer(sizes, reverse)?;
    let (one, all) = (layer.states(), layer.length * layer.states());
    let [driven, weight, hidden, cell, output, gates, cells] = addresses;
    // SAFETY: the caller vouches for them.
    let arrays = unsafe {
        Forward {
            driven: read(driven, 4 * all),
            weight: read(weight, 4 * layer.width * layer.width),
            hidden: read(hidden, one),
            cell: write(cell, one),
            output: write(output, all),
            gates: write(gates, 4 * all),
            cells: write(cells, all),
        }
    };
    py.detach(|| super::forward(layer, arrays));
    Ok(())
}

#[pyfunction]
fn backward(
    py: Python<'_>,
    sizes: (usize, usize, usize),
    reverse: bool,
    addresses: [usize; 8],
) -> PyResult<()> {
    let layer = layer(sizes, reverse)?;
    let (one, all) = (layer.states(), layer.length * layer.states());
    let [
        given,
        weight,
        gates,
        cells,
        first_cell,
        of_hidden,
        of_cell,
        of_driven,
    ] = addresses;
    // SAFETY: the caller vouches for them.
    let arrays = unsafe {
        Backward {
            given: read(given, all),
            weight: read(weight, 4 * layer.width * layer.width),
            gates: read(gates, 4 * all),
            cells: read(cells, all),
            first_cell: read(first_cell, one),
            of_hidden: write(of_hidden, one),
            of_cell: write(of_cell, one),
            of_driven: write(of_driven, 4 * all),
        }
    };
    py.detach(|| super::backward(layer, arrays));
    Ok(())
}

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_function(wrap_pyfunction!(forward, module)?)?;
    module.add_function(wrap_pyfunction!(backward, module)?)
}
