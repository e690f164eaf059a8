//! A stretch of rows as a graph of its own.

use std::ops::Range;

use rustc_hash::FxHashMap;

use super::table::Table;

#[derive(Debug, PartialEq, Eq)]
pub struct Piece {
    /// The values it reads from outside, in order of first use.
    pub inputs: Vec<u32>,
    /// Its rows that later rows read, counted from its first.
    pub feeds: Vec<u32>,
    /// Its rows that the graph returns, counted from its first.
    pub results: Vec<u32>,
    /// For each row the number of operands, then each as `2 * row` or `2 * input + 1`. Two pieces
    /// with equal wiring and equal labels are the same function of their inputs.
    pub wiring: Vec<u32>,
}

pub fn piece(table: &Table, rows: Range<usize>) -> Piece {
    let first = (table.leaves() + rows.start) as u32;
    let mut positions = FxHashMap::default();
    let mut piece = Piece {
        inputs: Vec::new(),
        feeds: Vec::new(),
        results: Vec::new(),
        wiring: Vec::with_capacity(3 * rows.len()),
    };
    for row in rows.clone() {
        let operands = table.operands(row);
        piece.wiring.push(operands.len() as u32);
        for &value in operands {
            let word = match value.checked_sub(first) {
                Some(inner) => 2 * inner,
                None => *positions.entry(value).or_insert_with(|| {
                    piece.inputs.push(value);
                    2 * piece.inputs.len() as u32 - 1
                }),
            };
            piece.wiring.push(word);
        }
        let value = table.leaves() + row;
        if table.read_until()[value] as usize > rows.end {
            piece.feeds.push(value as u32 - first);
        }
        if table.is_result(value) {
            piece.results.push(value as u32 - first);
        }
    }
    piece
}
