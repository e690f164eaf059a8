//! Matmuls with int4 weights. A few rows meet them in registers, and more in unpacked panels.

use std::cell::RefCell;
use std::ops::Range;

use super::arguments::{Fused, Kind};
use super::blocks::{self, pieces};
use super::int4_row;
use super::matrix::{Matrix, Product};
use super::nibbles::{ScaleType, Settings, WIDEST_BLOCK, Weight, fetch_ahead_of, halves};
use super::shares;
use super::vector::{Avx2, Vector};

/// Two vectors of sums for each fill the registers of AVX2.
const MOST_DIRECT_ROWS: usize = 6;
const LARGEST_GROUP: usize = 256;
/// The terms of a panel, and the rows that meet it while it is in a cache.
const PANEL: (usize, usize) = (2 * LARGEST_GROUP, 384);

#[repr(C)]
pub struct Description {
    kind: Kind,
    block_width: usize,
    scale_type: ScaleType,
}

/// `lowering/ops/packed_weights.py` writes it. All tensors are contiguous.
#[repr(C)]
struct Arguments {
    result: *mut f32,
    left: *mut f32,
    levels: *const u8,
    scales: *const u8,
    rows: usize,
    columns: usize,
    depth: usize,
    group: usize,
    /// In elements, of the left operand, the levels and the scales.
    offsets: [usize; 3],
}

/// Its unsafe functions need what `run` does, and blocks that the weight has.
struct Matmul {
    result: Matrix,
    left: Matrix,
    rows: usize,
    weight: Weight,
}

#[derive(Default)]
struct Spare {
    group_sums: Vec<f32>,
    panels: Vec<f32>,
}

thread_local! {
    static SPARE: RefCell<Spare> = RefCell::default();
}

/// # Safety
/// As for `entry`. The group is a multiple of 32 that divides the depth and `LARGEST_GROUP`, the
/// columns are a multiple of 16, and a block has 32 or 64.
pub unsafe fn run<V: Vector>(
    words: *const i64,
    part: usize,
    parts: usize,
    description: *const Description,
) -> u32 {
    // SAFETY: the caller's promise.
    let (given, description) = unsafe { (&*words.cast::<Arguments>(), &*description) };
    if parts == 0 {
        return shares::worth((1, given.rows, given.columns), given.depth);
    }
    let by_rows = |data, length: usize| Matrix {
        data,
        row: length as isize,
        column: 1,
    };
    let ([left, levels, scales], scale_type) = (given.offsets, description.scale_type);
    let matmul = Matmul {
        result: by_rows(given.result, given.columns),
        left: by_rows(given.left.wrapping_add(left), given.depth),
        rows: given.rows,
        weight: Weight {
            levels: given.levels.wrapping_add(levels),
            scales: given.scales.wrapping_add(scales * scale_type.bytes()),
            scale_type,
            columns: given.columns,
            depth: given.depth,
            group: given.group,
            block_width: description.block_width,
        },
    };
    let count = given.columns.div_ceil(description.block_width);
    let blocks = count * part / parts..count * (part + 1) / parts;
    // SAFETY: the caller's promise. No other share has these columns of the result.
    SPARE.with_borrow_mut(|spare| unsafe { matmul.multiply::<V>(blocks, spare) });
    0
}

impl Matmul {
    unsafe fn multiply<V: Vector>(&self, mut blocks: Range<usize>, spare: &mut Spare) {
        let (width, is_short) = (self.weight.block_width, self.rows <= MOST_DIRECT_ROWS);
        // SAFETY: the caller's promise. A CPU with AVX-512 has AVX2 as well.
        unsafe {
            if is_short {
                self.sum_groups(&mut spare.group_sums);
            }
            if self.rows == 1 && width == int4_row::WIDTH {
                let whole = blocks.start..blocks.end.min(self.weight.columns / width);
                let row = std::slice::from_raw_parts(self.left.data, self.weight.depth);
                let (sums, result, room) = (&spare.group_sums, self.result.data, &mut spare.panels);
                if int4_row::multiply(&self.weight, whole.clone(), row, sums, result, room) {
                    blocks.start = blocks.start.max(whole.end);
                }
            }
            for rows in pieces(self.rows, PANEL.1, 1) {
                for block in blocks.clone() {
                    let is_done = match is_short && self.weight.columns_of(block).len() == width {
                        true if width < 4 * V::LANES => {
                            self.directly::<Avx2>(block, &spare.group_sums)
                        }
                        true => self.directly::<V>(block, &spare.group_sums),
                        false => false,
                    };
                    if !is_done {
                        self.by_panels::<V>(rows.clone(), block, &mut spare.panels);
                    }
                }
            }
        }
    }

    /// Adds up each group of the left operand.
    unsafe fn sum_groups(&self, sums: &mut Vec<f32>) {
        // SAFETY: the caller's promise.
        let all =
            unsafe { std::slice::from_raw_parts(self.left.data, self.rows * self.weight.depth) };
        sums.clear();
        sums.extend(all.chunks_exact(self.weight.group).map(|terms| {
            let mut lanes = [0.0; 8];
            for terms in terms.chunks_exact(8) {
                (lanes.iter_mut().zip(terms)).for_each(|(lane, term)| *lane += term);
            }
            lanes.iter().sum::<f32>()
        }));
    }

    /// Multiplies by the bare levels, and applies a scale and a zero once for each group. That is
    /// right only for finite numbers, so it says whether all results are.
    unsafe fn directly<V: Vector>(&self, block: usize, group_sums: &[f32]) -> bool {
        let mut is_finite = true;
        // SAFETY: the caller's promise.
        unsafe {
            V::enabled(
                #[inline(always)]
                || {
                    match self.rows {
                        1 => self.tiles::<V, 1, 2>(block, group_sums),
                        2 => self.tiles::<V, 2, 2>(block, group_sums),
                        3 => self.tiles::<V, 3, 1>(block, group_sums),
                        4 => self.tiles::<V, 4, 1>(block, group_sums),
                        5 => self.tiles::<V, 5, 1>(block, group_sums),
                        _ => self.tiles::<V, MOST_DIRECT_ROWS, 1>(block, group_sums),
                    }
                    let columns = self.weight.columns_of(block);
                    for row in 0..self.rows {
                        let first = self.result.at(row, columns.start);
                        let sums = std::slice::from_raw_parts(first, columns.len());
                        is_finite &= sums.iter().fold(true, |all, sum| all & sum.is_finite());
                    }
                },
            );
        }
        is_finite
    }

    #[inline(always)]
    unsafe fn tiles<V: Vector, const ROWS: usize, const VECTORS: usize>(
        &self,
        block: usize,
        group_sums: &[f32],
    ) {
        let weight = &self.weight;
        let (half, groups) = (weight.block_width / 2, weight.depth / weight.group);
        let (mut settings, mut totals) = (Settings::ZERO, [[0.0; WIDEST_BLOCK]; ROWS]);
        // SAFETY: the caller's promise.
        unsafe {
            for group in 0..groups {
                weight.read_settings(group, block, &mut settings);
                let mut first = 0;
                while first < half {
                    let levels = weight.levels_of(block).add(first);
                    let sums = self.sums::<V, ROWS, VECTORS>(levels, group);
                    for (row, sums) in sums.iter().enumerate() {
                        let plain = V::splat(*group_sums.get_unchecked(row * groups + group));
                        for (at, sum) in sums.as_flattened().iter().enumerate() {
                            let column = first + at / 2 * V::LANES + at % 2 * half;
                            let scale = V::load(settings.scales.as_ptr().add(column));
                            let zero = V::load(settings.zeros.as_ptr().add(column));
                            let total = totals[row].as_mut_ptr().add(column);
                            V::load(total)
                                .plus_product(zero, plain)
                                .plus_product(scale, sum.plus_product(plain, V::splat(-8.0)))
                                .store(total);
                        }
                    }
                    first += VECTORS * V::LANES;
                }
            }
            for (row, totals) in totals.iter().enumerate() {
                let first = self.result.at(row, block * weight.block_width);
                first.copy_from_nonoverlapping(totals.as_ptr(), weight.block_width);
            }
        }
    }

    /// Multiplies a group of each row by some vectors of bytes: by their low and high halves.
    #[inline(always)]
    unsafe fn sums<V: Vector, const ROWS: usize, const VECTORS: usize>(
        &self,
        levels: *const u8,
        group: usize,
    ) -> [[[V; 2]; VECTORS]; ROWS] {
        let (half, length) = (self.weight.block_width / 2, self.weight.group);
        // SAFETY: the caller's promise.
        unsafe {
            // A lone row has too few sums to hide their latency, so its odd terms have their own.
            let mut sums = [[[[V::splat(0.0); 2]; VECTORS]; ROWS]; 2];
            let mut term = group * length;
            while term < (group + 1) * length {
                fetch_ahead_of(levels.add(term * half));
                for odd in 0..2 {
                    for vector in 0..VECTORS {
                        let weights =
                            halves::<V>(levels.add((term + odd) * half + vector * V::LANES));
                        for (row, sums) in sums[odd * usize::from(ROWS == 1)].iter_mut().enumerate()
                        {
                            let factor = V::splat(*self.left.at(row, 0).add(term + odd));
                            for (sum, weight) in sums[vector].iter_mut().zip(weights) {
                                *sum = sum.plus_product(factor, weight);
                            }
                        }
                    }
                }
                term += 2;
            }
            let [mut even, odd] = sums;
            if ROWS == 1 {
                let pairs = (even[0].as_flattened_mut().iter_mut()).zip(odd[0].as_flattened());
                for (sum, other) in pairs {
                    *sum = sum.plus(*other);
                }
            }
            even
        }
    }

    /// Unpacks a block into panels, for the float32 kernel.
    unsafe fn by_panels<V: Vector>(&self, rows: Range<usize>, block: usize, spare: &mut Vec<f32>) {
        spare.resize(PANEL.0 * V::COLUMNS.max(WIDEST_BLOCK) + V::LANES, 0.0);
        let start = spare.as_mut_ptr();
        let (columns, depth) = (self.weight.columns_of(block), self.weight.depth);
        let result = self.result.from(rows.start, columns.start);
        // With no terms at all, the result is still to be written.
        for terms in pieces(depth.max(1), PANEL.0, self.weight.group) {
            let terms = terms.start..terms.end.min(depth);
            let panels = Matrix {
                data: start.wrapping_add(start.align_offset(size_of::<V>())),
                row: V::COLUMNS as isize,
                column: terms.len() as isize,
            };
            let product = Product::whole(
                [result, self.left.from(rows.start, terms.start), panels],
                (terms.start > 0).then_some(result),
                [rows.len(), columns.len(), terms.len()],
            );
            let fused = Fused {
                rows: rows.len(),
                depth: terms.len(),
                is_packed: true,
                ..Fused::default()
            };
            // SAFETY: the caller's promise, and the panels have room for these terms.
            unsafe {
                V::enabled(
                    #[inline(always)]
                    || self.unpack::<V>(block, terms, panels),
                );
                blocks::multiply::<V>(&fused, &product);
            }
        }
    }

    #[inline(always)]
    unsafe fn unpack<V: Vector>(&self, block: usize, terms: Range<usize>, panels: Matrix) {
        let (weight, mut settings) = (&self.weight, Settings::ZERO);
        let (levels, half) = (weight.levels_of(block), weight.columns_of(block).len() / 2);
        let place = |term: usize, column: usize| {
            let lane = column % V::COLUMNS;
            (panels.at(term - terms.start, column - lane)).wrapping_add(lane)
        };
        for start in terms.clone().step_by(weight.group) {
            let group = start..start + weight.group;
            // SAFETY: the caller's promise.
            unsafe {
                weight.read_settings(start / weight.group, block, &mut settings);
                let Settings { scales, zeros } = &settings;
                if 2 * half < weight.block_width {
                    for (term, at) in group.flat_map(|term| (0..2 * half).map(move |at| (term, at)))
                    {
                        let level = *levels.add(term * half + at / 2) >> (at % 2 * 4) & 15;
                        *place(term, at) = (f32::from(level) - 8.0).mul_add(scales[at], zeros[at]);
                    }
                    continue;
                }
                for low in (0..half).step_by(V::LANES) {
                    let columns = [low, low + half];
                    let mut factors = [[V::splat(0.0); 2]; 2];
                    for (pair, at) in factors.iter_mut().zip(columns) {
                        *pair = [
                            V::load(scales[at..].as_ptr()),
                            V::load(zeros[at..].as_ptr()),
                        ];
                    }
                    for term in group.clone() {
                        let bytes = levels.add(term * half + low);
                        fetch_ahead_of(bytes);
                        for (at, level) in halves::<V>(bytes).into_iter().enumerate() {
                            let ([scale, zero], centred) =
                                (factors[at], level.plus(V::splat(-8.0)));
                            (zero.plus_product(centred, scale)).store(place(term, columns[at]));
                        }
                    }
                }
            }
        }
    }
}
