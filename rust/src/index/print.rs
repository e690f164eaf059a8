//! Expressions as Python source.

use std::fmt::{Debug, Display, Formatter, Result};

use super::atom::{Atom, Kind, Op};
use super::poly::Poly;

/// An operand of `//` or `%`.
struct Operand<'a>(&'a Poly);

impl Display for Operand<'_> {
    fn fmt(&self, f: &mut Formatter<'_>) -> Result {
        let bare = self.0.as_constant().is_some_and(|value| value >= 0)
            || self
                .0
                .as_atom()
                .is_some_and(|atom| atom.division().is_none());
        if bare {
            write!(f, "{}", self.0)
        } else {
            write!(f, "({})", self.0)
        }
    }
}

impl Display for Atom {
    fn fmt(&self, f: &mut Formatter<'_>) -> Result {
        match self.kind() {
            Kind::Var { name, .. } | Kind::Symbol { name, .. } => f.write_str(name),
            Kind::Binary(Op::FloorDiv, a, b) => write!(f, "{} // {}", Operand(a), Operand(b)),
            Kind::Binary(Op::Mod, a, b) => write!(f, "{} % {}", Operand(a), Operand(b)),
            Kind::Binary(Op::Min, a, b) => write!(f, "min({a}, {b})"),
            Kind::Binary(Op::Max, a, b) => write!(f, "max({a}, {b})"),
        }
    }
}

impl Display for Poly {
    fn fmt(&self, f: &mut Formatter<'_>) -> Result {
        if self.is_zero() {
            return f.write_str("0");
        }
        for (position, term) in self.terms().iter().enumerate() {
            f.write_str(match (position, term.coefficient < 0) {
                (0, false) => "",
                (0, true) => "-",
                (_, false) => " + ",
                (_, true) => " - ",
            })?;
            let magnitude = term.coefficient.unsigned_abs();
            let mut separator = "";
            if magnitude != 1 || term.factors.is_empty() {
                write!(f, "{magnitude}")?;
                separator = "*";
            }
            let alone = term.coefficient == 1 && term.factors.len() == 1;
            for factor in &term.factors {
                if alone || factor.division().is_none() {
                    write!(f, "{separator}{factor}")?;
                } else {
                    write!(f, "{separator}({factor})")?;
                }
                separator = "*";
            }
        }
        Ok(())
    }
}

impl Debug for Poly {
    fn fmt(&self, f: &mut Formatter<'_>) -> Result {
        Display::fmt(self, f)
    }
}
