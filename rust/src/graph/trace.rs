//! The wiring of a lazy trace, which grows one row at a time.

use xxhash_rust::xxh3::Xxh3;

#[derive(Default)]
pub struct Trace {
    labels: Vec<u64>,
    /// Where each row's operands end.
    ends: Vec<usize>,
    operands: Vec<usize>,
}

impl Trace {
    /// Returns the new row, or `None` if an operand is not an earlier row.
    pub fn push(&mut self, label: u64, operands: &[usize]) -> Option<usize> {
        let row = self.labels.len();
        if operands.iter().any(|&operand| operand >= row) {
            return None;
        }
        self.labels.push(label);
        self.operands.extend(operands);
        self.ends.push(self.operands.len());
        Some(row)
    }

    pub fn operands(&self, row: usize) -> Option<&[usize]> {
        let end = *self.ends.get(row)?;
        let start = row.checked_sub(1).map_or(0, |before| self.ends[before]);
        Some(&self.operands[start..end])
    }

    /// The rows that `results` need, in order, and a hash to which no other row contributes.
    pub fn needed(&self, results: &[usize]) -> Option<(Vec<usize>, u128)> {
        let mut is_needed = vec![false; self.labels.len()];
        for &result in results {
            *is_needed.get_mut(result)? = true;
        }
        for row in (0..is_needed.len()).rev() {
            if is_needed[row] {
                for &operand in self.operands(row)? {
                    is_needed[operand] = true;
                }
            }
        }
        let rows: Vec<usize> = (0..is_needed.len()).filter(|&row| is_needed[row]).collect();
        let mut ranks = vec![0; is_needed.len()];
        let mut hasher = Xxh3::new();
        let mut feed = |word: u64| hasher.update(&word.to_le_bytes());
        feed(rows.len() as u64);
        for (rank, &row) in rows.iter().enumerate() {
            ranks[row] = rank as u64;
            let operands = self.operands(row)?;
            feed(self.labels[row]);
            feed(operands.len() as u64);
            operands.iter().for_each(|&operand| feed(ranks[operand]));
        }
        results.iter().for_each(|&result| feed(ranks[result]));
        Some((rows, hasher.digest128()))
    }
}
