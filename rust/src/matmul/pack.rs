//! Copies blocks of the operands into the order in which tiles read them.

use std::arch::x86_64::*;

use super::matrix::Matrix;
use super::tile::{COLUMNS, LANES};

/// Writes panels of `COLUMNS` columns, one after the other. The last is filled up with zeros.
///
/// # Safety
/// `right` has `depth` rows and `columns` columns, and `panels` has room for them all.
#[target_feature(enable = "avx2,fma")]
pub unsafe fn right(right: Matrix, depth: usize, columns: usize, panels: *mut f32) {
    let place = |term: usize, column: usize| {
        panels.wrapping_add((column / COLUMNS * depth + term) * COLUMNS + column % COLUMNS)
    };
    let wide = columns / LANES * LANES;
    // SAFETY: every load is of `LANES` elements of one row or one column of `right`.
    unsafe {
        if columns % COLUMNS != 0 {
            place(0, columns / COLUMNS * COLUMNS).write_bytes(0, depth * COLUMNS);
        }
        let mut deep = 0;
        if right.column == 1 {
            deep = depth;
            for term in 0..depth {
                let row = right.at(term, 0);
                for column in (0..wide).step_by(LANES) {
                    _mm256_storeu_ps(place(term, column), _mm256_loadu_ps(row.add(column)));
                }
            }
        } else if right.row == 1 {
            deep = depth / 4 * 4;
            for column in (0..wide).step_by(LANES) {
                let (source, target) = (right.at(0, column), place(0, column));
                for term in (0..deep).step_by(4) {
                    turn(source.add(term), right.column, target.add(term * COLUMNS));
                }
            }
        }
        for (terms, columns) in [(deep..depth, 0..wide), (0..depth, wide..columns)] {
            for column in columns {
                for term in terms.clone() {
                    *place(term, column) = *right.at(term, column);
                }
            }
        }
    }
}

/// Transposes 8 runs of 4 elements, `pitch` apart, into 4 rows of a panel.
#[inline(always)]
unsafe fn turn(source: *const f32, pitch: isize, target: *mut f32) {
    // SAFETY: as in `right`.
    unsafe {
        let pair = |at: isize| (source.offset((at + 4) * pitch), source.offset(at * pitch));
        let mut runs = [_mm256_setzero_ps(); 4];
        for (at, run) in runs.iter_mut().enumerate() {
            let (high, low) = pair(at as isize);
            *run = _mm256_loadu2_m128(high, low);
        }
        let [a, b, c, d] = runs;
        let (ab, cd) = (_mm256_unpacklo_ps(a, b), _mm256_unpacklo_ps(c, d));
        _mm256_storeu_ps(target, _mm256_shuffle_ps::<0x44>(ab, cd));
        _mm256_storeu_ps(target.add(COLUMNS), _mm256_shuffle_ps::<0xEE>(ab, cd));
        let (ab, cd) = (_mm256_unpackhi_ps(a, b), _mm256_unpackhi_ps(c, d));
        _mm256_storeu_ps(target.add(2 * COLUMNS), _mm256_shuffle_ps::<0x44>(ab, cd));
        _mm256_storeu_ps(target.add(3 * COLUMNS), _mm256_shuffle_ps::<0xEE>(ab, cd));
    }
}

/// How many rows of a transposed left operand are copied at a time.
pub const BAND: usize = 48;

/// The same matrix with its columns `BAND` apart. Far apart, they would evict each other.
///
/// # Safety
/// `left` has `rows <= BAND` adjacent rows and `depth` columns, and `band` has room for them.
#[target_feature(enable = "avx2,fma")]
pub unsafe fn left(left: Matrix, rows: usize, depth: usize, band: *mut f32) -> Matrix {
    let packed = Matrix {
        data: band,
        row: 1,
        column: BAND as isize,
    };
    for term in 0..depth {
        let (source, target) = (left.at(0, term), packed.at(0, term));
        // SAFETY: the caller's promise. A copy of a known length takes no call.
        unsafe {
            match rows {
                BAND => source
                    .cast::<[f32; BAND]>()
                    .copy_to_nonoverlapping(target.cast(), 1),
                _ => source.copy_to_nonoverlapping(target, rows),
            }
        }
    }
    packed
}
