mod gpu;
mod memory;
pub mod python;
mod sequence;
mod tensors;
mod threads;
