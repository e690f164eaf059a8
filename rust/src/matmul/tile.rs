//! The innermost loop: a tile of the result, held in registers.

use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
use std::mem::MaybeUninit;
use std::ops::Range;

use super::ahead::Ahead;
use super::matrix::{LINE, Matrix};
use super::pack::BAND;
use super::vector::Vector;

pub const ROWS: usize = 6;

const UNROLL: usize = 4;
/// A long burst of fetches fills the core's queue of misses, and stalls it.
const TERMS_BETWEEN_FETCHES: usize = 32;

/// Where some terms of each row start. Only the tile's own rows are filled in.
pub type Run = [MaybeUninit<*const f32>; ROWS];

/// Some rows of the result, which are computed a panel's width at a time.
pub struct Tile<'a> {
    pub result: Matrix,
    pub bias: Option<Matrix>,
    pub left: Matrix,
    /// If there are any, they take the place of `left`, and share the terms equally.
    pub runs: &'a [Run],
    /// In elements. It is added to where they start.
    pub shift: isize,
    /// Panels of `depth` rows, each of `Vector::COLUMNS` elements, that start `pitch` rows apart.
    pub panel: *const f32,
    pub pitch: usize,
    pub rows: usize,
    pub columns: usize,
    pub depth: usize,
    pub ahead: &'a mut Ahead,
}

/// The rows of each tile. The last few are evened out, since a low one leaves the multipliers idle.
#[inline(always)]
pub fn cut(rows: usize) -> impl Iterator<Item = Range<usize>> {
    let (count, mut top) = (rows.div_ceil(ROWS), 0);
    (0..count).map(move |at| {
        let start = top;
        top += match count - at {
            tiles @ 1..ROWS => (rows - top).div_ceil(tiles),
            _ => ROWS,
        };
        start..top
    })
}

/// How often the tiles of a block pause to fetch the next block.
#[inline(always)]
pub fn steps<V: Vector>(rows: usize, columns: usize, depth: usize) -> usize {
    rows.div_ceil(ROWS) * columns.div_ceil(V::COLUMNS) * depth.div_ceil(TERMS_BETWEEN_FETCHES)
}

/// # Safety
/// The tile has from 1 to `ROWS` rows, and its matrices hold all that it reaches.
#[inline(always)]
pub unsafe fn compute<V: Vector>(tile: &mut Tile) {
    // SAFETY: the caller's promise.
    unsafe {
        while tile.columns > 0 {
            match tile.columns.min(V::COLUMNS).div_ceil(V::LANES) {
                4 => compute_vectors::<V, 4>(tile),
                3 => compute_vectors::<V, 3>(tile),
                2 => compute_vectors::<V, 2>(tile),
                _ => compute_vectors::<V, 1>(tile),
            }
        }
    }
}

#[inline(always)]
unsafe fn compute_vectors<V: Vector, const WIDTH: usize>(tile: &mut Tile) {
    // SAFETY: as in `compute`.
    unsafe {
        V::enabled(
            #[inline(always)]
            || match tile.rows {
                6 => compute_panels::<V, 6, WIDTH>(tile),
                5 => compute_panels::<V, 5, WIDTH>(tile),
                4 => compute_panels::<V, 4, WIDTH>(tile),
                3 => compute_panels::<V, 3, WIDTH>(tile),
                2 => compute_panels::<V, 2, WIDTH>(tile),
                _ => compute_panels::<V, 1, WIDTH>(tile),
            },
        )
    }
}

/// Computes the next panel and the full ones after it. With few terms, a call for each would show.
#[inline(always)]
unsafe fn compute_panels<V: Vector, const HEIGHT: usize, const WIDTH: usize>(strip: &mut Tile) {
    // A copy that no store can change stays in registers.
    let mut tile = Tile {
        ahead: &mut *strip.ahead,
        ..*strip
    };
    loop {
        // SAFETY: as in `compute`.
        unsafe { compute_rows::<V, HEIGHT, WIDTH>(&mut tile) };
        tile.columns = tile.columns.saturating_sub(V::COLUMNS);
        tile.result = tile.result.from(0, V::COLUMNS);
        tile.bias = tile.bias.map(|bias| bias.from(0, V::COLUMNS));
        tile.panel = tile.panel.wrapping_add(V::COLUMNS * tile.pitch);
        if tile.columns < V::COLUMNS {
            (strip.columns, strip.result, strip.bias, strip.panel) =
                (tile.columns, tile.result, tile.bias, tile.panel);
            return;
        }
    }
}

#[inline(always)]
unsafe fn compute_rows<V: Vector, const HEIGHT: usize, const WIDTH: usize>(tile: &mut Tile) {
    let Tile {
        result,
        bias,
        left,
        columns,
        ..
    } = *tile;
    // SAFETY: every access is to an element of the tile's matrices, or of its panel.
    unsafe {
        for row in 0..HEIGHT {
            for line in 0..(WIDTH * V::LANES).div_ceil(LINE) {
                _mm_prefetch::<_MM_HINT_T0>(result.at(row, 0).wrapping_add(line * LINE).cast());
            }
        }
        // Where a stride is known, addresses take fewer instructions.
        let (row, column) = (1, BAND as isize);
        let sums: [[V; WIDTH]; HEIGHT] = if !tile.runs.is_empty() {
            sums_of_runs(tile)
        } else if left.column == 1 {
            sums(Matrix { column: 1, ..left }, tile)
        } else if (left.row, left.column) == (row, column) {
            sums(
                Matrix {
                    row,
                    column,
                    ..left
                },
                tile,
            )
        } else {
            sums(left, tile)
        };
        if columns < WIDTH * V::LANES || bias.is_some_and(|bias| !matches!(bias.column, 0 | 1)) {
            let spilled = sums; // A copy, so that the sums themselves stay in registers.
            return finish_each(result, bias, columns.min(WIDTH * V::LANES), &spilled);
        }
        let mut sums = sums;
        match bias {
            None => {}
            Some(bias) if bias.column == 0 => add_bias(
                &mut sums,
                #[inline(always)]
                |row, _| V::splat(*bias.at(row, 0)),
            ),
            Some(bias) => add_bias(
                &mut sums,
                #[inline(always)]
                |row, at| V::load(bias.at(row, 0).add(at * V::LANES)),
            ),
        }
        for (row, vectors) in sums.into_iter().enumerate() {
            for (at, sum) in vectors.into_iter().enumerate() {
                sum.store(result.at(row, 0).add(at * V::LANES));
            }
        }
    }
}

#[inline(always)]
unsafe fn add_bias<V: Vector, const HEIGHT: usize, const WIDTH: usize>(
    sums: &mut [[V; WIDTH]; HEIGHT],
    bias: impl Fn(usize, usize) -> V,
) {
    for (row, vectors) in sums.iter_mut().enumerate() {
        for (at, sum) in vectors.iter_mut().enumerate() {
            // SAFETY: as in `compute_rows`.
            *sum = unsafe { sum.plus(bias(row, at)) };
        }
    }
}

#[inline(always)]
unsafe fn sums<V: Vector, const HEIGHT: usize, const WIDTH: usize>(
    mut left: Matrix,
    tile: &mut Tile,
) -> [[V; WIDTH]; HEIGHT] {
    // SAFETY: as in `compute_rows`.
    unsafe {
        let mut sums = [[V::splat(0.0); WIDTH]; HEIGHT];
        let (mut panel, mut rounds) = (tile.panel, tile.depth / UNROLL);
        while rounds > 0 {
            tile.ahead.step();
            let stretch = rounds.min(TERMS_BETWEEN_FETCHES / UNROLL);
            for _ in 0..stretch {
                add_terms::<V, HEIGHT, WIDTH, UNROLL>(&mut sums, |i, k| left.at(i, k), panel);
                (left, panel) = (left.from(0, UNROLL), panel.add(UNROLL * V::COLUMNS));
            }
            rounds -= stretch;
        }
        for _ in 0..tile.depth % UNROLL {
            add_terms::<V, HEIGHT, WIDTH, 1>(&mut sums, |i, k| left.at(i, k), panel);
            (left, panel) = (left.from(0, 1), panel.add(V::COLUMNS));
        }
        sums
    }
}

#[inline(always)]
unsafe fn sums_of_runs<V: Vector, const HEIGHT: usize, const WIDTH: usize>(
    tile: &mut Tile,
) -> [[V; WIDTH]; HEIGHT] {
    // SAFETY: as in `compute_rows`.
    unsafe {
        let mut sums = [[V::splat(0.0); WIDTH]; HEIGHT];
        let (mut panel, length) = (
            tile.panel,
            (tile.depth as u32 / tile.runs.len() as u32) as usize,
        );
        for run in tile.runs {
            let starts: [*const f32; HEIGHT] =
                std::array::from_fn(|row| run[row].assume_init().offset(tile.shift));
            let mut term = 0;
            while term + UNROLL <= length {
                tile.ahead.step();
                let pause = length.min(term + TERMS_BETWEEN_FETCHES);
                while term + UNROLL <= pause {
                    let left = |row: usize, at: usize| starts[row].add(term + at);
                    add_terms::<V, HEIGHT, WIDTH, UNROLL>(&mut sums, left, panel);
                    (term, panel) = (term + UNROLL, panel.add(UNROLL * V::COLUMNS));
                }
            }
            while term < length {
                add_terms::<V, HEIGHT, WIDTH, 1>(&mut sums, |row, _| starts[row].add(term), panel);
                (term, panel) = (term + 1, panel.add(V::COLUMNS));
            }
        }
        sums
    }
}

#[inline(always)]
unsafe fn add_terms<V: Vector, const HEIGHT: usize, const WIDTH: usize, const TERMS: usize>(
    sums: &mut [[V; WIDTH]; HEIGHT],
    left: impl Fn(usize, usize) -> *const f32,
    panel: *const f32,
) {
    for term in 0..TERMS {
        // SAFETY: as in `compute_rows`.
        unsafe {
            let right = panel
                .add(term * V::COLUMNS)
                .cast::<[V; WIDTH]>()
                .read_unaligned();
            for (row, vectors) in sums.iter_mut().enumerate() {
                let factor = V::splat(*left(row, term));
                for at in 0..WIDTH {
                    vectors[at] = vectors[at].plus_product(factor, right[at]);
                }
            }
        }
    }
}

/// For a last vector that is not full, and for a bias with gaps.
#[inline(never)]
unsafe fn finish_each<V: Vector, const WIDTH: usize>(
    result: Matrix,
    bias: Option<Matrix>,
    columns: usize,
    sums: &[[V; WIDTH]],
) {
    for (row, vectors) in sums.iter().enumerate() {
        let (source, target) = (vectors.as_ptr().cast::<f32>(), result.at(row, 0));
        // SAFETY: as in `compute_rows`.
        unsafe {
            let Some(bias) = bias else {
                source.copy_to_nonoverlapping(target, columns);
                continue;
            };
            for column in 0..columns {
                *target.add(column) = *source.add(column) + *bias.at(row, column);
            }
        }
    }
}
