//! One thread's product, in blocks that fit its caches.

use std::cell::Cell;
use std::ops::Range;

use super::ahead::Ahead;
use super::matrix::Product;
use super::pack::{self, BAND};
use super::tile::{self, COLUMNS, ROWS, Tile};

/// The rows and columns of a region of the result, which stays in a cache until it is complete.
const REGION: (usize, usize) = (768, 512);
/// The most terms and columns of a block of the right operand. Narrow blocks are packed straight
/// into the first cache, and need little fetched before the work can start.
const NARROW: (usize, usize) = (768, 32);
/// For a left operand that is packed again for each block.
const WIDE: (usize, usize) = (256, 256);

const SCRATCH_LINES: usize = WIDE.0 * (WIDE.1 + BAND) / COLUMNS;
const _: () = assert!(NARROW.0 * NARROW.1 <= WIDE.0 * WIDE.1);

#[derive(Clone, Copy)]
#[repr(C, align(64))]
struct Line([f32; COLUMNS]);

thread_local! {
    static SCRATCH: Vec<Cell<Line>> = vec![Cell::new(Line([0.0; COLUMNS])); SCRATCH_LINES];
}

/// # Safety
/// As for `entry`.
pub unsafe fn multiply(product: &Product) {
    let scratch = SCRATCH.with(|lines| lines.as_ptr().cast_mut().cast());
    let mut blocks = blocks(*product).peekable();
    while let Some(block) = blocks.next() {
        // SAFETY: a block is a part of the product, and fits in this thread's scratch memory.
        unsafe { multiply_block(&block, blocks.peek(), scratch) }
    }
}

fn packs_left(product: &Product) -> bool {
    product.left.row == 1 && product.left.column > BAND as isize
}

fn blocks(product: Product) -> impl Iterator<Item = Product> {
    let (deepest, widest) = if packs_left(&product) { WIDE } else { NARROW };
    let regions = pieces(product.rows, REGION.0, BAND).flat_map(move |rows| {
        let columns = pieces(product.columns, REGION.1, COLUMNS);
        columns.map(move |columns| product.part(rows.clone(), columns))
    });
    // With no terms at all, the result is still to be written.
    let layers = regions.flat_map(move |region| {
        let depths = pieces(region.depth.max(1), deepest, COLUMNS);
        depths.map(move |depths| region.terms(depths.start..depths.end.min(region.depth)))
    });
    layers.flat_map(move |layer| {
        let width = (widest * (deepest / layer.depth.max(1))).min(WIDE.1);
        let columns = pieces(layer.columns, width, COLUMNS);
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

#[target_feature(enable = "avx2,fma")]
unsafe fn multiply_block(block: &Product, next: Option<&Product>, scratch: *mut f32) {
    let (rows, columns, depth) = (block.rows, block.columns, block.depth);
    let panels = columns.div_ceil(COLUMNS);
    let tiles = rows.div_ceil(ROWS) * panels;
    let mut ahead = next.map(|next| Ahead::new(next.right, next.depth, next.columns, tiles));
    // SAFETY: the ranges below stay within the block.
    unsafe {
        pack::right(block.right, depth, columns, scratch);
        for top in (0..rows).step_by(BAND) {
            let height = BAND.min(rows - top);
            let mut left = block.left.from(top, 0);
            if packs_left(block) {
                left = pack::left(left, height, depth, scratch.add(depth * panels * COLUMNS));
            }
            let mut row = 0;
            while row < height {
                // Two tiles of four rows keep the multipliers busy, where one of two would not.
                let tall = match height - row {
                    7 | 8 => 4,
                    remaining => remaining.min(ROWS),
                };
                for column in (0..columns).step_by(COLUMNS) {
                    if let Some(ahead) = &mut ahead {
                        ahead.step();
                    }
                    let tile = Tile {
                        result: block.result.from(top + row, column),
                        bias: block.bias.map(|bias| bias.from(top + row, column)),
                        left: left.from(row, 0),
                        panel: scratch.add(column * depth),
                        columns: COLUMNS.min(columns - column),
                        depth,
                    };
                    tile::compute(&tile, tall);
                }
                row += tall;
            }
        }
    }
}
