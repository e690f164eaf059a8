//! Proofs of inequalities. Atoms are replaced by their bounds one at a time, from the outside in,
//! until integer bounds settle the sign. `false` means only that no proof was found.

use super::atom::{Atom, Kind, Op};
use super::error::Result;
use super::poly::Poly;

/// Goals that one proof may visit. This also bounds its recursion.
const STEPS: u32 = 200;

pub fn proves_le(a: &Poly, b: &Poly) -> bool {
    b.sub(a).is_ok_and(|gap| proves_nonnegative(&gap, &[a, b]))
}

/// Whether `0 <= goal` wherever every var in `context` has a value.
pub fn proves_nonnegative(goal: &Poly, context: &[&Poly]) -> bool {
    settled(goal).unwrap_or_else(|| Prover::new(context).nonnegative(goal))
}

/// The answer, where integer bounds give it.
fn settled(goal: &Poly) -> Option<bool> {
    let bounds = goal.bounds();
    if bounds.is_nonnegative() {
        return Some(true);
    }
    let has_exact_bounds = |atom: &Atom| atom.extent().and_then(Poly::as_constant).is_some();
    let linear = goal.terms().iter().all(|term| term.factors.len() <= 1);
    (bounds.is_negative() || linear && goal.atoms().all(has_exact_bounds)).then_some(false)
}

struct Prover<'a> {
    /// Extents of vars in use, and so at least 1, whose own bounds do not say so.
    occupied: Vec<&'a Poly>,
    steps_left: u32,
}

impl<'a> Prover<'a> {
    fn new(context: &[&'a Poly]) -> Self {
        let mut occupied = Vec::new();
        for extent in context
            .iter()
            .flat_map(|poly| poly.leaves())
            .filter_map(Atom::extent)
        {
            if extent.bounds().low() < Some(1) && !occupied.contains(&extent) {
                occupied.push(extent);
            }
        }
        Self {
            occupied,
            steps_left: STEPS,
        }
    }

    fn nonnegative(&mut self, goal: &Poly) -> bool {
        if let Some(answer) = settled(goal) {
            return answer;
        }
        if self.steps_left == 0 {
            return false;
        }
        self.steps_left -= 1;
        let exceeds = |extent: &&Poly| {
            goal.sub(extent)
                .is_ok_and(|gap| gap.bounds().low() >= Some(-1))
        };
        if self.occupied.iter().any(exceeds) {
            return true;
        }
        // The bounds of an atom hold only atoms that come later in this order.
        let outermost = goal
            .atoms()
            .max_by_key(|atom| (atom.has_var(), atom.depth()));
        outermost.is_some_and(|atom| {
            self.by_structure(goal, atom) == Some(true) || self.by_integer_bounds(goal, atom)
        })
    }

    fn holds(&mut self, goal: Result<Poly>) -> bool {
        goal.is_ok_and(|goal| self.nonnegative(&goal))
    }

    /// With `goal == slope * atom + rest`, the goal is least at one end of the atom's range.
    fn by_structure(&mut self, goal: &Poly, atom: &Atom) -> Option<bool> {
        if matches!(atom.kind(), Kind::Symbol { .. }) {
            return None;
        }
        let slope = goal.cofactor(atom);
        let rest = goal.add_product(&slope.neg().ok()?, &atom.into()).ok()?;
        let rises = self.nonnegative(&slope);
        let falls = !rises && self.holds(slope.neg());
        let at = |this: &mut Self, value: &Poly| this.holds(rest.add_product(&slope, value));
        let below = |this: &mut Self, end: &Poly| {
            (falls || at(this, &Poly::default()))
                && (rises || end.plus(-1).is_ok_and(|last| at(this, &last)))
        };
        Some(match atom.kind() {
            Kind::Symbol { .. } => false,
            Kind::Var { extent, .. } => below(self, extent),
            Kind::Binary(Op::Mod, x, n) => {
                self.nonnegative(n)
                    && (below(self, n) || falls && self.nonnegative(x) && at(self, x))
            }
            // x - n + 1 <= n * (x // n) <= x, and an integer goal is not negative if n * goal > -n.
            Kind::Binary(Op::FloorDiv, x, n) => {
                let slack = n.plus(-1).ok()?;
                let scaled = slack.add_product(n, &rest).ok()?;
                let least = x.sub(&slack).ok()?;
                self.nonnegative(n)
                    && ((falls || self.holds(scaled.add_product(&slope, &least)))
                        && (rises || self.holds(scaled.add_product(&slope, x)))
                        || rises && self.nonnegative(x) && at(self, &Poly::default())
                        || falls && self.nonnegative(x) && at(self, x))
            }
            Kind::Binary(Op::Min, a, b) if falls => at(self, a) || at(self, b),
            Kind::Binary(Op::Max, a, b) if rises => at(self, a) || at(self, b),
            Kind::Binary(Op::Min | Op::Max, a, b) => at(self, a) && at(self, b),
        })
    }

    /// With `goal == q * distance + r`, where the distance from a bound is not negative.
    fn by_integer_bounds(&mut self, goal: &Poly, atom: &Atom) -> bool {
        if atom.extent().is_some() {
            return false;
        }
        let value = Poly::from(atom);
        let from_low = self.low(atom).and_then(|low| value.sub(&low.into()).ok());
        let to_high = atom
            .bounds()
            .high()
            .and_then(|high| Poly::from(high).sub(&value).ok());
        [from_low, to_high].iter().flatten().any(|distance| {
            goal.long_division(distance)
                .is_ok_and(|(q, r)| self.nonnegative(&q) && self.nonnegative(&r))
        })
    }

    /// The least value of an atom, given the extents that are at least 1.
    fn low(&self, atom: &Atom) -> Option<i64> {
        let implied = |extent: &&Poly| match extent.terms() {
            [product] if product.factors.contains(atom) && atom.bounds().is_nonnegative() => {
                Some(1)
            }
            [term, rest @ ..]
                if term.single_factor() == Some(atom)
                    && term.coefficient > 0
                    && rest.iter().all(|term| term.factors.is_empty()) =>
            {
                extent
                    .constant_term()
                    .checked_neg()?
                    .div_euclid(term.coefficient)
                    .checked_add(1)
            }
            _ => None,
        };
        self.occupied
            .iter()
            .filter_map(implied)
            .max()
            .max(atom.bounds().low())
    }
}
