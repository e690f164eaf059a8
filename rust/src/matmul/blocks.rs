//! One thread's product, in blocks that fit its caches.

use std::cell::Cell;
use std::ops::Range;

use super::ahead::Ahead;
use super::matrix::{LINE, Product};
use super::pack::{self, BAND};
use super::tile::{self, ROWS, Tile};
use super::vector::Vector;

/// The rows and columns of a region of the result, which stays in a cache until it is complete.
const REGION: (usize, usize) = (768, 512);

const SCRATCH_LINES: usize = 256 * (256 + BAND) / LINE;

#[derive(Clone, Copy)]
#[repr(C, align(64))]
struct Line([f32; LINE]);

thread_local! {
    static SCRATCH: Vec<Cell<Line>> = vec![Cell::new(Line([0.0; LINE])); SCRATCH_LINES];
}

/// # Safety
/// As for `entry`.
pub unsafe fn multiply<V: Vector>(product: &Product) {
    const {
        assert!(V::WIDE.0 * (V::WIDE.1 + BAND) <= SCRATCH_LINES * LINE);
        assert!(V::NARROW.0 * V::NARROW.1 <= SCRATCH_LINES * LINE);
    }
    let scratch = SCRATCH.with(|lines| lines.as_ptr().cast_mut().cast());
    let mut blocks = blocks::<V>(*product).peekable();
    while let Some(block) = blocks.next() {
        // SAFETY: a block is a part of the product, and fits in this thread's scratch memory.
        unsafe {
            V::enabled(
                #[inline(always)]
                || multiply_block::<V>(&block, blocks.peek(), scratch),
            )
        }
    }
}

fn packs_left(product: &Product) -> bool {
    product.left.row == 1 && product.left.column > BAND as isize
}

fn blocks<V: Vector>(product: Product) -> impl Iterator<Item = Product> {
    let by_rows = V::PREFERS_LONG_ROWS && product.right.column == 1;
    let (deepest, widest) = if by_rows || packs_left(&product) {
        V::WIDE
    } else {
        V::NARROW
    };
    let regions = pieces(product.rows, REGION.0, BAND).flat_map(move |rows| {
        let columns = pieces(product.columns, REGION.1, V::COLUMNS);
        columns.map(move |columns| product.part(rows.clone(), columns))
    });
    // With no terms at all, the result is still to be written.
    let layers = regions.flat_map(move |region| {
        let depths = pieces(region.depth.max(1), deepest, LINE);
        depths.map(move |depths| region.terms(depths.start..depths.end.min(region.depth)))
    });
    layers.flat_map(move |layer| {
        let width = (widest * (deepest / layer.depth.max(1))).min(V::WIDE.1);
        let columns = pieces(layer.columns, width, V::COLUMNS);
        columns.map(move |columns| layer.part(0..layer.rows, columns))
    })
}

/// Ranges of about the same length, at most `longest`, which `unit` divides as it does each start.
fn pieces(length: usize, longest: usize, unit: usize) -> impl Iterator<Item = Range<usize>> {
    let count = length.div_ceil(longest).max(1);
    let step = length.div_ceil(count).next_multiple_of(unit).max(unit);
    let starts = (0..length).step_by(step);
    starts.map(move |start| start..length.min(start + step))
}

#[inline(always)]
unsafe fn multiply_block<V: Vector>(block: &Product, next: Option<&Product>, scratch: *mut f32) {
    let (rows, columns, depth) = (block.rows, block.columns, block.depth);
    let panels = columns.div_ceil(V::COLUMNS);
    let steps = rows.div_ceil(ROWS) * panels * depth.div_ceil(V::TERMS_BETWEEN_FETCHES);
    let mut ahead = match next {
        Some(next) => Ahead::new(next.right, next.depth, next.columns, steps),
        None => Ahead::new(block.right, 0, 0, steps),
    };
    // SAFETY: the ranges below stay within the block.
    unsafe {
        pack::right::<V>(block.right, depth, columns, scratch);
        for top in (0..rows).step_by(BAND) {
            let height = BAND.min(rows - top);
            let mut left = block.left.from(top, 0);
            if packs_left(block) {
                left = pack::left(
                    left,
                    height,
                    depth,
                    scratch.add(depth * panels * V::COLUMNS),
                );
            }
            let mut row = 0;
            while row < height {
                // Two tiles of four rows keep the multipliers busy, where one of two would not.
                let tall = match height - row {
                    7 | 8 => 4,
                    remaining => remaining.min(ROWS),
                };
                for column in (0..columns).step_by(V::COLUMNS) {
                    let mut tile = Tile {
                        result: block.result.from(top + row, column),
                        bias: block.bias.map(|bias| bias.from(top + row, column)),
                        left: left.from(row, 0),
                        panel: scratch.add(column * depth),
                        rows: tall,
                        columns: V::COLUMNS.min(columns - column),
                        depth,
                        ahead: &mut ahead,
                    };
                    tile::compute::<V>(&mut tile);
                }
                row += tall;
            }
        }
    }
}
