//! Integer index expressions, simplified as they are built.
//!
//! An expression is a [`poly::Poly`]: a sum of monomials over hash-consed [`atom::Atom`]s.
//! `rules` holds every rewrite, and `prove` decides their conditions.

mod atom;
mod error;
mod interval;
mod loops;
mod poly;
mod print;
mod prove;
pub mod python;
mod query;
mod rules;
mod substitute;
mod table;
#[cfg(test)]
mod tests;
