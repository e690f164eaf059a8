pub mod python;
mod tensors;
mod threads;
