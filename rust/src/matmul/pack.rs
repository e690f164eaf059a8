//! Copies blocks of the operands into the order in which tiles read them.

use super::matrix::Matrix;
use super::vector::Vector;

/// Writes panels of `V::COLUMNS` columns, one after the other. The last vector is filled up with zeros.
///
/// # Safety
/// `right` has `depth` rows and `columns` columns, and `panels` has room for them all.
#[inline(always)]
pub unsafe fn right<V: Vector>(right: Matrix, depth: usize, columns: usize, panels: *mut f32) {
    let place = |term: usize, column: usize| {
        panels.wrapping_add((column / V::COLUMNS * depth + term) * V::COLUMNS + column % V::COLUMNS)
    };
    let wide = columns / V::LANES * V::LANES;
    // SAFETY: every load is of `V::LANES` elements of one row or one column of `right`.
    unsafe {
        if wide < columns {
            place(0, columns / V::COLUMNS * V::COLUMNS).write_bytes(0, depth * V::COLUMNS);
        }
        let mut deep = 0;
        if right.column == 1 {
            deep = depth;
            for term in 0..depth {
                let row = right.at(term, 0);
                for column in (0..wide).step_by(V::LANES) {
                    V::load(row.add(column)).store(place(term, column));
                }
            }
        } else if right.row == 1 {
            deep = depth / 4 * 4;
            for column in (0..wide).step_by(V::LANES) {
                let (source, target) = (right.at(0, column), place(0, column));
                for term in (0..deep).step_by(4) {
                    turn::<V>(
                        source.add(term),
                        right.column,
                        target.add(term * V::COLUMNS),
                    );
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

/// Transposes `V::LANES` runs of 4 elements, `pitch` apart, into 4 rows of a panel.
#[inline(always)]
unsafe fn turn<V: Vector>(source: *const f32, pitch: isize, target: *mut f32) {
    // SAFETY: as in `right`.
    unsafe {
        let mut runs = [V::splat(0.0); 4];
        for (at, run) in (0..).zip(&mut runs) {
            *run = V::load_quads(source.offset(at * pitch), 4 * pitch);
        }
        for (at, row) in V::turn_quads(runs).into_iter().enumerate() {
            row.store(target.add(at * V::COLUMNS));
        }
    }
}

/// How many rows of a transposed left operand are copied at a time.
pub const BAND: usize = 48;

/// The same matrix with its columns `BAND` apart. Far apart, they would evict each other.
///
/// # Safety
/// `left` has `rows <= BAND` adjacent rows and `depth` columns, and `band` has room for them.
#[inline(always)]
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
