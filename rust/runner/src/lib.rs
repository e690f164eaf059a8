//! Runs a compiled program: computes its sizes, places its buffers and launches its kernels.
//!
//! It knows neither Python nor libtorch. A [`Host`] makes tensors and calls ATen for it.

mod arena;
mod expression;
mod host;
mod kernel;
mod program;
mod run;
mod team;

pub use expression::{Expression, Operator, Query};
pub use host::{Entered, Fault, Frame, Host, HostProgram, Register, Value};
pub use kernel::{Arity, Kernel};
pub use program::{Limits, Numbers, Program, Step};
pub use team::{Pool, Queue, note_fork};
