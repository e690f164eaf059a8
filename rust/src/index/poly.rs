//! Polynomials with integer coefficients over atoms. Nothing here looks inside an atom.

use std::cmp::Ordering;

use rustc_hash::FxHashMap;
use smallvec::{SmallVec, smallvec};

use super::atom::Atom;
use super::error::{Error, MAX_DEGREE, MAX_SIZE, MAX_TERMS, Result};
use super::interval::Interval;

/// Sorted, with a power written as repeats. Those that hold a var come first.
pub type Factors = SmallVec<[Atom; 2]>;

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Term {
    pub factors: Factors,
    pub coefficient: i64,
}

/// Terms with distinct factors and no zero coefficient, highest degree first.
#[derive(Clone, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Poly(Vec<Term>);

/// A graded order, which multiplication preserves, so that long division ends.
fn monomial_order(a: &Term, b: &Term) -> Ordering {
    b.factors
        .len()
        .cmp(&a.factors.len())
        .then_with(|| a.factors.cmp(&b.factors))
}

fn gcd(a: u64, b: u64) -> u64 {
    if b == 0 { a } else { gcd(b, a % b) }
}

impl Term {
    pub fn constant(coefficient: i64) -> Self {
        Self {
            factors: Factors::new(),
            coefficient,
        }
    }

    pub fn mul(&self, other: &Term) -> Result<Term> {
        let coefficient = self
            .coefficient
            .checked_mul(other.coefficient)
            .ok_or(Error::Overflow)?;
        let mut factors: Factors = self.factors.iter().chain(&other.factors).cloned().collect();
        if factors.len() > MAX_DEGREE {
            return Err(Error::TooLarge);
        }
        factors.sort();
        Ok(Term {
            factors,
            coefficient,
        })
    }

    /// The exact quotient, if there is one.
    pub fn over(&self, divisor: &Term) -> Option<Term> {
        if self.coefficient.checked_rem(divisor.coefficient)? != 0 {
            return None;
        }
        let mut wanted = divisor.factors.iter().peekable();
        let kept = self
            .factors
            .iter()
            .filter(|factor| wanted.next_if_eq(factor).is_none());
        let factors = kept.cloned().collect();
        let coefficient = self.coefficient / divisor.coefficient;
        wanted.peek().is_none().then_some(Term {
            factors,
            coefficient,
        })
    }

    fn without(&self, atom: &Atom) -> Option<Term> {
        let at = self.factors.iter().position(|factor| factor == atom)?;
        let mut term = self.clone();
        term.factors.remove(at);
        Some(term)
    }

    pub fn gcd(&self, other: &Term) -> Term {
        let mut unmatched = other.factors.clone();
        let mut factors = self.factors.clone();
        factors.retain(|factor| {
            unmatched
                .iter()
                .position(|f| f == factor)
                .map(|at| unmatched.remove(at))
                .is_some()
        });
        let common = gcd(
            self.coefficient.unsigned_abs(),
            other.coefficient.unsigned_abs(),
        );
        Term {
            factors,
            coefficient: common.try_into().unwrap_or(1),
        }
    }

    /// The atom, if the term is an integer times one atom.
    pub fn single_factor(&self) -> Option<&Atom> {
        match self.factors.as_slice() {
            [atom] => Some(atom),
            _ => None,
        }
    }
}

impl From<i64> for Poly {
    fn from(value: i64) -> Self {
        Term::constant(value).into()
    }
}

impl From<Term> for Poly {
    fn from(term: Term) -> Self {
        Self(if term.coefficient == 0 {
            Vec::new()
        } else {
            vec![term]
        })
    }
}

impl From<Atom> for Poly {
    fn from(atom: Atom) -> Self {
        Term {
            factors: smallvec![atom],
            coefficient: 1,
        }
        .into()
    }
}

impl From<&Atom> for Poly {
    fn from(atom: &Atom) -> Self {
        atom.clone().into()
    }
}

impl Poly {
    /// The sum of terms in any order.
    pub fn sum(mut terms: Vec<Term>) -> Result<Self> {
        terms.sort_by(monomial_order);
        let mut overflow = false;
        terms.dedup_by(|next, kept| {
            let alike = next.factors == kept.factors;
            if alike {
                let (total, wrapped) = kept.coefficient.overflowing_add(next.coefficient);
                kept.coefficient = total;
                overflow |= wrapped;
            }
            alike
        });
        terms.retain(|term| term.coefficient != 0);
        if overflow {
            Err(Error::Overflow)
        } else if terms.len() > MAX_TERMS {
            Err(Error::TooLarge)
        } else {
            Ok(Self(terms))
        }
    }

    pub fn within_limits(self) -> Result<Self> {
        if self.size() > MAX_SIZE {
            Err(Error::TooLarge)
        } else {
            Ok(self)
        }
    }

    pub fn terms(&self) -> &[Term] {
        &self.0
    }

    pub fn into_terms(self) -> Vec<Term> {
        self.0
    }

    /// The factors of every term, with repeats.
    pub fn atoms(&self) -> impl Iterator<Item = &Atom> + Clone {
        self.0.iter().flat_map(|term| &term.factors)
    }

    /// The vars and symbols at any depth, with repeats.
    pub fn leaves(&self) -> impl Iterator<Item = &Atom> {
        self.atoms().flat_map(Atom::leaves)
    }

    pub fn holds(&self, atom: &Atom) -> bool {
        self.atoms().any(|own| own == atom)
    }

    pub fn has_var(&self) -> bool {
        self.atoms().any(Atom::has_var)
    }

    pub fn depth(&self) -> u32 {
        self.atoms().map(Atom::depth).max().unwrap_or(0)
    }

    pub fn size(&self) -> u64 {
        self.0.len() as u64 + self.atoms().map(Atom::size).sum::<u64>()
    }

    pub fn bounds(&self) -> Interval {
        let of_term = |term: &Term| {
            let factors = term.factors.iter().map(Atom::bounds);
            factors.fold(Interval::point(term.coefficient), Interval::mul)
        };
        self.0
            .iter()
            .map(of_term)
            .fold(Interval::point(0), Interval::add)
    }

    pub fn is_zero(&self) -> bool {
        self.0.is_empty()
    }

    pub fn constant_term(&self) -> i64 {
        self.0
            .last()
            .filter(|term| term.factors.is_empty())
            .map_or(0, |term| term.coefficient)
    }

    pub fn as_constant(&self) -> Option<i64> {
        self.0
            .first()
            .is_none_or(|term| term.factors.is_empty())
            .then(|| self.constant_term())
    }

    pub fn as_term(&self) -> Option<&Term> {
        self.0.first().filter(|_| self.0.len() == 1)
    }

    pub fn as_atom(&self) -> Option<&Atom> {
        self.as_term()
            .filter(|term| term.coefficient == 1)?
            .single_factor()
    }

    pub fn add(&self, other: &Poly) -> Result<Poly> {
        Self::sum([self.terms(), other.terms()].concat())
    }

    pub fn sub(&self, other: &Poly) -> Result<Poly> {
        let mut terms = Vec::with_capacity(self.0.len() + other.0.len());
        terms.extend_from_slice(&self.0);
        for term in &other.0 {
            terms.push(term.mul(&Term::constant(-1))?);
        }
        Self::sum(terms)
    }

    pub fn neg(&self) -> Result<Poly> {
        Poly::default().sub(self)
    }

    pub fn plus(&self, constant: i64) -> Result<Poly> {
        Self::sum([self.terms(), &[Term::constant(constant)]].concat())
    }

    pub fn mul(&self, other: &Poly) -> Result<Poly> {
        Poly::default().add_product(self, other)
    }

    /// `self + a * b`.
    pub fn add_product(&self, a: &Poly, b: &Poly) -> Result<Poly> {
        let mut terms = self.0.clone();
        push_product(&mut terms, a, b)?;
        Self::sum(terms)
    }

    /// The `k` with `self == k * atom + (terms without atom)`.
    pub fn cofactor(&self, atom: &Atom) -> Poly {
        Self(
            self.0
                .iter()
                .filter_map(|term| term.without(atom))
                .collect(),
        )
    }

    /// The cofactor of each chosen atom, sorted by cofactor.
    pub fn cofactors(&self, chosen: impl Fn(&Atom) -> bool) -> Vec<(Poly, &Atom)> {
        let mut found: FxHashMap<&Atom, Poly> = FxHashMap::default();
        for term in &self.0 {
            for power in term
                .factors
                .chunk_by(Atom::eq)
                .filter(|power| chosen(&power[0]))
            {
                found
                    .entry(&power[0])
                    .or_default()
                    .0
                    .extend(term.without(&power[0]));
            }
        }
        let mut pairs: Vec<_> = found.into_iter().map(|(atom, k)| (k, atom)).collect();
        pairs.sort();
        pairs
    }

    /// The greatest term that divides every term.
    pub fn content(&self) -> Term {
        let first = self.0.first().cloned().unwrap_or(Term::constant(1));
        self.0.iter().fold(first, |common, term| common.gcd(term))
    }

    /// `(q, r)` with `self == q * divisor + r`, where no term of `r` is a multiple of the
    /// divisor's first term.
    pub fn long_division(&self, divisor: &Poly) -> Result<(Poly, Poly)> {
        let lead = divisor.0.first().ok_or(Error::DivisionByZero)?;
        let (mut quotient, mut rest) = (Vec::new(), self.clone());
        if divisor.0.len() == 1 {
            rest.0
                .retain(|term| term.over(lead).map(|part| quotient.push(part)).is_none());
            return Ok((Self(quotient), rest));
        }
        let negated = divisor.neg()?;
        while let Some(part) = rest.0.iter().find_map(|term| term.over(lead)) {
            if quotient.len() == MAX_TERMS {
                return Err(Error::TooLarge);
            }
            rest = rest.add_product(&negated, &part.clone().into())?;
            quotient.push(part);
        }
        Ok((Self::sum(quotient)?, rest))
    }

    /// The exact quotient, if there is one.
    pub fn over(&self, divisor: &Poly) -> Option<Poly> {
        let (quotient, rest) = self.long_division(divisor).ok()?;
        rest.is_zero().then_some(quotient)
    }

    /// Pairs of a monomial over the atoms that hold vars, and its var-free multiplier.
    pub fn by_var_part(&self) -> Vec<(Poly, Poly)> {
        let mut groups: Vec<(Poly, Poly)> = Vec::new();
        for term in &self.0 {
            let (moving, fixed) = term.factors.iter().cloned().partition(Atom::has_var);
            let moving = Poly::from(Term {
                factors: moving,
                coefficient: 1,
            });
            let fixed = Term {
                factors: fixed,
                coefficient: term.coefficient,
            };
            match groups.iter_mut().find(|(known, _)| *known == moving) {
                Some((_, multiplier)) => multiplier.0.push(fixed),
                None => groups.push((moving, fixed.into())),
            }
        }
        groups
    }
}

/// Appends the terms of `a * b` to a sum in the making.
pub fn push_product(terms: &mut Vec<Term>, a: &Poly, b: &Poly) -> Result<()> {
    if terms.len() + a.0.len() * b.0.len() > 16 * MAX_TERMS {
        return Err(Error::TooLarge);
    }
    for left in &a.0 {
        for right in &b.0 {
            terms.push(left.mul(right)?);
        }
    }
    Ok(())
}
