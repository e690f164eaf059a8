//! Replacing vars and symbols, and simplifying what that changes.

use rustc_hash::FxHashMap;

use super::atom::{Atom, Kind};
use super::error::Result;
use super::poly::{Poly, Term, push_product};
use super::rules;

/// What each atom becomes: the given vars and symbols, then every atom met, so that a shared one
/// is rewritten once.
pub struct Substitution(FxHashMap<Atom, Poly>);

impl Substitution {
    pub fn new(pairs: impl IntoIterator<Item = (Atom, Poly)>) -> Self {
        Self(pairs.into_iter().collect())
    }

    pub fn apply(&mut self, index: &Poly) -> Result<Poly> {
        let mut changed = false;
        for atom in index.atoms() {
            if !self.0.contains_key(atom) {
                let image = self.image(atom)?;
                self.0.insert(atom.clone(), image);
            }
            changed |= self.0[atom].as_atom() != Some(atom);
        }
        if !changed {
            return Ok(index.clone());
        }
        let mut terms = Vec::new();
        for term in index.terms() {
            let Some((last, others)) = term.factors.split_last() else {
                terms.push(term.clone());
                continue;
            };
            let mut product = Poly::from(Term::constant(term.coefficient));
            for factor in others {
                product = product.mul(&self.0[factor])?;
            }
            push_product(&mut terms, &product, &self.0[last])?;
        }
        Ok(rules::recombine(Poly::sum(terms)?))
    }

    fn image(&mut self, atom: &Atom) -> Result<Poly> {
        match atom.kind() {
            Kind::Var { name, extent } if extent.as_constant().is_none() => {
                Ok(Atom::var(name, self.apply(extent)?)?.into())
            }
            Kind::Var { .. } | Kind::Symbol { .. } => Ok(atom.into()),
            Kind::Binary(op, a, b) => {
                let (new_a, new_b) = (self.apply(a)?, self.apply(b)?);
                if new_a == *a && new_b == *b {
                    Ok(atom.into())
                } else {
                    rules::apply(*op, &new_a, &new_b)
                }
            }
        }
    }
}
