//! Where a graph may be cut, and what each cut would cost. Cut `i` lies just before row `i`.

use super::table::Table;

/// What a row does, as far as the choice of cuts cares.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Pointwise,
    View,
    Reduction,
    /// A matmul or another call that nothing fuses into.
    Library,
    /// A call of a subgraph, such as a checkpointed layer.
    Subgraph,
}

impl Kind {
    pub const ALL: [Self; 5] = [
        Self::Pointwise,
        Self::View,
        Self::Reduction,
        Self::Library,
        Self::Subgraph,
    ];

    pub fn fuses(self) -> bool {
        !matches!(self, Self::Library | Self::Subgraph)
    }

    /// Roughly the time to compile it.
    pub fn weight(self) -> u64 {
        match self {
            Self::Pointwise | Self::View => 1,
            Self::Reduction => 3,
            Self::Library => 6,
            Self::Subgraph => 48,
        }
    }
}

#[derive(Debug, Default)]
pub struct Limits {
    /// Values that no cut may part from a row that reads them.
    pub pinned: Vec<u32>,
    /// Pairs of rows that stay together, with all between them.
    pub together: Vec<(usize, usize)>,
}

/// The cost of each cut from 0 to the number of rows, or `None` where it is forbidden.
pub fn cut_costs(
    table: &Table,
    kinds: &[Kind],
    limits: &Limits,
) -> Result<Vec<Option<u64>>, String> {
    let (leaves, rows) = (table.leaves(), table.rows());
    let pinned = table.mask(&limits.pinned)?;
    let mut forbidden = Sums::new(rows);
    let mut costs = Sums::new(rows);
    for &(first, last) in &limits.together {
        table.span(first, last.saturating_add(1))?;
        forbidden.add(first + 1, last + 1, 1);
    }
    for (row, &kind) in kinds.iter().enumerate() {
        let value = leaves + row;
        let until = table.read_until()[value] as usize;
        if pinned[value] {
            forbidden.add(row + 1, until, 1);
        }
        let cost = match kind {
            Kind::View => 3,
            // With one reader just after it, the value would never have been stored.
            _ if until == row + 2 && kind.fuses() && kinds[row + 1].fuses() => 2,
            _ => 1,
        };
        costs.add(row + 1, until, cost);
    }
    let totals = forbidden.totals().zip(costs.totals());
    Ok(totals
        .map(|(forbidden, cost)| (forbidden == 0).then_some(cost))
        .collect())
}

/// Amounts added over ranges of cuts, kept as differences.
struct Sums(Vec<i64>);

impl Sums {
    fn new(rows: usize) -> Self {
        Self(vec![0; rows + 1])
    }

    fn add(&mut self, start: usize, end: usize, amount: i64) {
        if start < end {
            self.0[start] += amount;
            self.0[end] -= amount;
        }
    }

    fn totals(&self) -> impl Iterator<Item = u64> {
        self.0.iter().scan(0, |total, step| {
            *total += step;
            Some(*total as u64)
        })
    }
}
