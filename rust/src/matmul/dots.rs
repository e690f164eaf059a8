//! A block of a product with few rows, whose right operand lies by columns.
//!
//! Turning the operand into panels would take longer than the arithmetic. Here the terms of each
//! sum run across the lanes, and the lanes are added up at the end.

use super::ahead::Ahead;
use super::arguments::Fused;
use super::matrix::{Matrix, Product};
use super::vector::Vector;

/// With more rows, panels pay for themselves.
const MOST_ROWS: usize = 24;
const SHORTEST_SUM: usize = 128;
/// The sums of a tile and a vector of each column fill the registers of AVX2.
const TILE: (usize, usize) = (4, 3);
const TERMS_BETWEEN_FETCHES: usize = 128;

/// It depends on the whole product, so every thread sums in the same order.
pub fn suit(fused: &Fused, product: &Product) -> bool {
    let lies_so = product.left.column == 1 && product.right.row == 1;
    let is_plain = fused.window.is_none() && !fused.is_packed;
    lies_so && is_plain && fused.rows <= MOST_ROWS && fused.depth >= SHORTEST_SUM
}

/// How often a block's arithmetic pauses to fetch the next block.
pub fn steps(block: &Product) -> usize {
    let tiles = block.rows.div_ceil(TILE.0) * block.columns.div_ceil(TILE.1);
    tiles * (block.depth / TERMS_BETWEEN_FETCHES)
}

/// # Safety
/// As for `entry`. The product suits, and `waiting` has room for the terms of a tile's columns.
#[inline(always)]
pub unsafe fn multiply<V: Vector>(
    fused: &Fused,
    block: &Product,
    ahead: &mut Ahead,
    waiting: *mut f32,
) {
    for column in (0..block.columns).step_by(TILE.1) {
        let mut strip = block.part(0..block.rows, column..block.columns.min(column + TILE.1));
        // SAFETY: the caller's promise.
        unsafe {
            if let Some(formula) = &fused.right {
                let (start, lines, length) = strip.right_as_lines();
                formula.run(start, lines, length, Some(waiting));
                strip.right = Matrix {
                    data: waiting,
                    row: 1,
                    column: length as isize,
                };
            }
            for row in (0..block.rows).step_by(TILE.0) {
                let tile = strip.part(row..block.rows.min(row + TILE.0), 0..strip.columns);
                match tile.rows {
                    4 => compute::<V, 4>(&tile, ahead),
                    3 => compute::<V, 3>(&tile, ahead),
                    2 => compute::<V, 2>(&tile, ahead),
                    _ => compute::<V, 1>(&tile, ahead),
                }
            }
        }
    }
}

#[inline(always)]
unsafe fn compute<V: Vector, const HEIGHT: usize>(tile: &Product, ahead: &mut Ahead) {
    // A narrower tile computes its last column again.
    let columns: [_; TILE.1] = std::array::from_fn(|at| tile.right.at(0, at.min(tile.columns - 1)));
    let rows: [_; HEIGHT] = std::array::from_fn(|at| tile.left.at(at, 0));
    let whole = tile.depth / V::LANES * V::LANES;
    // SAFETY: as in `multiply`. Every access is to an element of the tile's matrices.
    unsafe {
        let mut sums = [[V::splat(0.0); TILE.1]; HEIGHT];
        let mut term = 0;
        while term < whole {
            ahead.step();
            let pause = whole.min(term + TERMS_BETWEEN_FETCHES);
            while term < pause {
                add_terms(&mut sums, rows, columns, term, V::LANES);
                term += V::LANES;
            }
        }
        if whole < tile.depth {
            add_terms(&mut sums, rows, columns, whole, tile.depth - whole);
        }
        for (row, [a, b, c]) in sums.into_iter().enumerate() {
            for (column, total) in V::totals([a, b, c])
                .into_iter()
                .take(tile.columns)
                .enumerate()
            {
                let bias = tile.bias.map_or(0.0, |bias| *bias.at(row, column));
                *tile.result.at(row, column) = total + bias;
            }
        }
    }
}

#[inline(always)]
unsafe fn add_terms<V: Vector, const HEIGHT: usize>(
    sums: &mut [[V; TILE.1]; HEIGHT],
    rows: [*mut f32; HEIGHT],
    [a, b, c]: [*mut f32; TILE.1],
    term: usize,
    lanes: usize,
) {
    // SAFETY: as in `compute`.
    unsafe {
        let columns = [
            V::load_some(a.add(term), lanes),
            V::load_some(b.add(term), lanes),
            V::load_some(c.add(term), lanes),
        ];
        for (sums, row) in sums.iter_mut().zip(rows) {
            let factor = V::load_some(row.add(term), lanes);
            for (sum, column) in sums.iter_mut().zip(columns) {
                *sum = sum.plus_product(factor, column);
            }
        }
    }
}
