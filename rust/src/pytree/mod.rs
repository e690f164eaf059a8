//! Nested containers as a list of leaves and a structure, by the rules of `torch.utils._pytree`.

mod node;
mod print;
pub mod python;
mod walk;
