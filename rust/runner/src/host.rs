//! What the runner asks of whoever embeds it, and the values that the two share.

use crate::{Kernel, Program, Query};

/// The number of a variable.
pub type Register = usize;

#[derive(Clone)]
pub enum Value<Object> {
    Unset,
    Integer(i64),
    /// The address of a buffer in the arena, which is no tensor.
    Placed(i64),
    Object(Object),
}

/// The variables of one call.
pub type Frame<H> = [Value<<H as Host>::Object>];

pub type HostProgram<H> = Program<<H as Host>::Kernel, <H as Host>::Call, <H as Host>::Block>;

/// A block that is about to run.
pub struct Entered<'a, H: Host> {
    pub host: H,
    pub program: &'a HostProgram<H>,
    /// With its constants and its inputs.
    pub frame: Vec<Value<H::Object>>,
}

#[derive(Debug, PartialEq)]
pub enum Fault {
    DivisionByZero,
    Overflow,
    /// A step read a variable that has no value of the kind that it needs.
    Unset(Register),
}

pub trait Host: Sized {
    /// A tensor, or any other value of the host's.
    type Object: Clone;
    type Kernel: AsRef<Kernel>;
    /// A function with its arguments, and the variables that take its results.
    type Call;
    /// The same for another program.
    type Block;
    type Error;

    fn call(&self, call: &Self::Call, frame: &mut Frame<Self>) -> Result<(), Self::Error>;
    fn holds(&self, test: &Self::Call, frame: &Frame<Self>) -> Result<bool, Self::Error>;
    fn enter<'a>(
        &self,
        block: &'a Self::Block,
        frame: &Frame<Self>,
    ) -> Result<Entered<'a, Self>, Self::Error>;
    /// Gives the caller's variables the block's results, whose kernels may be yet to run.
    fn leave(
        block: &Self::Block,
        entered: &Entered<'_, Self>,
        frame: &mut Frame<Self>,
    ) -> Result<(), Self::Error>;
    fn integer(&self, number: &Self::Object) -> Result<i64, Self::Error>;
    fn float(&self, number: &Self::Object) -> Result<f64, Self::Error>;
    fn address(&self, tensor: &Self::Object) -> Result<i64, Self::Error>;
    fn measure(&self, tensor: &Self::Object, query: Query) -> Result<i64, Self::Error>;
    /// Makes a tensor of so many bytes, at a multiple of 64.
    fn scratch(&self, bytes: i64) -> Result<Self::Object, Self::Error>;

    /// Runs kernels that take long, during which the host may do other things.
    fn wait_for<R: Send>(&self, work: impl FnOnce() -> R + Send) -> Result<R, Self::Error>;
    /// Whether each marked step is to run alone, inside `watch`.
    fn is_watching(&self) -> bool;
    fn watch(
        &self,
        mark: usize,
        step: impl FnOnce() -> Result<(), Self::Error>,
    ) -> Result<(), Self::Error>;

    fn fault(&self, fault: Fault) -> Self::Error;
    /// The error for a kernel's check with this number, counted from 1.
    fn failed_check(&self, kernel: &Self::Kernel, check: u32) -> Self::Error;
}

pub(crate) fn object<'a, H: Host>(
    host: &H,
    frame: &'a Frame<H>,
    register: Register,
) -> Result<&'a H::Object, H::Error> {
    match &frame[register] {
        Value::Object(object) => Ok(object),
        _ => Err(host.fault(Fault::Unset(register))),
    }
}
