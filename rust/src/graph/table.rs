//! A dataflow graph as flat tables.

use std::ops::Range;

/// Positions are `u32`, and sums of two of them must fit.
pub const MAX_VALUES: usize = 1 << 30;

/// Values are numbered with the leaves (inputs and constants) first, then one for each row.
/// A row is a call: its label stands for the op and its constant arguments.
#[derive(Debug)]
pub struct Table {
    leaves: usize,
    labels: Vec<u32>,
    offsets: Vec<u32>,
    operands: Vec<u32>,
    is_result: Vec<bool>,
    /// For each value, one past the last row that reads it, or 0.
    read_until: Vec<u32>,
}

impl Table {
    /// Row `i` reads `operands[offsets[i]..offsets[i + 1]]`, and the graph returns `results`.
    pub fn new(
        leaves: usize,
        labels: Vec<u32>,
        offsets: Vec<u32>,
        operands: Vec<u32>,
        results: &[u32],
    ) -> Result<Self, String> {
        let values = leaves.saturating_add(labels.len());
        if values > MAX_VALUES {
            return Err(format!("a graph has at most {MAX_VALUES} values"));
        }
        if offsets.len() != labels.len() + 1
            || offsets[0] != 0
            || offsets[labels.len()] as usize != operands.len()
            || !offsets.is_sorted()
        {
            return Err("offsets must rise from 0 to the number of operands, row by row".into());
        }
        let mut read_until = vec![0; values];
        for (row, ends) in offsets.windows(2).enumerate() {
            for &value in &operands[ends[0] as usize..ends[1] as usize] {
                if value as usize >= leaves + row {
                    return Err(format!(
                        "row {row} reads value {value} before it is defined"
                    ));
                }
                read_until[value as usize] = row as u32 + 1;
            }
        }
        let mut table = Self {
            leaves,
            labels,
            offsets,
            operands,
            is_result: Vec::new(),
            read_until,
        };
        table.is_result = table.mask(results)?;
        Ok(table)
    }

    pub fn leaves(&self) -> usize {
        self.leaves
    }

    pub fn rows(&self) -> usize {
        self.labels.len()
    }

    pub fn labels(&self) -> &[u32] {
        &self.labels
    }

    pub fn operands(&self, row: usize) -> &[u32] {
        &self.operands[self.offsets[row] as usize..self.offsets[row + 1] as usize]
    }

    pub fn is_result(&self, value: usize) -> bool {
        self.is_result[value]
    }

    pub fn read_until(&self) -> &[u32] {
        &self.read_until
    }

    /// For each value, the first row that reads it, or the number of rows.
    pub fn first_reads(&self) -> Vec<u32> {
        let mut first = vec![self.rows() as u32; self.read_until.len()];
        for row in (0..self.rows()).rev() {
            for &value in self.operands(row) {
                first[value as usize] = row as u32;
            }
        }
        first
    }

    /// For each value, whether `values` lists it.
    pub fn mask(&self, values: &[u32]) -> Result<Vec<bool>, String> {
        let mut mask = vec![false; self.read_until.len()];
        for &value in values {
            *mask
                .get_mut(value as usize)
                .ok_or_else(|| format!("there is no value {value}"))? = true;
        }
        Ok(mask)
    }

    pub fn span(&self, start: usize, end: usize) -> Result<Range<usize>, String> {
        if start > end || end > self.rows() {
            return Err(format!("there are no rows {start} to {end}"));
        }
        Ok(start..end)
    }
}
