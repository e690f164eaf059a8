mod cuts;
mod edits;
mod hash;
mod pieces;
pub mod python;
mod python_nodes;
#[cfg(test)]
mod repeat_tests;
mod repeats;
mod runs;
mod seq_nr;
mod seq_nr_python;
mod table;
mod trace;
mod trace_python;
