//! Work on whole graphs.
//!
//! `repeats` finds the layers in a `table`, by way of `hash`, `runs` and `cuts`, and `pieces` takes
//! them out. `seq_nr` matches backward nodes to forward ones. `trace` holds a lazy trace.

mod cuts;
mod hash;
mod pieces;
pub mod python;
#[cfg(test)]
mod repeat_tests;
mod repeats;
mod runs;
mod seq_nr;
mod table;
mod trace;
