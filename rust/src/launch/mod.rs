mod calls;
mod gpu;
mod host;
mod memory;
pub mod python;
mod reader;
mod runner;
pub mod tensors;
