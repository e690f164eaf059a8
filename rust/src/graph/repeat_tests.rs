use std::ops::Range;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::cuts::{Kind, Limits};
use super::hash::Prefixes;
use super::pieces::piece;
use super::repeats::find_repeats;
use super::runs::find_runs;
use super::table::Table;

/// A row as its label and how far back each operand is. Too far back is the graph's one leaf.
type Row = (u32, Vec<usize>);

const LABELS: u32 = 1000;

fn table(rows: &[Row]) -> Table {
    let (mut offsets, mut operands) = (vec![0], Vec::new());
    for (row, (_, distances)) in rows.iter().enumerate() {
        let back = |distance: &usize| (row + 1).saturating_sub(*distance) as u32;
        operands.extend(distances.iter().map(back));
        offsets.push(operands.len() as u32);
    }
    let labels = rows.iter().map(|row| row.0).collect();
    Table::new(1, labels, offsets, operands, &[rows.len() as u32]).unwrap()
}

fn chain(labels: impl IntoIterator<Item = u32>) -> Vec<Row> {
    labels.into_iter().map(|label| (label, vec![1])).collect()
}

fn repeats(rows: &[Row], limits: &Limits) -> Vec<Range<usize>> {
    let kinds = [Kind::Library; LABELS as usize];
    find_repeats(&table(rows), &kinds, &[0], limits).unwrap()
}

fn rows(labels: Range<u32>, count: Range<usize>) -> impl Strategy<Value = Vec<Row>> {
    prop::collection::vec((labels, prop::collection::vec(1..6usize, 0..3)), count)
}

/// Each row's value as a term over the piece's inputs, which is what a piece means.
fn terms(table: &Table, rows: Range<usize>, inputs: &[u32]) -> Vec<String> {
    let name = |value: &u32| match inputs.iter().position(|input| input == value) {
        Some(position) => format!("input {position}"),
        None => format!("row {}", *value as usize - table.leaves() - rows.start),
    };
    let term = |row| table.operands(row).iter().map(name).collect::<Vec<_>>();
    rows.clone().map(|row| term(row).join(", ")).collect()
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(0),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn runs_repeat_and_cannot_be_extended(items in prop::collection::vec(0..3u64, 0..200)) {
        for run in find_runs(&items, &Prefixes::new(&items)) {
            let (start, end, period) = (run.start, run.end, run.period);
            prop_assert!(end - start >= 2 * period);
            prop_assert_eq!(&items[start..end - period], &items[start + period..end]);
            prop_assert!(start == 0 || items[start - 1] != items[start - 1 + period]);
            prop_assert!(end == items.len() || items[end] != items[end - period]);
        }
    }

    #[test]
    fn a_planted_stack_is_found_whole(
        before in rows(0..100, 0..30),
        after in rows(100..200, 0..30),
        length in 3..80u32,
        depth in 2..20usize,
    ) {
        let layer = chain(200..200 + length);
        let stack = std::iter::repeat_n(layer, depth).flatten();
        let before = chain(before.iter().map(|row| row.0));
        let after = chain(after.iter().map(|row| row.0));
        let rows: Vec<Row> = before.iter().cloned().chain(stack).chain(after).collect();
        let at = |index: usize| before.len() + index * length as usize;
        let found = repeats(&rows, &Limits::default());
        prop_assert!((0..depth).all(|index| found.contains(&(at(index)..at(index + 1)))));
    }

    #[test]
    fn instances_repeat_lie_apart_and_respect_the_limits(
        layer in rows(0..4, 1..12),
        depth in 2..12usize,
        edits in prop::collection::vec((0..1000usize, 0..5u32), 0..3),
        pinned in prop::collection::vec(0..1000usize, 0..4),
        together in prop::collection::vec((0..1000usize, 0..9usize), 0..3),
    ) {
        let mut rows: Vec<Row> = std::iter::repeat_n(layer, depth).flatten().collect();
        let count = rows.len();
        for (row, label) in edits {
            rows[row % count].0 = label;
        }
        let pair = |&(row, span): &(usize, usize)| (row % count, (row % count + span).min(count - 1));
        let limits = Limits {
            pinned: pinned.iter().map(|row| (1 + row % count) as u32).collect(),
            together: together.iter().map(pair).collect(),
        };
        let (found, table) = (repeats(&rows, &limits), table(&rows));
        prop_assert!(found.windows(2).all(|pair| pair[0].end <= pair[1].start));
        for instance in &found {
            let labels = |rows: &Range<usize>| &table.labels()[rows.clone()];
            prop_assert!(found.iter().filter(|other| labels(other) == labels(instance)).count() > 1);
            for cut in [instance.start, instance.end] {
                prop_assert!(limits.together.iter().all(|&(a, b)| (a < cut) == (b < cut)));
                let crossing = piece(&table, cut..count).inputs;
                prop_assert!(crossing.iter().all(|value| !limits.pinned.contains(value)));
            }
        }
    }

    #[test]
    fn wiring_is_equal_exactly_when_pieces_are(
        rows in rows(0..1, 8..30),
        starts in (0..6usize, 0..6usize),
        length in 1..4usize,
    ) {
        let table = table(&rows);
        let [first, second] = [starts.0, starts.1].map(|start| {
            let piece = piece(&table, start..start + length);
            (terms(&table, start..start + length, &piece.inputs), piece.wiring)
        });
        prop_assert_eq!(first.0 == second.0, first.1 == second.1);
    }

    #[test]
    fn any_table_is_refused_or_works(
        leaves in 0..3usize,
        labels in prop::collection::vec(0..3u32, 0..3),
        offsets in prop::collection::vec(0..3u32, 0..4),
        operands in prop::collection::vec(0..4u32, 0..3),
    ) {
        if let Ok(table) = Table::new(leaves, labels, offsets, operands, &[]) {
            let inputs = piece(&table, 0..table.rows()).inputs;
            prop_assert!(inputs.iter().all(|&value| (value as usize) < leaves));
            let found = find_repeats(&table, &Kind::ALL, &vec![0; leaves], &Limits::default());
            prop_assert_eq!(found, Ok(Vec::new()));
        }
    }
}

#[test]
fn a_layer_that_mostly_repeats_wins_over_the_longer_period() {
    let period = || std::iter::repeat_n(0..20, 5).flatten().chain(20..40);
    let found = repeats(&chain((0..10).flat_map(|_| period())), &Limits::default());
    assert_eq!(found.len(), 50);
    assert!(found.iter().all(|rows| rows.len() == 20));
}

#[test]
fn a_layer_wins_over_a_light_loop_inside_it() {
    let layer = || (0..20).chain(std::iter::repeat_n(20..24, 8).flatten());
    let found = repeats(&chain((0..10).flat_map(|_| layer())), &Limits::default());
    assert_eq!(found.len(), 10);
}

#[test]
fn a_million_equal_rows_are_grouped() {
    let found = repeats(&chain(vec![0; 1_000_002]), &Limits::default());
    assert_eq!(found.len(), 333_334);
}
