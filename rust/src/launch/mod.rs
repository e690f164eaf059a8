mod gpu;
pub mod python;
mod sequence;
mod tensors;
mod threads;
