//! One thread's product, in blocks that fit its caches.

use std::cell::Cell;
use std::ops::Range;

use super::ahead::Ahead;
use super::arguments::Fused;
use super::dots;
use super::matrix::{LINE, Matrix, Product};
use super::pack::{self, BAND, COMPUTED};
use super::tile::{self, ROWS, Run, Tile};
use super::vector::Vector;
use super::window::{MOST_PACKED_TERMS, MOST_TAPS, MOST_TERMS, Patches};

/// The rows and columns of a region of the result, which stays in a cache until it is complete.
const REGION: (usize, usize) = (768, 512);
/// The most columns of a convolution's block that has `MOST_TERMS` terms.
const FILTERS: usize = 128;

/// The most terms and columns of a block for `dots`.
const DOTS: (usize, usize) = (1024, 48);

pub const SCRATCH_ELEMENTS: usize = 256 * (256 + BAND) + COMPUTED;

/// A convolution keeps its runs at the end of the scratch memory.
const FIRST_RUN: usize = SCRATCH_ELEMENTS - MOST_TAPS * size_of::<Run>() / size_of::<f32>();

#[derive(Clone, Copy)]
#[repr(C, align(64))]
pub struct Line(pub [f32; LINE]);

thread_local! {
    static SCRATCH: Vec<Cell<Line>> = vec![Cell::new(Line([0.0; LINE])); SCRATCH_ELEMENTS / LINE];
}

/// This thread's `SCRATCH_ELEMENTS` elements.
pub fn scratch() -> *mut f32 {
    SCRATCH.with(|lines| lines.as_ptr().cast_mut().cast())
}

/// # Safety
/// As for `entry`.
pub unsafe fn multiply<V: Vector>(fused: &Fused, product: &Product) {
    const {
        assert!(V::WIDE.0 * (V::WIDE.1 + BAND) + COMPUTED <= SCRATCH_ELEMENTS);
        assert!(V::NARROW.0 * V::NARROW.1 + COMPUTED <= SCRATCH_ELEMENTS);
        assert!(MOST_TERMS * (FILTERS + ROWS + 1) <= FIRST_RUN);
        assert!(MOST_PACKED_TERMS * (ROWS + 1) <= FIRST_RUN);
    }
    let scratch = scratch();
    let mut blocks = blocks::<V>(fused, *product).peekable();
    while let Some(block) = blocks.next() {
        // SAFETY: a block is a part of the product, and fits in this thread's scratch memory.
        unsafe {
            if dots::suit(fused, product) {
                V::enabled(
                    #[inline(always)]
                    || dot_block::<V>(fused, &block, blocks.peek(), scratch),
                );
                continue;
            }
            V::enabled(
                #[inline(always)]
                || multiply_block::<V>(fused, &block, blocks.peek(), scratch),
            )
        }
    }
}

fn packs_left(product: &Product) -> bool {
    product.left.row == 1 && product.left.column > BAND as isize
}

fn blocks<V: Vector>(fused: &Fused, product: Product) -> impl Iterator<Item = Product> {
    let by_rows = V::PREFERS_LONG_ROWS && product.right.column == 1;
    let unit = fused
        .right
        .as_ref()
        .map_or(LINE, |formula| formula.unit().max(LINE));
    let (deepest, unit, widest, at_most) = match fused.window {
        Some(window) if fused.is_packed => {
            let fitting = MOST_TERMS * FILTERS / 2 / (window.taps() * product.depth);
            let filters = fitting.next_multiple_of(V::COLUMNS).max(V::COLUMNS);
            (product.depth, 1, filters, filters)
        }
        Some(window) => {
            let channels = MOST_TERMS / window.taps();
            let unit = if channels >= LINE { LINE } else { 1 };
            (channels / unit * unit, unit, FILTERS, FILTERS)
        }
        None if dots::suit(fused, &product) => {
            let columns = DOTS.1.next_multiple_of(V::COLUMNS);
            (DOTS.0, unit, columns, columns)
        }
        None if by_rows || packs_left(&product) => (V::WIDE.0, unit, V::WIDE.1, V::WIDE.1),
        None => (V::NARROW.0, unit, V::NARROW.1, V::WIDE.1),
    };
    let regions = pieces(product.rows, REGION.0, BAND).flat_map(move |rows| {
        let columns = pieces(product.columns, REGION.1, V::COLUMNS);
        columns.map(move |columns| product.part(rows.clone(), columns))
    });
    // With no terms at all, the result is still to be written.
    let layers = regions.flat_map(move |region| {
        let depths = pieces(region.depth.max(1), deepest, unit);
        depths.map(move |depths| region.terms(depths.start..depths.end.min(region.depth)))
    });
    layers.flat_map(move |layer| {
        let width = (widest * (deepest / layer.depth.max(1))).min(at_most);
        let columns = pieces(layer.columns, width, V::COLUMNS);
        columns.map(move |columns| layer.part(0..layer.rows, columns))
    })
}

/// Ranges of about the same length, at most `longest`, which `unit` divides as it does each start.
pub fn pieces(length: usize, longest: usize, unit: usize) -> impl Iterator<Item = Range<usize>> {
    let count = length.div_ceil(longest).max(1);
    let step = length.div_ceil(count).next_multiple_of(unit).max(unit);
    let starts = (0..length).step_by(step);
    starts.map(move |start| start..length.min(start + step))
}

/// Fetches what the right operand of the next block is made from.
pub fn ahead_of<V: Vector>(fused: &Fused, next: &Product, steps: usize) -> Ahead {
    match (&fused.right, fused.window) {
        (_, window) if fused.is_packed => {
            let (row, taps) = (4 * V::COLUMNS, window.map_or(1, |window| window.taps()));
            let (pitch, panels) = (
                next.right.column * row as isize,
                next.columns.div_ceil(V::COLUMNS),
            );
            Ahead::runs(
                next.right.data.cast(),
                pitch,
                panels,
                next.depth * taps * row,
                steps,
            )
        }
        (Some(formula), _) => {
            let (start, lines, length) = next.right_as_lines();
            formula.ahead(start, lines, length, steps)
        }
        (_, Some(window)) if window.has_adjacent_taps(next.right) => {
            let filters = Matrix {
                row: 1,
                ..next.right
            };
            Ahead::new(filters, next.depth * window.taps(), next.columns, steps)
        }
        (_, Some(_)) => Ahead::nothing(),
        _ => Ahead::new(next.right, next.depth, next.columns, steps),
    }
}

#[inline(always)]
unsafe fn dot_block<V: Vector>(
    fused: &Fused,
    block: &Product,
    next: Option<&Product>,
    scratch: *mut f32,
) {
    let steps = dots::steps(block);
    let mut ahead = next.map_or(Ahead::nothing(), |next| ahead_of::<V>(fused, next, steps));
    // SAFETY: as in `multiply`.
    unsafe {
        dots::multiply::<V>(fused, block, &mut ahead, scratch);
        if block.first_term + block.depth == fused.depth {
            fused.finish(block, 0, block.rows);
        }
    }
}

#[inline(always)]
unsafe fn multiply_block<V: Vector>(
    fused: &Fused,
    block: &Product,
    next: Option<&Product>,
    scratch: *mut f32,
) {
    let (rows, columns, window) = (block.rows, block.columns, fused.window);
    let depth = block.depth * window.map_or(1, |window| window.taps());
    let panels = columns.div_ceil(V::COLUMNS);
    let steps = tile::steps::<V>(rows, columns, depth);
    let mut ahead = next.map_or(Ahead::nothing(), |next| ahead_of::<V>(fused, next, steps));
    let completes = block.first_term + block.depth == fused.depth;
    // SAFETY: the ranges below stay within the block.
    unsafe {
        let (panel, pitch, spare) = match fused.is_packed {
            true => (block.right.data, block.right.column as usize, scratch),
            false => (scratch, depth, scratch.add(depth * panels * V::COLUMNS)),
        };
        let mut patches =
            window.map(|window| Patches::new(window, block, spare, scratch.add(FIRST_RUN).cast()));
        match (&fused.right, window) {
            _ if fused.is_packed => {}
            (Some(formula), _) => pack::computed::<V>(formula, block, scratch, spare),
            (_, Some(window)) => {
                pack::clear_last::<V>(depth, columns, scratch);
                window.pack_filters::<V>(block, scratch, block.depth)
            }
            _ => pack::right::<V>(block.right, depth, columns, scratch),
        }
        let mut top = 0;
        while top < rows {
            // The last band has enough rows for tiles that are nearly full.
            let height = match rows - top {
                remaining @ ..=BAND => remaining,
                remaining if remaining < BAND + BAND / 2 => BAND / 2,
                _ => BAND,
            };
            let mut band = block.left.from(top, 0);
            if packs_left(block) {
                band = pack::left(band, height, depth, spare);
            }
            for rows in tile::cut(height) {
                let (row, tall) = (rows.start, rows.len());
                let (runs, shift) = patches
                    .as_mut()
                    .map_or((&[][..], 0), |patches| patches.next(tall));
                tile::compute::<V>(&mut Tile {
                    result: block.result.from(top + row, 0),
                    bias: block.bias.map(|bias| bias.from(top + row, 0)),
                    left: band.from(row, 0),
                    runs,
                    shift,
                    panel,
                    pitch,
                    rows: tall,
                    columns,
                    depth,
                    ahead: &mut ahead,
                });
            }
            if completes {
                fused.finish(block, top, height);
            }
            top += height;
        }
    }
}
