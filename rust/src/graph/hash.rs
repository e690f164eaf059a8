//! Hashes that propose repeats. `pieces` confirms them by comparison, so a collision costs only
//! a chance of reuse.

use super::table::Table;

const BASE: u64 = 0x9e37_79b9_7f4a_7c15;

fn mix(state: u64, word: u64) -> u64 {
    let product = (state ^ word).wrapping_add(1).wrapping_mul(BASE);
    product ^ (product >> 29)
}

/// One hash for each row, from its label and the tints of the leaves it reads.
///
/// Where an operand comes from is left out: a value that all layers share lies at another
/// distance from each. Tint 0 makes a leaf look like a computed value.
pub fn row_hashes(table: &Table, tints: &[u32]) -> Vec<u64> {
    let tint = |&value: &u32| tints.get(value as usize).map_or(0, |&tint| tint.into());
    (table.labels().iter().enumerate())
        .map(|(row, &label)| {
            let tints = table.operands(row).iter().map(tint);
            tints.fold(mix(0, label.into()), mix)
        })
        .collect()
}

/// Gives the hash of any stretch of a sequence in constant time.
pub struct Prefixes(Vec<u64>);

impl Prefixes {
    pub fn new(items: &[u64]) -> Self {
        let mut sums = Vec::with_capacity(items.len() + 1);
        let mut sum = 0u64;
        sums.push(sum);
        for &item in items {
            sum = sum.wrapping_mul(BASE).wrapping_add(item);
            sums.push(sum);
        }
        Self(sums)
    }

    /// The function from a start to the hash of the `length` items there.
    pub fn windows(&self, length: usize) -> impl Fn(usize) -> u64 {
        let shift = BASE.wrapping_pow(length as u32);
        move |start| self.0[start + length].wrapping_sub(self.0[start].wrapping_mul(shift))
    }
}
