pub mod python;
mod seq_nr;
mod seq_nr_python;
