//! Choosing the stretches of a graph to compile once and run many times.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap};
use std::ops::Range;

use rustc_hash::FxHashMap;

use super::cuts::{Kind, Limits, cut_costs};
use super::hash::{Prefixes, row_hashes};
use super::runs::{Run, find_runs};
use super::table::Table;

/// The least weight of a block: two matmuls with an op after each. Lighter periods are grouped.
const LIGHTEST: u64 = 14;
/// The same for a block with no library call, where every cut breaks a fused kernel.
const LIGHTEST_FUSED: u64 = 48;
/// What an instance costs at run time, and a new block at compile time, as weights.
const CALL_WEIGHT: u64 = 4;
const BLOCK_WEIGHT: u64 = 8;
/// About a transformer layer. Much lighter blocks mean more calls, heavier ones more to compile.
const IDEAL_WEIGHT: f64 = 128.0;
/// A cut that costs this much more than the cheapest is as bad as one instance fewer.
const COST_PER_INSTANCE: f64 = 4.0;
/// How many block lengths are tried. Each takes one pass over the graph.
const LENGTHS: usize = 16;

/// The rows of each proposed instance, in order and apart. `kinds` has an entry for each label and
/// `tints` one for each leaf.
pub fn find_repeats(
    table: &Table,
    kinds: &[Kind],
    tints: &[u32],
    limits: &Limits,
) -> Result<Vec<Range<usize>>, String> {
    if tints.len() != table.leaves() {
        return Err("each leaf needs a tint".into());
    }
    let kinds: Vec<Kind> = (table.labels().iter())
        .map(|&label| kinds.get(label as usize).copied())
        .collect::<Option<_>>()
        .ok_or("each label needs a kind")?;
    let hashes = row_hashes(table, tints);
    let graph = Measures {
        costs: cut_costs(table, &kinds, limits)?,
        prefixes: Prefixes::new(&hashes),
        weights: running_total(kinds.iter().map(|kind| kind.weight())),
        library_calls: running_total(kinds.iter().map(|kind| (!kind.fuses()).into())),
    };
    let candidates: Vec<Candidate> = (graph.by_block_length(find_runs(&hashes, &graph.prefixes)))
        .iter()
        .flat_map(|(length, runs)| graph.candidates(*length, runs))
        .collect();
    Ok(choose(&candidates))
}

fn running_total(amounts: impl Iterator<Item = u64>) -> Vec<u64> {
    let totals = amounts.scan(0, |total, amount| {
        *total += amount;
        Some(*total)
    });
    std::iter::once(0).chain(totals).collect()
}

struct Measures {
    costs: Vec<Option<u64>>,
    prefixes: Prefixes,
    weights: Vec<u64>,
    library_calls: Vec<u64>,
}

/// One rotation of a period, and every place where it could be cut out.
struct Candidate {
    length: usize,
    weight: u64,
    /// How much more its cut costs than that of the best rotation.
    excess: u64,
    starts: Vec<u32>,
}

impl Measures {
    /// The runs that hold two blocks, by block length. Lengths that cover the most come first.
    fn by_block_length(&self, runs: Vec<Run>) -> Vec<(usize, Vec<Run>)> {
        let mut lengths: BTreeMap<usize, Vec<Run>> = BTreeMap::new();
        for run in runs {
            let in_period = |totals: &[u64]| totals[run.start + run.period] - totals[run.start];
            let lightest = match in_period(&self.library_calls) {
                0 => LIGHTEST_FUSED,
                _ => LIGHTEST,
            };
            let length = run.period * lightest.div_ceil(in_period(&self.weights)) as usize;
            if run.end - run.start >= 2 * length {
                lengths.entry(length).or_default().push(run);
            }
        }
        let mut lengths: Vec<_> = lengths.into_iter().collect();
        let covered = |runs: &[Run]| runs.iter().map(|run| run.end - run.start).sum::<usize>();
        lengths.sort_by_cached_key(|(_, runs)| Reverse(covered(runs)));
        lengths.truncate(LENGTHS);
        lengths
    }

    fn candidates(&self, length: usize, runs: &[Run]) -> Vec<Candidate> {
        let window = self.prefixes.windows(length);
        let mut candidates = Vec::new();
        let mut by_hash = FxHashMap::default();
        for run in runs {
            let rotations = (run.start..run.start + run.period)
                .filter_map(|start| Some((start, self.costs[start + length]?)));
            let cheapest = rotations.clone().map(|(_, cost)| cost).min().unwrap_or(0);
            for (start, cost) in rotations {
                by_hash.entry(window(start)).or_insert_with(|| {
                    candidates.push(Candidate {
                        length,
                        weight: self.weights[start + length] - self.weights[start],
                        excess: cost - cheapest,
                        starts: Vec::new(),
                    });
                    candidates.len() - 1
                });
            }
        }
        // Looking outside the runs finds a layer that stands alone between two odd ones.
        for start in 0..self.costs.len() - length {
            if self.costs[start].is_none() || self.costs[start + length].is_none() {
                continue;
            }
            if let Some(&index) = by_hash.get(&window(start)) {
                candidates[index].starts.push(start as u32);
            }
        }
        candidates
    }
}

/// The chosen instances, as a map from start to end.
type Taken = BTreeMap<usize, usize>;

impl Candidate {
    fn free_starts(&self, taken: &Taken) -> Vec<usize> {
        let mut free = Vec::new();
        let mut earliest = 0;
        for start in self.starts.iter().map(|&start| start as usize) {
            if start < earliest {
                continue;
            }
            match taken.range(..start + self.length).next_back() {
                Some((_, &end)) if end > start => earliest = end,
                _ => {
                    free.push(start);
                    earliest = start + self.length;
                }
            }
        }
        free
    }

    /// How good `count` instances would be, or `None` if they would cost more than they save.
    fn merit(&self, count: usize) -> Option<i64> {
        let reused = (count as u64).checked_sub(1)?;
        if reused * self.weight <= count as u64 * CALL_WEIGHT + BLOCK_WEIGHT {
            return None;
        }
        let weight = self.weight as f64;
        let saved = (reused as f64 - self.excess as f64 / COST_PER_INSTANCE) * weight;
        let misfit = (weight / IDEAL_WEIGHT + IDEAL_WEIGHT / weight).sqrt();
        Some((1024.0 * saved / misfit) as i64)
    }
}

/// Takes the best candidate again and again. A merit only falls as rows are taken, so it is worked
/// out anew only for the candidate at the top.
fn choose(candidates: &[Candidate]) -> Vec<Range<usize>> {
    let mut taken = Taken::new();
    let mut queue: BinaryHeap<_> = (candidates.iter().enumerate())
        .filter_map(|(index, candidate)| {
            Some((candidate.merit(candidate.starts.len())?, Reverse(index)))
        })
        .collect();
    while let Some((promised, Reverse(index))) = queue.pop() {
        let candidate = &candidates[index];
        let starts = candidate.free_starts(&taken);
        match candidate.merit(starts.len()) {
            Some(merit) if merit < promised => queue.push((merit, Reverse(index))),
            Some(_) => taken.extend(starts.iter().map(|&at| (at, at + candidate.length))),
            None => {}
        }
    }
    taken.into_iter().map(|(start, end)| start..end).collect()
}
