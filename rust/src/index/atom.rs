//! The factors of a monomial: interned, so that equal atoms are one allocation.

use std::cmp::Ordering;
use std::hash::{BuildHasher, Hash, Hasher};
use std::sync::{Arc, LazyLock, Mutex, PoisonError, Weak};

use rustc_hash::{FxBuildHasher, FxHashMap};
use smallvec::SmallVec;

use super::error::{Error, MAX_DEPTH, MAX_SIZE, Result};
use super::interval::{Interval, floor_div};
use super::poly::Poly;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Op {
    FloorDiv,
    Mod,
    Min,
    Max,
}

/// The derived order is the order of operands. It depends on structure alone.
#[derive(PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Kind {
    Var { name: Box<str>, extent: Poly },
    Symbol { name: Box<str>, bounds: Interval },
    Binary(Op, Poly, Poly),
}

impl Op {
    pub fn compute(self, a: i64, b: i64) -> Result<i64> {
        let (a, b) = (i128::from(a), i128::from(b));
        let value = match self {
            Op::FloorDiv | Op::Mod if b == 0 => return Err(Error::DivisionByZero),
            Op::FloorDiv => floor_div(a, b),
            Op::Mod => a - b * floor_div(a, b),
            Op::Min => a.min(b),
            Op::Max => a.max(b),
        };
        value.try_into().map_err(|_| Error::Overflow)
    }

    pub fn label(self) -> &'static str {
        match self {
            Op::FloorDiv => "floordiv",
            Op::Mod => "mod",
            Op::Min => "min",
            Op::Max => "max",
        }
    }
}

impl Kind {
    pub fn label(&self) -> &'static str {
        match self {
            Kind::Var { .. } => "var",
            Kind::Symbol { .. } => "symbol",
            Kind::Binary(op, ..) => op.label(),
        }
    }
}

struct Node {
    kind: Kind,
    hash: u64,
    depth: u32,
    size: u64,
    bounds: Interval,
    has_var: bool,
    /// The vars and symbols in the operands, sorted.
    leaves: Vec<Atom>,
}

#[derive(Clone)]
pub struct Atom(Arc<Node>);

#[derive(Default)]
struct Table {
    buckets: FxHashMap<u64, SmallVec<[Weak<Node>; 1]>>,
    sweep_at: usize,
}

static TABLE: LazyLock<Mutex<Table>> = LazyLock::new(Mutex::default);

impl Table {
    /// Forgets dead atoms each time the table doubles, so dropping an atom needs no lock.
    fn sweep_if_due(&mut self) {
        if self.buckets.len() >= self.sweep_at {
            self.buckets.retain(|_, bucket| {
                bucket.retain(|node| node.strong_count() > 0);
                !bucket.is_empty()
            });
            self.sweep_at = (2 * self.buckets.len()).max(4096);
            self.buckets.shrink_to(self.sweep_at);
        }
    }
}

impl Node {
    fn new(kind: Kind, hash: u64) -> Result<Self> {
        let (depth, size, bounds, has_var, leaves) = match &kind {
            Kind::Symbol { bounds, .. } => (0, 1, *bounds, false, Vec::new()),
            Kind::Var { extent, .. } => {
                (extent.depth(), 1, extent.bounds().range(), true, Vec::new())
            }
            Kind::Binary(op, a, b) => {
                let combine = match op {
                    Op::FloorDiv => Interval::floordiv,
                    Op::Mod => Interval::modulo,
                    Op::Min => Interval::minimum,
                    Op::Max => Interval::maximum,
                };
                let mut leaves: Vec<Atom> = a.leaves().chain(b.leaves()).cloned().collect();
                leaves.sort();
                leaves.dedup();
                (
                    1 + a.depth().max(b.depth()),
                    1 + a.size() + b.size(),
                    combine(a.bounds(), b.bounds()),
                    a.has_var() || b.has_var(),
                    leaves,
                )
            }
        };
        if depth > MAX_DEPTH {
            return Err(Error::TooDeep);
        }
        if size > MAX_SIZE {
            return Err(Error::TooLarge);
        }
        Ok(Self {
            kind,
            hash,
            depth,
            size,
            bounds,
            has_var,
            leaves,
        })
    }
}

impl Atom {
    fn intern(kind: Kind) -> Result<Self> {
        let hash = FxBuildHasher.hash_one(&kind);
        let mut table = TABLE.lock().unwrap_or_else(PoisonError::into_inner);
        table.sweep_if_due();
        let bucket = table.buckets.entry(hash).or_default();
        if let Some(node) = bucket
            .iter()
            .filter_map(Weak::upgrade)
            .find(|node| node.kind == kind)
        {
            return Ok(Self(node));
        }
        let node = Arc::new(Node::new(kind, hash)?);
        bucket.retain(|node| node.strong_count() > 0);
        bucket.push(Arc::downgrade(&node));
        Ok(Self(node))
    }

    pub fn symbol(name: &str, low: Option<i64>, high: Option<i64>) -> Result<Self> {
        if low.zip(high).is_some_and(|(low, high)| low > high) {
            return Err(Error::Invalid(format!(
                "the bounds of symbol {name} hold no value"
            )));
        }
        Self::intern(Kind::Symbol {
            name: name.into(),
            bounds: Interval::new(low, high),
        })
    }

    pub fn var(name: &str, extent: Poly) -> Result<Self> {
        if extent.has_var() {
            return Err(Error::Invalid(format!(
                "the extent of {name} holds a var: {extent}"
            )));
        }
        if extent.as_constant().is_some_and(|extent| extent < 0) {
            return Err(Error::Invalid(format!(
                "the extent of {name} is negative: {extent}"
            )));
        }
        Self::intern(Kind::Var {
            name: name.into(),
            extent,
        })
    }

    /// The operation as it stands, with no rule applied.
    pub fn binary(op: Op, a: Poly, b: Poly) -> Result<Self> {
        if matches!(op, Op::FloorDiv | Op::Mod) && b.is_zero() {
            return Err(Error::DivisionByZero);
        }
        Self::intern(Kind::Binary(op, a, b))
    }

    pub fn kind(&self) -> &Kind {
        &self.0.kind
    }

    pub fn depth(&self) -> u32 {
        self.0.depth
    }

    pub fn size(&self) -> u64 {
        self.0.size
    }

    pub fn bounds(&self) -> Interval {
        self.0.bounds
    }

    pub fn has_var(&self) -> bool {
        self.0.has_var
    }

    /// The vars and symbols needed to evaluate it.
    pub fn leaves(&self) -> &[Atom] {
        match self.kind() {
            Kind::Binary(..) => &self.0.leaves,
            _ => std::slice::from_ref(self),
        }
    }

    pub fn name(&self) -> Option<&str> {
        match self.kind() {
            Kind::Var { name, .. } | Kind::Symbol { name, .. } => Some(name),
            Kind::Binary(..) => None,
        }
    }

    pub fn extent(&self) -> Option<&Poly> {
        match self.kind() {
            Kind::Var { extent, .. } => Some(extent),
            _ => None,
        }
    }

    /// The operands, if this is an `op`.
    pub fn operands(&self, op: Op) -> Option<(&Poly, &Poly)> {
        match self.kind() {
            Kind::Binary(own, a, b) if *own == op => Some((a, b)),
            _ => None,
        }
    }

    /// The dividend and divisor, if this is a quotient or a remainder.
    pub fn division(&self) -> Option<(&Poly, &Poly)> {
        self.operands(Op::FloorDiv)
            .or_else(|| self.operands(Op::Mod))
    }
}

impl PartialEq for Atom {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Eq for Atom {}

impl Ord for Atom {
    fn cmp(&self, other: &Self) -> Ordering {
        if self == other {
            return Ordering::Equal;
        }
        other
            .has_var()
            .cmp(&self.has_var())
            .then_with(|| self.kind().cmp(other.kind()))
    }
}

impl PartialOrd for Atom {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl Hash for Atom {
    fn hash<H: Hasher>(&self, state: &mut H) {
        state.write_u64(self.0.hash);
    }
}
