//! Every rewrite, each with its condition. Division floors, and a divisor is never zero.
//!
//! A rule returns `None` where it does not apply, or where its result would pass a limit.

use super::atom::{Atom, Op};
use super::error::{Error, Result};
use super::poly::{Poly, Term};
use super::prove::{proves_le, proves_nonnegative};

/// Rules call one another. These bound the work and the stack of one operation; past them, what
/// is left stays as it is written.
const STEPS: u32 = 2000;
const NESTING: u32 = 32;
/// Common factors tried in one division.
const CANDIDATES: usize = 16;

pub fn apply(op: Op, a: &Poly, b: &Poly) -> Result<Poly> {
    match op {
        Op::FloorDiv | Op::Mod => Rules::default().divide(op, a, b),
        Op::Min | Op::Max => extreme(op, a, b),
    }
}

/// Applies the rules that span the terms of a sum.
pub fn recombine(sum: Poly) -> Poly {
    Rules::default().recombine(sum)
}

/// `min(a, b) => a` and `max(a, b) => b` if `a <= b`.
fn extreme(op: Op, a: &Poly, b: &Poly) -> Result<Poly> {
    let (a, b) = if (a.as_constant(), a) <= (b.as_constant(), b) {
        (a, b)
    } else {
        (b, a)
    };
    let ordered = match a.as_constant().zip(b.as_constant()) {
        Some(_) => Some((a, b)),
        None => [(a, b), (b, a)]
            .into_iter()
            .find(|(less, more)| proves_le(less, more)),
    };
    Ok(match ordered {
        Some((less, more)) => if op == Op::Min { less } else { more }.clone(),
        None => Atom::binary(op, a.clone(), b.clone())?.into(),
    })
}

/// `max(n, 1) => n` where the context uses a var whose extent shows `n >= 1`. That is how torch
/// writes the stride outside a size that may be zero.
fn decided_maximum(sum: &Poly, context: &[&Poly]) -> Option<Poly> {
    sum.atoms().filter(|atom| !atom.has_var()).find_map(|atom| {
        let (n, _) = atom
            .operands(Op::Max)
            .filter(|(_, least)| least.as_constant() == Some(1))?;
        if !context.iter().any(|part| part.has_var())
            || !proves_nonnegative(&n.plus(-1).ok()?, context)
        {
            return None;
        }
        sum.add_product(&sum.cofactor(atom), &n.sub(&atom.into()).ok()?)
            .ok()
    })
}

/// `x == quotient * n + rest`, whatever the sign of `n`.
struct Split {
    quotient: Poly,
    rest: Poly,
}

impl Split {
    /// Takes the multiples of `n` out of `x`. A stride that `n` does not divide stays whole.
    fn new(x: &Poly, n: &Poly) -> Result<Self> {
        let (quotient, rest) = if n.as_term().is_some() || n.has_var() {
            x.long_division(n)?
        } else {
            let (mut quotient, mut rest) = (Poly::default(), Poly::default());
            for (moving, stride) in x.by_var_part() {
                let (q, r) = stride.long_division(n)?;
                if r.is_zero() || !moving.has_var() {
                    quotient = quotient.add_product(&moving, &q)?;
                    rest = rest.add_product(&moving, &r)?;
                } else {
                    rest = rest.add_product(&moving, &stride)?;
                }
            }
            (quotient, rest)
        };
        let split = Self { quotient, rest };
        match split.excess(n, x) {
            0 => Ok(split),
            times => Ok(Self {
                quotient: split.quotient.plus(times)?,
                rest: split.rest.sub(&n.mul(&times.into())?)?,
            }),
        }
    }

    /// How many more times to take `n` out. Equal remainders get one spelling: the least offset
    /// that keeps the rest from being negative, since such a division is cheaper to run.
    fn excess(&self, n: &Poly, x: &Poly) -> i64 {
        let offset = self.rest.constant_term();
        match n.as_constant() {
            Some(n) if n > 0 => {
                let low = self
                    .rest
                    .bounds()
                    .low()
                    .filter(|low| *low >= i32::MIN.into());
                offset.min(low.unwrap_or(offset)).div_euclid(n)
            }
            Some(_) => 0,
            None => {
                let lifts = |rest: Poly| proves_nonnegative(&rest, &[x, n]);
                let negative = !proves_nonnegative(&self.rest, &[x, n]);
                -i64::from(negative && self.rest.add(n).is_ok_and(lifts))
            }
        }
    }

    /// Whether `0 <= rest < n`, after which these are the true quotient and remainder.
    fn is_exact(&self, n: &Poly, x: &Poly) -> bool {
        let room = n.sub(&self.rest).and_then(|room| room.plus(-1));
        self.rest.is_zero()
            || room.is_ok_and(|room| proves_nonnegative(&room, &[x, n]))
                && proves_nonnegative(&self.rest, &[x, n])
    }
}

/// `x // n => q` and `x % n => x - q*n` if the bounds of `x - q*n` lie in `range(n)`, where each
/// coefficient of `q` is that of `x` over a constant `n`: `(65*i + j) // 64 => i` if `i + j < 64`.
fn pinned(x: &Poly, n: &Poly) -> Option<Split> {
    let size = n.as_constant().filter(|size| *size > 0)?;
    [0, 1].into_iter().find_map(|reduce| {
        let part = |term: &Term| Term {
            factors: term.factors.clone(),
            coefficient: reduce * (term.coefficient / size),
        };
        let whole = Poly::sum(x.terms().iter().map(part).collect()).ok()?;
        let bounds = x.sub(&whole.mul(n).ok()?).ok()?.bounds();
        let carry = bounds.low()?.div_euclid(size);
        bounds
            .high()
            .filter(|high| high.div_euclid(size) == carry)?;
        let quotient = whole.plus(carry).ok()?;
        let rest = x.sub(&quotient.mul(n).ok()?).ok()?;
        Some(Split { quotient, rest })
    })
}

/// Proper factors of `n` that also divide a stride in `x`.
fn common_factors(x: &Poly, n: &Poly) -> Vec<Poly> {
    let mut terms = vec![n.content()];
    for term in x.terms().iter().filter(|term| !term.factors.is_empty()) {
        for known in 0..terms.len() {
            let common = terms[known].gcd(term);
            if !terms.contains(&common) && terms.len() < CANDIDATES {
                terms.push(common);
            }
        }
    }
    let mut factors: Vec<Poly> = terms.into_iter().map(Poly::from).collect();
    if n.as_term().is_none() {
        let strides = x.by_var_part().into_iter().map(|(_, stride)| stride);
        let extents = x.leaves().filter_map(Atom::extent).cloned();
        for sum in strides
            .chain(extents)
            .filter(|sum| sum.terms().len() > 1)
            .take(CANDIDATES)
        {
            let content = sum.content();
            let foreign = content.over(&content.gcd(&n.content()));
            for unwanted in foreign.into_iter().chain([content]) {
                let factor = sum.over(&unwanted.into());
                factors.extend(factor.filter(|g| !factors.contains(g) && n.over(g).is_some()));
            }
        }
    }
    factors.retain(|factor| factor != n && factor.as_constant() != Some(1));
    factors
}

/// Whether its bounds show that a kernel can compute it in 64 bits.
fn fits(x: &Poly) -> bool {
    let bounds = x.bounds();
    bounds.low().is_some() && bounds.high().is_some()
}

#[derive(Default)]
struct Rules {
    steps: u32,
    nesting: u32,
}

impl Rules {
    fn attempt(&mut self, rule: impl FnOnce(&mut Self) -> Option<Poly>) -> Option<Poly> {
        if self.steps == STEPS || self.nesting == NESTING {
            return None;
        }
        self.steps += 1;
        self.nesting += 1;
        let result = rule(self);
        self.nesting -= 1;
        result
    }

    fn floordiv(&mut self, x: &Poly, n: &Poly) -> Option<Poly> {
        self.divide(Op::FloorDiv, x, n).ok()
    }

    fn modulo(&mut self, x: &Poly, n: &Poly) -> Option<Poly> {
        self.divide(Op::Mod, x, n).ok()
    }

    fn divide(&mut self, op: Op, x: &Poly, n: &Poly) -> Result<Poly> {
        if n.is_zero() {
            return Err(Error::DivisionByZero);
        }
        if let Some((x, n)) = x.as_constant().zip(n.as_constant()) {
            return op.compute(x, n).map(Poly::from);
        }
        match self.attempt(|rules| rules.division(op, x, n)) {
            Some(simplified) => Ok(simplified),
            None => Ok(Atom::binary(op, x.clone(), n.clone())?.into()),
        }
    }

    /// `(q*n + r) // n => q + r // n` and `(q*n + r) % n => r % n`, then the rules for `r`.
    /// `r // n => 0` and `r % n => r` if `0 <= r < n`.
    fn division(&mut self, op: Op, x: &Poly, n: &Poly) -> Option<Poly> {
        let pick = |split: Split| {
            if op == Op::Mod {
                split.rest
            } else {
                split.quotient
            }
        };
        if let Some(n) = decided_maximum(n, &[x, n]) {
            return self.divide(op, x, &n).ok();
        }
        let positive = proves_nonnegative(n, &[x, n]);
        if !positive && proves_nonnegative(&n.neg().ok()?, &[x, n]) {
            return self.negative_divisor(op, x, n);
        }
        let split = Split::new(x, n).ok()?;
        if split.is_exact(n, x) {
            return Some(self.recombine(pick(split)));
        }
        let r = &split.rest;
        let simpler = (pinned(r, n).map(pick))
            .or_else(|| self.common_factor(op, r, n))
            .or_else(|| match op {
                Op::Mod => self.mod_of_mod(r, n),
                _ => self
                    .div_of_mod(r, n)
                    .or_else(|| positive.then(|| self.div_of_div(r, n))?),
            });
        let part = match simpler {
            Some(part) => part,
            None => Atom::binary(op, r.clone(), n.clone()).ok()?.into(),
        };
        Some(self.recombine(if op == Op::Mod {
            part
        } else {
            part.add(&split.quotient).ok()?
        }))
    }

    /// `x // n => -x // -n` and `x % n => -(-x % -n)` if `n < 0`.
    fn negative_divisor(&mut self, op: Op, x: &Poly, n: &Poly) -> Option<Poly> {
        let flipped = self.divide(op, &x.neg().ok()?, &n.neg().ok()?).ok()?;
        if op == Op::Mod {
            flipped.neg().ok()
        } else {
            Some(flipped)
        }
    }

    /// `(g*a + r) // (g*b) => a // b` and `(g*a + r) % (g*b) => g*(a % b) + r`
    /// if `r == 0`, or `0 <= r < g` and `b > 0`.
    fn common_factor(&mut self, op: Op, x: &Poly, n: &Poly) -> Option<Poly> {
        common_factors(x, n).iter().find_map(|g| {
            let split = Split::new(x, g).ok().filter(|split| split.is_exact(g, x))?;
            let b = n
                .over(g)
                .filter(|b| split.rest.is_zero() || proves_nonnegative(b, &[x, n]))?;
            let part = self.divide(op, &split.quotient, &b).ok()?;
            if op == Op::Mod {
                split.rest.add_product(g, &part).ok()
            } else {
                Some(part)
            }
        })
    }

    /// `(k*(y % m) + w) % n => (k*y + w) % n` if `n` divides `k*m`, and `k*y` cannot overflow.
    fn mod_of_mod(&mut self, x: &Poly, n: &Poly) -> Option<Poly> {
        x.atoms().find_map(|inner| {
            let (y, m) = inner.operands(Op::Mod)?;
            let k = x.cofactor(inner);
            k.mul(m).ok()?.over(n)?;
            let unwrapped = x.add_product(&k, &y.sub(&inner.into()).ok()?).ok()?;
            if !matches!(k.as_constant(), Some(-1 | 1)) && !fits(&unwrapped) {
                return None;
            }
            let unwrapped = self.recombine(unwrapped);
            self.modulo(&unwrapped, n)
        })
    }

    /// `(y % (n*b)) // n => (y // n) % b` if `b > 0`.
    fn div_of_mod(&mut self, x: &Poly, n: &Poly) -> Option<Poly> {
        let (y, m) = x.as_atom()?.operands(Op::Mod)?;
        let b = m.over(n).filter(|b| proves_nonnegative(b, &[x, n]))?;
        let quotient = self.floordiv(y, n)?;
        self.modulo(&quotient, &b)
    }

    /// `(y // a + w) // n => (y + a*w) // (a*n)` if `n > 0`, and there is one way to read it so.
    /// A quotient of sizes is left alone beside a var.
    fn div_of_div(&mut self, x: &Poly, n: &Poly) -> Option<Poly> {
        let moving = x.has_var();
        let mut quotients = (x.terms().iter())
            .filter(|term| term.coefficient == 1)
            .filter_map(Term::single_factor)
            .filter(|atom| atom.has_var() == moving && atom.operands(Op::FloorDiv).is_some());
        let inner = quotients.next().filter(|_| quotients.next().is_none())?;
        let (y, a) = inner.division()?;
        let w = x.sub(&inner.into()).ok()?;
        let scaled = self.recombine(y.add_product(a, &w).ok()?);
        // Scaling the digits of a transposed position, over and over, outgrows every tensor.
        let digits = w
            .atoms()
            .any(|atom| atom.has_var() && atom.division().is_some());
        if !fits(&scaled) && (digits || fits(x) && fits(y)) {
            return None;
        }
        self.floordiv(&scaled, &a.mul(n).ok()?)
    }

    fn recombine(&mut self, mut sum: Poly) -> Poly {
        while let Some(decided) = decided_maximum(&sum, &[&sum]) {
            sum = decided;
        }
        while sum.terms().len() > 1 && sum.atoms().any(|atom| atom.operands(Op::Mod).is_some()) {
            match self.attempt(|rules| rules.join_any_digits(&sum)) {
                Some(joined) => sum = joined,
                None => break,
            }
        }
        sum
    }

    /// Finds `k*(n*high + low)` in a sum, where `low` is a remainder by `n`, and joins the two.
    fn join_any_digits(&mut self, sum: &Poly) -> Option<Poly> {
        let digits = sum.cofactors(|atom| atom.division().is_some());
        digits.iter().find_map(|&(ref k, low)| {
            let (_, n) = low.operands(Op::Mod)?;
            let wanted = k.mul(n).ok()?;
            let first = digits.partition_point(|(weight, _)| *weight < wanted);
            let mut above = digits[first..]
                .iter()
                .take_while(|(weight, _)| *weight == wanted);
            above.find_map(|&(_, high)| {
                let joined = self.attempt(|rules| rules.join_digits(high, low))?;
                let apart = Poly::from(low).add_product(n, &high.into()).ok()?;
                sum.add_product(k, &joined.sub(&apart).ok()?).ok()
            })
        })
    }

    /// `n*high + low` without `low`, which is `x % n`.
    fn join_digits(&mut self, high: &Atom, low: &Atom) -> Option<Poly> {
        let (x, n) = low.division()?;
        // `n*(z % b) + x % n => (n*z + x % n) % (n*b)` if `b > 0`, where the two then join.
        if let Some((z, b)) = high.operands(Op::Mod) {
            let inner = self.recombine(Poly::from(low).add_product(n, z).ok()?);
            if !inner.holds(low) && proves_nonnegative(b, &[x, z, n, b]) {
                return self.modulo(&inner, &n.mul(b).ok()?);
            }
        }
        // `n*high + x % n => x - n*w` if `x // n == high + w`.
        let w = self.floordiv(x, n)?.sub(&high.into()).ok()?;
        if !w.holds(high) {
            return x.sub(&n.mul(&w).ok()?).ok();
        }
        // `n*(y // n) + low => y - w` if `y % n == low + w`.
        let (y, _) = high
            .operands(Op::FloorDiv)
            .filter(|(_, divisor)| *divisor == n)?;
        let w = self.modulo(y, n)?.sub(&low.into()).ok()?;
        y.sub(&w).ok().filter(|_| !w.holds(low))
    }
}
