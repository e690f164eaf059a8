//! The innermost loop: a tile of the result, held in registers.

use std::arch::x86_64::*;

use super::matrix::Matrix;
use super::pack::BAND;

pub const ROWS: usize = 6;
pub const LANES: usize = 8;
pub const COLUMNS: usize = 2 * LANES;

const UNROLL: usize = 4;

pub struct Tile {
    pub result: Matrix,
    pub bias: Option<Matrix>,
    pub left: Matrix,
    /// `depth` rows of `COLUMNS` elements each, of which the first `columns` count.
    pub panel: *const f32,
    pub columns: usize,
    pub depth: usize,
}

/// # Safety
/// The tile's matrices have `rows` rows, from 1 to `ROWS`.
#[target_feature(enable = "avx2,fma")]
pub unsafe fn compute(tile: &Tile, rows: usize) {
    // SAFETY: the caller's promise.
    unsafe {
        match rows {
            6 => compute_rows::<6>(tile),
            5 => compute_rows::<5>(tile),
            4 => compute_rows::<4>(tile),
            3 => compute_rows::<3>(tile),
            2 => compute_rows::<2>(tile),
            _ => compute_rows::<1>(tile),
        }
    }
}

#[inline(always)]
unsafe fn compute_rows<const HEIGHT: usize>(tile: &Tile) {
    // SAFETY: every access is to an element of the tile's matrices, or of its panel.
    unsafe {
        for row in 0..HEIGHT {
            _mm_prefetch::<_MM_HINT_T0>(tile.result.at(row, 0).cast());
        }
        // Where a stride is known, addresses take fewer instructions.
        let sums = if tile.left.column == 1 {
            sums::<HEIGHT>(
                Matrix {
                    column: 1,
                    ..tile.left
                },
                tile,
            )
        } else if (tile.left.row, tile.left.column) == (1, BAND as isize) {
            sums::<HEIGHT>(
                Matrix {
                    row: 1,
                    column: BAND as isize,
                    ..tile.left
                },
                tile,
            )
        } else {
            sums::<HEIGHT>(tile.left, tile)
        };
        let is_plain = tile
            .bias
            .is_none_or(|bias| bias.column == 1 || bias.column == 0);
        if tile.columns < COLUMNS || !is_plain {
            let spilled = sums; // A copy, so that the sums themselves stay in registers.
            return finish_each(tile, &spilled);
        }
        for (row, halves) in sums.into_iter().enumerate() {
            for (half, sum) in halves.into_iter().enumerate() {
                let total = match tile.bias {
                    None => sum,
                    Some(bias) if bias.column == 0 => {
                        _mm256_add_ps(sum, _mm256_set1_ps(*bias.at(row, 0)))
                    }
                    Some(bias) => {
                        _mm256_add_ps(sum, _mm256_loadu_ps(bias.at(row, 0).add(half * LANES)))
                    }
                };
                _mm256_storeu_ps(tile.result.at(row, 0).add(half * LANES), total);
            }
        }
    }
}

#[inline(always)]
unsafe fn sums<const HEIGHT: usize>(left: Matrix, tile: &Tile) -> [[__m256; 2]; HEIGHT] {
    // SAFETY: as in `compute_rows`.
    unsafe {
        let mut sums = [[_mm256_setzero_ps(); 2]; HEIGHT];
        let (mut left, mut panel) = (left, tile.panel);
        for _ in 0..tile.depth / UNROLL {
            add_terms::<HEIGHT, UNROLL>(&mut sums, left, panel);
            (left, panel) = (left.from(0, UNROLL), panel.add(UNROLL * COLUMNS));
        }
        for _ in 0..tile.depth % UNROLL {
            add_terms::<HEIGHT, 1>(&mut sums, left, panel);
            (left, panel) = (left.from(0, 1), panel.add(COLUMNS));
        }
        sums
    }
}

#[inline(always)]
unsafe fn add_terms<const HEIGHT: usize, const TERMS: usize>(
    sums: &mut [[__m256; 2]; HEIGHT],
    left: Matrix,
    panel: *const f32,
) {
    for term in 0..TERMS {
        // SAFETY: as in `compute_rows`.
        unsafe {
            let low = _mm256_loadu_ps(panel.add(term * COLUMNS));
            let high = _mm256_loadu_ps(panel.add(term * COLUMNS + LANES));
            for (row, sum) in sums.iter_mut().enumerate() {
                let factor = _mm256_set1_ps(*left.at(row, term));
                sum[0] = _mm256_fmadd_ps(factor, low, sum[0]);
                sum[1] = _mm256_fmadd_ps(factor, high, sum[1]);
            }
        }
    }
}

/// An element at a time, for the last columns and for a bias with gaps.
#[inline(never)]
unsafe fn finish_each(tile: &Tile, sums: &[[__m256; 2]]) {
    for (row, halves) in sums.iter().enumerate() {
        for column in 0..tile.columns {
            // SAFETY: as in `compute_rows`.
            unsafe {
                let sum = *halves.as_ptr().cast::<f32>().add(column);
                *tile.result.at(row, column) = match tile.bias {
                    Some(bias) => sum + *bias.at(row, column),
                    None => sum,
                };
            }
        }
    }
}
