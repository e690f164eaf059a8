//! The limits on an expression, and the ways in which building or evaluating one fails.

use std::fmt;

/// Nested operations. Every walk recurses on depth, and Python must be able to parse the text.
pub const MAX_DEPTH: u32 = 64;
/// Terms in one sum.
pub const MAX_TERMS: usize = 1024;
/// Factors in one term.
pub const MAX_DEGREE: usize = 64;
/// Nodes with shared parts written out, which bounds the text and every walk over it.
pub const MAX_SIZE: u64 = 1 << 20;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Error {
    Overflow,
    DivisionByZero,
    TooDeep,
    TooLarge,
    Invalid(String),
}

pub type Result<T> = std::result::Result<T, Error>;

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Error::Overflow => write!(f, "an index constant does not fit in 64 bits"),
            Error::DivisionByZero => write!(f, "index division or modulo by zero"),
            Error::TooDeep => write!(f, "index expression nested more than {MAX_DEPTH} deep"),
            Error::TooLarge => write!(
                f,
                "index expression too large: the limits are {MAX_TERMS} terms in a sum, \
                 {MAX_DEGREE} factors in a term and {MAX_SIZE} nodes in all"
            ),
            Error::Invalid(message) => f.write_str(message),
        }
    }
}
