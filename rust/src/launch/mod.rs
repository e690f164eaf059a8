pub mod python;
mod threads;
