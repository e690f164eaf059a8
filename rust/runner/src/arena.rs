//! Gives buffers their offsets in one block of memory, which those share that never live together.

use std::ops::Range;

const ALIGNMENT: i64 = 64;

pub(crate) struct Arena {
    /// Of each buffer; `None` for one that is left to be a tensor.
    pub offsets: Vec<Option<i64>>,
    pub bytes: i64,
}

/// Takes each buffer's bytes and the steps that it lives for, in the order of their first steps.
pub(crate) fn plan(buffers: impl Iterator<Item = (i64, Range<usize>)>, largest: i64) -> Arena {
    // In the order of their addresses, each with the step at which it dies.
    let mut live: Vec<(Range<i64>, usize)> = Vec::new();
    let mut total = 0;
    let mut place = |bytes: i64, life: Range<usize>| {
        let bytes = (bytes + ALIGNMENT - 1) / ALIGNMENT * ALIGNMENT;
        live.retain(|(_, death)| *death > life.start);
        let start_of = |at: usize| at.checked_sub(1).map_or(0, |before| live[before].0.end);
        let gaps = (0..live.len()).map(|at| (live[at].0.start - start_of(at), at));
        let tightest = gaps.filter(|(gap, _)| *gap >= bytes).min();
        let at = tightest.map_or(live.len(), |(_, at)| at);
        let start = start_of(at);
        live.insert(at, (start..start + bytes, life.end));
        total = total.max(start + bytes);
        start
    };
    let offsets = buffers
        .map(|(bytes, life)| (0..=largest).contains(&bytes).then(|| place(bytes, life)))
        .collect();
    Arena {
        offsets,
        bytes: total,
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn a_dead_buffer_gives_way_and_a_large_one_stays_out() {
        let buffers = [(100, 0..2), (64, 1..5), (128, 3..5), (129, 4..5)];
        let arena = plan(buffers.into_iter(), 128);
        assert_eq!(arena.offsets, [Some(0), Some(128), Some(0), None]);
        assert_eq!(arena.bytes, 192);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(0), ..Default::default() })]

        #[test]
        fn buffers_that_live_together_lie_apart(
            drawn in prop::collection::vec((0..500i64, 1..9usize), 0..30),
        ) {
            let lives = drawn.iter().enumerate().map(|(at, &(n, span))| (n, at..at + span));
            let arena = plan(lives, 500);
            let starts: Vec<i64> = arena.offsets.into_iter().flatten().collect();
            for (at, &(bytes, span)) in drawn.iter().enumerate() {
                prop_assert!(starts[at] % ALIGNMENT == 0 && starts[at] + bytes <= arena.bytes);
                for other in at + 1..drawn.len().min(at + span) {
                    let end = (starts[at] + bytes).min(starts[other] + drawn[other].0);
                    prop_assert!(end <= starts[at].max(starts[other]));
                }
            }
        }
    }
}
