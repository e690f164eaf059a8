//! Copies blocks of the operands into the order in which tiles read them.

use super::formula::Formula;
use super::matrix::{Matrix, Product};
use super::vector::Vector;

/// Writes panels of `V::COLUMNS` columns, one after the other. The last vector is filled up with zeros.
///
/// # Safety
/// `right` has `depth` rows and `columns` columns, and `panels` has room for them all.
#[inline(always)]
pub unsafe fn right<V: Vector>(right: Matrix, depth: usize, columns: usize, panels: *mut f32) {
    // SAFETY: the caller's promise.
    unsafe {
        clear_last::<V>(depth, columns, panels);
        terms::<V>(right, depth, columns, panels, depth, |term| term);
    }
}

/// Fills the last panel with zeros, if its last vector is not full.
///
/// # Safety
/// As for `right`.
#[inline(always)]
pub unsafe fn clear_last<V: Vector>(depth: usize, columns: usize, panels: *mut f32) {
    if !columns.is_multiple_of(V::LANES) {
        let last = columns / V::COLUMNS * V::COLUMNS * depth;
        // SAFETY: the caller's promise.
        unsafe { panels.add(last).write_bytes(0, depth * V::COLUMNS) }
    }
}

/// Writes the `depth` rows of `right` to some rows of panels that have `panel_depth` each.
///
/// # Safety
/// As for `right`.
#[inline(always)]
pub unsafe fn terms<V: Vector>(
    right: Matrix,
    depth: usize,
    columns: usize,
    panels: *mut f32,
    panel_depth: usize,
    row_of: impl Fn(usize) -> usize,
) {
    let place = |term: usize, column: usize| {
        let row = column / V::COLUMNS * panel_depth + row_of(term);
        panels.wrapping_add(row * V::COLUMNS + column % V::COLUMNS)
    };
    let wide = columns / V::LANES * V::LANES;
    // SAFETY: every load is of `V::LANES` elements of one row or one column of `right`.
    unsafe {
        let mut deep = 0;
        if right.column == 1 {
            for term in 0..depth {
                let row = right.at(term, 0);
                for column in (0..wide).step_by(V::LANES) {
                    V::load(row.add(column)).store(place(term, column));
                }
                if wide < columns {
                    V::load_first(row.add(wide), columns - wide).store(place(term, wide));
                }
            }
            return;
        } else if right.row == 1 {
            deep = depth / 4 * 4;
            for column in (0..wide).step_by(V::LANES) {
                let source = right.at(0, column);
                let target = place(0, column).wrapping_sub(row_of(0) * V::COLUMNS);
                for term in (0..deep).step_by(4) {
                    let rows = turned::<V>(source.add(term), right.column);
                    for (at, row) in rows.into_iter().enumerate() {
                        row.store(target.add(row_of(term + at) * V::COLUMNS));
                    }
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
unsafe fn turned<V: Vector>(source: *const f32, pitch: isize) -> [V; 4] {
    // SAFETY: as in `right`.
    unsafe {
        let mut runs = [V::splat(0.0); 4];
        for (at, run) in (0..).zip(&mut runs) {
            *run = V::load_quads(source.offset(at * pitch), 4 * pitch);
        }
        V::turn_quads(runs)
    }
}

/// The most elements of a formula that wait to be packed.
pub const COMPUTED: usize = 256 * 64;

/// As `right`, for an operand whose elements a formula computes into `waiting`.
///
/// # Safety
/// As for `right`, and `waiting` has room for `COMPUTED` elements.
#[inline(always)]
pub unsafe fn computed<V: Vector>(
    formula: &Formula,
    block: &Product,
    panels: *mut f32,
    waiting: *mut f32,
) {
    let (depth, by_columns) = (block.depth, block.right.row == 1);
    // Each call takes lines that are as long as may be.
    let (deepest, widest) = match by_columns {
        true => (256, V::COLUMNS),
        false => (16, 256),
    };
    // SAFETY: the caller's promise.
    unsafe {
        clear_last::<V>(depth, block.columns, panels);
        for column in (0..block.columns).step_by(widest) {
            for term in (0..depth).step_by(deepest) {
                let (height, width) = (
                    deepest.min(depth - term),
                    widest.min(block.columns - column),
                );
                let part = block
                    .terms(term..term + height)
                    .part(0..0, column..column + width);
                let (start, lines, length) = part.right_as_lines();
                formula.run(start, lines, length, Some(waiting));
                let (row, pitch) = if by_columns { (1, height) } else { (width, 1) };
                let elements = Matrix {
                    data: waiting,
                    row: row as isize,
                    column: pitch as isize,
                };
                let target = panels.add(column * depth + term * V::COLUMNS);
                terms::<V>(elements, height, width, target, depth, |term| term);
            }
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
