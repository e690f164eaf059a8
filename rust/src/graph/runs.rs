//! Stretches of a sequence that repeat back to back.

use rustc_hash::FxHashMap;

use super::hash::Prefixes;

/// A period is noticed when a window of one of these lengths occurs just once in it.
const WINDOWS: [usize; 3] = [1, 8, 64];
/// Comparisons allowed per item and window length, which keeps any input linear.
const EFFORT: usize = 32;

/// `items[i] == items[i + period]` throughout `start..end`, which holds two periods or more.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Run {
    pub start: usize,
    pub end: usize,
    pub period: usize,
}

/// Takes the distance back to each window's last occurrence for a period, and sees how far it holds.
pub fn find_runs(items: &[u64], prefixes: &Prefixes) -> Vec<Run> {
    let count = items.len();
    let mut runs = Vec::new();
    for length in WINDOWS.into_iter().filter(|&length| length <= count) {
        let window = prefixes.windows(length);
        let mut last_seen = FxHashMap::default();
        let mut tried_until = vec![0u32; count];
        let mut budget = EFFORT * count;
        for here in 0..=count - length {
            let Some(there) = last_seen.insert(window(here), here as u32) else {
                continue;
            };
            let period = here - there as usize;
            if there < tried_until[period] {
                continue;
            }
            let (mut start, mut end) = (there as usize, there as usize);
            while start > 0 && items[start - 1] == items[start - 1 + period] {
                start -= 1;
            }
            while end + period < count && items[end] == items[end + period] {
                end += 1;
            }
            tried_until[period] = end as u32;
            if end - start >= period {
                let end = end + period;
                runs.push(Run { start, end, period });
            }
            let Some(left) = budget.checked_sub(end - start) else {
                break;
            };
            budget = left;
        }
    }
    runs.sort_unstable();
    runs.dedup();
    runs
}
