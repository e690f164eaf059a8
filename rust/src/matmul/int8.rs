//! Matmuls of int8 by int8, whose sums are exact in int32.
//!
//! The terms of each sum run across the lanes, two to a lane, so nothing is packed. One instruction
//! multiplies a pair and, with VNNI, adds it to the sum as well. Which one runs changes no result.

use std::arch::x86_64::*;
use std::ops::Range;

use super::ahead::Ahead;
use super::blocks::pieces;
use super::vector::Avx2;
use super::{caches, shares};

/// With a third column, its sums and operands would not fit in the registers of AVX2.
const TILE: (usize, usize) = (4, 2);
const TERMS: usize = 16;

/// `lowering/contractions.py` writes it. Each operand has its terms side by side, with no gaps.
#[repr(C)]
pub struct Arguments {
    pub result: *mut i32,
    /// Widened already, since every column reads it.
    pub left: *const i16,
    pub right: *const i8,
    pub rows: usize,
    pub columns: usize,
    pub depth: usize,
    /// In elements, of the right operand.
    pub offset: usize,
}

/// # Safety
/// As for `entry`.
pub unsafe fn run(words: *const i64, part: usize, parts: usize) -> u32 {
    // SAFETY: the caller's promise.
    let given = unsafe { &*words.cast::<Arguments>() };
    let size = (1, given.rows, given.columns);
    if parts == 0 {
        return shares::worth(size, given.depth);
    }
    for (_, rows, columns) in shares::share::<Avx2>(size, true, part, parts) {
        // SAFETY: the caller's promise, and each has been seen to be supported.
        unsafe {
            if is_x86_feature_detected!("avxvnni") {
                with_avx_vnni(given, rows, columns)
            } else if is_x86_feature_detected!("avx512vnni") && is_x86_feature_detected!("avx512vl")
            {
                with_avx512_vnni(given, rows, columns)
            } else {
                with_avx2(given, rows, columns)
            }
        }
    }
    0
}

macro_rules! with_instructions {
    ($name:ident, $features:literal, $add_pairs:expr) => {
        #[target_feature(enable = $features)]
        unsafe fn $name(given: &Arguments, rows: Range<usize>, columns: Range<usize>) {
            // SAFETY: as in `run`.
            unsafe { multiply(given, rows, columns, $add_pairs) }
        }
    };
}

with_instructions!(with_avx2, "avx2", |sum, a, b| _mm256_add_epi32(
    sum,
    _mm256_madd_epi16(a, b)
));
with_instructions!(with_avx_vnni, "avx2,avxvnni", |sum, a, b| {
    _mm256_dpwssd_avx_epi32(sum, a, b)
});
with_instructions!(with_avx512_vnni, "avx512vnni,avx512vl", |sum, a, b| {
    _mm256_dpwssd_epi32(sum, a, b)
});

#[inline(always)]
unsafe fn multiply(
    given: &Arguments,
    rows: Range<usize>,
    columns: Range<usize>,
    add_pairs: impl Fn(__m256i, __m256i, __m256i) -> __m256i + Copy,
) {
    let (depth, right) = (given.depth, given.right.wrapping_add(given.offset));
    // A block of columns, and the next as it is fetched, stay in the second cache.
    let widest = (caches::second_level() / 8 / depth.max(1))
        .next_multiple_of(TILE.1)
        .max(TILE.1);
    for block in pieces(columns.len(), widest, TILE.1) {
        let block = columns.start + block.start..columns.start + block.end;
        let next = right.wrapping_add(block.end * depth).cast();
        let tiles = rows.len().div_ceil(TILE.0) * block.len().div_ceil(TILE.1);
        let bytes = block.len().min(columns.end - block.end) * depth;
        let mut ahead = Ahead::runs(next, 0, 1, bytes, tiles);
        for top in rows.clone().step_by(TILE.0) {
            for first in block.clone().step_by(TILE.1) {
                ahead.step();
                // A smaller tile computes its last row or column again.
                let rows = [0, 1, 2, 3].map(|at| (top + at).min(rows.end - 1));
                let columns = [first, (first + 1).min(block.end - 1)];
                // SAFETY: as in `run`.
                unsafe {
                    let left = rows.map(|row| given.left.add(row * depth));
                    let sums = tile(
                        left,
                        columns.map(|at| right.add(at * depth)),
                        depth,
                        add_pairs,
                    );
                    for row in 0..TILE.0 {
                        for column in 0..TILE.1 {
                            *given
                                .result
                                .add(rows[row] * given.columns + columns[column]) =
                                sums[row][column];
                        }
                    }
                }
            }
        }
    }
}

#[inline(always)]
unsafe fn tile(
    rows: [*const i16; TILE.0],
    columns: [*const i8; TILE.1],
    depth: usize,
    add_pairs: impl Fn(__m256i, __m256i, __m256i) -> __m256i,
) -> [[i32; TILE.1]; TILE.0] {
    // SAFETY: as in `run`.
    unsafe {
        let (mut sums, mut term) = ([[_mm256_setzero_si256(); TILE.1]; TILE.0], 0);
        while term + TERMS <= depth {
            for (at, column) in columns.into_iter().enumerate() {
                let weights = _mm256_cvtepi8_epi16(_mm_loadu_si128(column.add(term).cast()));
                for (sums, row) in sums.iter_mut().zip(rows) {
                    sums[at] =
                        add_pairs(sums[at], weights, _mm256_loadu_si256(row.add(term).cast()));
                }
            }
            term += TERMS;
        }
        let [[a, b], [c, d], [e, f], [g, h]] = sums;
        let top = _mm256_hadd_epi32(_mm256_hadd_epi32(a, b), _mm256_hadd_epi32(c, d));
        let bottom = _mm256_hadd_epi32(_mm256_hadd_epi32(e, f), _mm256_hadd_epi32(g, h));
        let crossed = _mm256_permute2x128_si256::<0x21>(top, bottom);
        let all = _mm256_add_epi32(_mm256_blend_epi32::<0xF0>(top, bottom), crossed);
        let mut totals: [[i32; TILE.1]; TILE.0] = std::mem::transmute(all);
        for term in term..depth {
            for (totals, row) in totals.iter_mut().zip(rows) {
                for (total, column) in totals.iter_mut().zip(columns) {
                    let product = i32::from(*row.add(term)) * i32::from(*column.add(term));
                    *total = product.wrapping_add(*total);
                }
            }
        }
        totals
    }
}
