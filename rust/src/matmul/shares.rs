//! Divides the result among threads. Sums are never divided, so their order is always the same.

use std::ops::Range;

use super::tile::ROWS;
use super::vector::Vector;

/// Batches, rows and columns.
pub type Size = (usize, usize, usize);

/// The multiplications that a thread must be given to be worth waking.
const GRAIN: usize = 1 << 17;
/// Fetching and packing a column of the right operand takes as long as computing this many rows.
const PACKING: usize = 16;
/// And reading a row of the left operand, as long as this many columns.
const READING: usize = 8;
/// A thread that shares rows with others takes much of them from those threads' caches. That costs
/// as much as this many columns, and stands out more if no packing hides it.
const PASSING: (usize, usize) = (32, 200);
/// With fewer rows, a packed right operand takes longer to fetch than to multiply.
const STREAMING: usize = 24;

pub fn worth((batches, rows, columns): Size, depth: usize) -> u32 {
    let factors = [batches, rows + PACKING, columns + READING, depth.max(1)];
    let work = factors.into_iter().fold(1, usize::saturating_mul);
    (work / GRAIN).min(1 << 16) as u32
}

/// The rectangles of one share, each with its batch.
pub fn share<V: Vector>(
    (batches, rows, columns): Size,
    is_packed: bool,
    part: usize,
    parts: usize,
) -> impl Iterator<Item = (usize, Range<usize>, Range<usize>)> {
    // Each matrix is cut into as few pieces as give every thread about the same number.
    let is_even =
        |pieces: &usize| (batches * pieces).is_multiple_of(parts) || batches * pieces >= 8 * parts;
    let pieces = (1..parts).find(is_even).unwrap_or(parts);
    let (down, across) = grid::<V>(rows, columns, is_packed, pieces);
    let tasks = batches * pieces;
    (tasks * part / parts..tasks * (part + 1) / parts).map(move |task| {
        let piece = task % pieces;
        let rows = cut(rows, ROWS, piece / across, down);
        let columns = cut(columns, V::COLUMNS, piece % across, across);
        (task / pieces, rows, columns)
    })
}

/// How many pieces go down and across, such that the largest is done soonest.
fn grid<V: Vector>(rows: usize, columns: usize, is_packed: bool, pieces: usize) -> (usize, usize) {
    let time = |&(down, across): &(usize, usize)| {
        let height = rows.div_ceil(ROWS).div_ceil(down) * ROWS;
        let width = columns.div_ceil(V::COLUMNS).div_ceil(across) * V::COLUMNS;
        match is_packed {
            true => (height.min(rows).max(STREAMING)).saturating_mul(width + PASSING.1),
            false => (height.min(rows) + PACKING).saturating_mul(width + PASSING.0),
        }
    };
    let grids = (1..=pieces).map(|down| (down, pieces / down));
    grids.min_by_key(time).unwrap_or((1, 1))
}

/// One of `pieces` ranges that start at multiples of `unit`. Past the last, it is empty.
fn cut(length: usize, unit: usize, piece: usize, pieces: usize) -> Range<usize> {
    let start = |piece: usize| (length.div_ceil(unit) * piece / pieces * unit).min(length);
    start(piece)..start(piece + 1)
}
