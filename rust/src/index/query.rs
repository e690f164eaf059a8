//! Questions about an expression.

use super::atom::{Atom, Kind, Op};
use super::error::{Error, Result};
use super::poly::Poly;
use super::prove::proves_nonnegative;
use super::rules;

pub fn evaluate<E: From<Error>>(
    index: &Poly,
    value_of: &impl Fn(&str) -> std::result::Result<i64, E>,
) -> std::result::Result<i64, E> {
    let mut total = 0i128;
    for term in index.terms() {
        let mut product = i128::from(term.coefficient);
        for factor in &term.factors {
            let value = match factor.kind() {
                Kind::Var { name, .. } | Kind::Symbol { name, .. } => value_of(name)?,
                Kind::Binary(op, a, b) => {
                    op.compute(evaluate(a, value_of)?, evaluate(b, value_of)?)?
                }
            };
            product = product.checked_mul(value.into()).ok_or(Error::Overflow)?;
        }
        total = total.checked_add(product).ok_or(Error::Overflow)?;
    }
    Ok(total.try_into().map_err(|_| Error::Overflow)?)
}

/// Integer bounds, raised to zero where only a proof shows it, as for the flipped `n - 1 - i`.
pub fn bounds(index: &Poly) -> (Option<i64>, Option<i64>) {
    let bounds = index.bounds();
    let raised = !bounds.is_nonnegative() && proves_nonnegative(index, &[index]);
    let low = if raised { Some(0) } else { bounds.low() };
    (low, bounds.high().map(|high| high.max(low.unwrap_or(high))))
}

pub fn proves_divisible(index: &Poly, divisor: &Poly) -> Result<bool> {
    Ok(rules::apply(Op::Mod, index, divisor)?.is_zero())
}

/// The var-free `s` with `index == s * var + (terms without var)`.
pub fn stride(index: &Poly, var: &Atom) -> Option<Poly> {
    let nested = index
        .atoms()
        .any(|atom| atom != var && atom.leaves().contains(var));
    Some(index.cofactor(var)).filter(|stride| !nested && !stride.has_var())
}
