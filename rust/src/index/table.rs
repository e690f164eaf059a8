//! An expression as plain rows, for pickling. A shared atom is written once, and no rule is
//! applied on the way back, so the result equals the original.

use rustc_hash::FxHashMap;

use super::atom::{Atom, Kind, Op};
use super::error::{Error, MAX_DEGREE, Result};
use super::poly::{Factors, Poly, Term};

/// Terms, each a coefficient and the rows of its factors.
type Sum = Vec<(i64, Vec<usize>)>;
/// An atom's kind, name, bounds and operands. It refers only to earlier rows.
type Row = (String, String, Option<i64>, Option<i64>, Vec<Sum>);
pub type Table = (Vec<Row>, Sum);

#[derive(Default)]
struct Writer<'a> {
    rows: Vec<Row>,
    written: FxHashMap<&'a Atom, usize>,
}

impl<'a> Writer<'a> {
    fn sum(&mut self, sum: &'a Poly) -> Sum {
        let mut rows = |factors: &'a Factors| factors.iter().map(|atom| self.row(atom)).collect();
        sum.terms()
            .iter()
            .map(|term| (term.coefficient, rows(&term.factors)))
            .collect()
    }

    fn row(&mut self, atom: &'a Atom) -> usize {
        if let Some(&row) = self.written.get(atom) {
            return row;
        }
        let (low, high, operands) = match atom.kind() {
            Kind::Var { extent, .. } => (None, None, vec![self.sum(extent)]),
            Kind::Symbol { bounds, .. } => (bounds.low(), bounds.high(), Vec::new()),
            Kind::Binary(_, a, b) => (None, None, vec![self.sum(a), self.sum(b)]),
        };
        let name = atom.name().unwrap_or_default();
        self.written.insert(atom, self.rows.len());
        self.rows
            .push((atom.kind().label().into(), name.into(), low, high, operands));
        self.rows.len() - 1
    }
}

pub fn flatten(index: &Poly) -> Table {
    let mut writer = Writer::default();
    let sum = writer.sum(index);
    (writer.rows, sum)
}

fn damaged() -> Error {
    Error::Invalid("a pickled index is damaged".into())
}

fn read(sum: &Sum, atoms: &[Atom]) -> Result<Poly> {
    let term = |&(coefficient, ref rows): &(i64, Vec<usize>)| {
        let mut factors: Factors = rows
            .iter()
            .map(|&row| atoms.get(row).cloned())
            .collect::<Option<_>>()?;
        factors.sort();
        (factors.len() <= MAX_DEGREE).then_some(Term {
            factors,
            coefficient,
        })
    };
    Poly::sum(
        sum.iter()
            .map(term)
            .collect::<Option<_>>()
            .ok_or_else(damaged)?,
    )
}

pub fn restore((rows, sum): Table) -> Result<Poly> {
    let mut atoms = Vec::new();
    for (label, name, low, high, operands) in rows {
        let op = [Op::FloorDiv, Op::Mod, Op::Min, Op::Max]
            .into_iter()
            .find(|op| op.label() == label);
        atoms.push(match (label.as_str(), op, operands.as_slice()) {
            ("var", _, [extent]) => Atom::var(&name, read(extent, &atoms)?)?,
            ("symbol", _, []) => Atom::symbol(&name, low, high)?,
            (_, Some(op), [a, b]) => Atom::binary(op, read(a, &atoms)?, read(b, &atoms)?)?,
            _ => return Err(damaged()),
        });
    }
    read(&sum, &atoms)
}
