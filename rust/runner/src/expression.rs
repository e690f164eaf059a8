//! Integer arithmetic on sizes. Division and modulo floor, as Python's do.

use crate::host::object;
use crate::{Fault, Frame, Host, Register, Value};

#[derive(Clone, Copy, Debug)]
pub enum Operator {
    Add,
    Sub,
    Mul,
    FloorDiv,
    Mod,
    Min,
    Max,
}

#[derive(Clone, Copy)]
pub enum Query {
    Size(i64),
    Stride(i64),
    StorageOffset,
}

pub enum Expression {
    Constant(i64),
    Variable(Register),
    Measure(Register, Query),
    /// The first operand, and the others that are folded into it from the left.
    Fold(Operator, Box<Expression>, Vec<Expression>),
}

impl Operator {
    #[inline]
    fn apply(self, a: i64, b: i64) -> Result<i64, Fault> {
        let rounds_down = |rest: i64| rest != 0 && (rest < 0) != (b < 0);
        match self {
            Self::FloorDiv | Self::Mod if b == 0 => return Err(Fault::DivisionByZero),
            Self::Add => a.checked_add(b),
            Self::Sub => a.checked_sub(b),
            Self::Mul => a.checked_mul(b),
            Self::FloorDiv => a.checked_div(b).map(|q| q - i64::from(rounds_down(a % b))),
            Self::Mod => {
                let rest = a.wrapping_rem(b);
                Some(if rounds_down(rest) { rest + b } else { rest })
            }
            Self::Min => Some(a.min(b)),
            Self::Max => Some(a.max(b)),
        }
        .ok_or(Fault::Overflow)
    }
}

impl Expression {
    #[inline(always)]
    pub fn integer<H: Host>(&self, host: &H, frame: &Frame<H>) -> Result<i64, H::Error> {
        match self {
            Self::Constant(value) => Ok(*value),
            Self::Variable(register) => match frame[*register] {
                Value::Integer(value) => Ok(value),
                _ => host.integer(object(host, frame, *register)?),
            },
            Self::Measure(tensor, query) => host.measure(object(host, frame, *tensor)?, *query),
            Self::Fold(operator, first, rest) => first.fold(*operator, rest, host, frame),
        }
    }

    #[inline(never)]
    fn fold<H: Host>(
        &self,
        operator: Operator,
        rest: &[Self],
        host: &H,
        frame: &Frame<H>,
    ) -> Result<i64, H::Error> {
        let mut total = self.integer(host, frame)?;
        for operand in rest {
            let result = operator.apply(total, operand.integer(host, frame)?);
            total = result.map_err(|fault| host.fault(fault))?;
        }
        Ok(total)
    }

    pub(crate) fn float<H: Host>(&self, host: &H, frame: &Frame<H>) -> Result<f64, H::Error> {
        if let Self::Variable(register) = self
            && let Value::Object(number) = &frame[*register]
        {
            return host.float(number);
        }
        Ok(self.integer(host, frame)? as f64)
    }

    /// Whether it reads a variable for which `test` holds.
    pub(crate) fn reads(&self, test: &impl Fn(Register) -> bool) -> bool {
        match self {
            Self::Constant(_) => false,
            Self::Variable(register) | Self::Measure(register, _) => test(*register),
            Self::Fold(_, first, rest) => first.reads(test) || rest.iter().any(|x| x.reads(test)),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn division_floors_and_modulo_has_the_sign_of_the_divisor() {
        for a in -9..9 {
            for b in [-4, -1, 1, 3] {
                let quotient = (a as f64 / b as f64).floor() as i64;
                assert_eq!(Operator::FloorDiv.apply(a, b), Ok(quotient));
                assert_eq!(Operator::Mod.apply(a, b), Ok(a - quotient * b));
            }
        }
    }

    #[test]
    fn what_has_no_value_is_a_fault() {
        assert_eq!(Operator::Mod.apply(1, 0), Err(Fault::DivisionByZero));
        assert_eq!(Operator::FloorDiv.apply(i64::MIN, -1), Err(Fault::Overflow));
        assert_eq!(Operator::Mul.apply(1 << 32, 1 << 32), Err(Fault::Overflow));
        assert_eq!(Operator::Mod.apply(i64::MIN, -1), Ok(0));
    }
}
