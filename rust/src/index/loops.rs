//! Joining and splitting loops, so that their indices need few loops and few divisions.

use rustc_hash::FxHashSet;

use super::atom::{Atom, Kind, Op};
use super::error::{Error, Result};
use super::poly::Poly;
use super::prove::proves_nonnegative;
use super::rules;
use super::substitute::Substitution;

/// Loops in one nest. Each trial rewrites every index, so the work grows faster than the nest.
const MAX_LOOPS: usize = 256;

pub struct Nest {
    /// Outermost first.
    pub loops: Vec<Atom>,
    /// The given vars, in terms of `loops`.
    pub originals: Vec<Poly>,
    indices: Vec<Poly>,
    taken: FxHashSet<String>,
}

/// The distinct quotients and remainders that vary with a loop, innermost first.
fn divisions(indices: &[Poly]) -> Vec<&Atom> {
    fn visit<'a>(index: &'a Poly, seen: &mut FxHashSet<&'a Atom>, found: &mut Vec<&'a Atom>) {
        for atom in index.atoms().filter(|atom| atom.has_var()) {
            let Kind::Binary(_, a, b) = atom.kind() else {
                continue;
            };
            if seen.insert(atom) {
                visit(a, seen, found);
                visit(b, seen, found);
                found.extend(atom.division().map(|_| atom));
            }
        }
    }
    let (mut seen, mut found) = (FxHashSet::default(), Vec::new());
    for index in indices {
        visit(index, &mut seen, &mut found);
    }
    found
}

fn rewritten(indices: &[Poly], change: &mut Substitution) -> Option<Vec<Poly>> {
    indices
        .iter()
        .map(|index| change.apply(index).ok())
        .collect()
}

impl Nest {
    pub fn new(loops: Vec<Atom>, indices: Vec<Poly>) -> Result<Self> {
        if loops.len() > MAX_LOOPS {
            return Err(Error::Invalid(format!(
                "a nest has more than {MAX_LOOPS} loops"
            )));
        }
        if let Some(at) = (0..loops.len()).find(|&at| loops[..at].contains(&loops[at])) {
            return Err(Error::Invalid(format!("loop {} is given twice", loops[at])));
        }
        let leaves = || loops.iter().chain(indices.iter().flat_map(Poly::leaves));
        let sizes = leaves().filter_map(Atom::extent).flat_map(Poly::leaves);
        let names: FxHashSet<&str> = leaves().chain(sizes).filter_map(Atom::name).collect();
        let taken = names.into_iter().map(String::from).collect();
        Ok(Self {
            originals: loops.iter().map(Poly::from).collect(),
            loops,
            indices,
            taken,
        })
    }

    /// Names derive from the loops they replace, so nests with different names keep them apart.
    fn fresh(&self, mut name: String, extent: Poly) -> Option<Atom> {
        while self.taken.contains(&name) {
            name.push('_');
        }
        Atom::var(&name, extent).ok()
    }

    fn replace(
        &mut self,
        old: std::ops::Range<usize>,
        new: &[Atom],
        indices: Vec<Poly>,
        change: &mut Substitution,
    ) -> Option<()> {
        self.originals = rewritten(&self.originals, change)?;
        self.indices = indices;
        self.taken.extend(new.iter().map(Atom::to_string));
        self.loops.splice(old, new.iter().cloned());
        Some(())
    }

    pub fn merge(mut self) -> Result<Self> {
        let is_single = |var: &Atom| var.extent().and_then(Poly::as_constant) == Some(1);
        let singles = self.loops.iter().filter(|var| is_single(var));
        let mut zero = Substitution::new(singles.map(|var| (var.clone(), Poly::default())));
        for index in self.indices.iter_mut().chain(&mut self.originals) {
            *index = zero.apply(index)?;
        }
        self.loops.retain(|var| !is_single(var));
        while (1..self.loops.len())
            .rev()
            .any(|inner| self.join(inner).is_some())
        {}
        Ok(self)
    }

    /// Joins a loop to the one outside it, unless an index would gain a division.
    fn join(&mut self, at: usize) -> Option<()> {
        let (outer, inner) = (&self.loops[at - 1], &self.loops[at]);
        let width = inner.extent()?;
        let joined = self.fresh(format!("{outer}_{inner}"), outer.extent()?.mul(width).ok()?)?;
        // An empty loop has no positions to divide up.
        let part = |op| match width.is_zero() {
            true => Some(Poly::default()),
            false => rules::apply(op, &(&joined).into(), width).ok(),
        };
        let mut change = Substitution::new([
            (outer.clone(), part(Op::FloorDiv)?),
            (inner.clone(), part(Op::Mod)?),
        ]);
        let cost = |index: &Poly| divisions(std::slice::from_ref(index)).len();
        let no_worse = |old: &Poly| change.apply(old).ok().filter(|new| cost(new) <= cost(old));
        let indices = self.indices.iter().map(no_worse).collect::<Option<_>>()?;
        self.replace(at - 1..at + 1, &[joined], indices, &mut change)
    }

    pub fn split(mut self) -> Self {
        while (0..self.loops.len()).any(|at| {
            self.widths(at)
                .iter()
                .any(|width| self.cut(at, width).is_some())
        }) {}
        self
    }

    /// For each division of a multiple of the loop, the steps after which it has gained a whole
    /// number of divisors.
    fn widths(&self, at: usize) -> Vec<Poly> {
        let mut widths = Vec::new();
        for (x, n) in divisions(&self.indices)
            .into_iter()
            .filter_map(Atom::division)
        {
            let stride = x.cofactor(&self.loops[at]);
            if stride.is_zero() || n.has_var() {
                continue;
            }
            let common = stride.content().gcd(&n.content());
            let exact = n.over(&stride).filter(|_| stride.as_term().is_none());
            let width = exact.or_else(|| n.over(&common.into()));
            widths.extend(width.filter(|width| !widths.contains(width)));
        }
        widths
    }

    /// Splits a loop in two, the inner of the given width, if that removes a division.
    fn cut(&mut self, at: usize, width: &Poly) -> Option<()> {
        let var = &self.loops[at];
        let count = var.extent()?.over(width)?;
        let whole = [&count, width]
            .iter()
            .any(|extent| extent.as_constant() == Some(1));
        if whole || !proves_nonnegative(width, &[&var.into()]) {
            return None;
        }
        let outer = self.fresh(format!("{var}_0"), count)?;
        let inner = self.fresh(format!("{var}_1"), width.clone())?;
        let position = Poly::from(&inner)
            .add_product(width, &(&outer).into())
            .ok()?;
        let mut change = Substitution::new([(var.clone(), position)]);
        let indices = rewritten(&self.indices, &mut change)?;
        if divisions(&indices).len() >= divisions(&self.indices).len() {
            return None;
        }
        self.replace(at..at + 1, &[outer, inner], indices, &mut change)
    }
}
