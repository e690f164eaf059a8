//! The windows of a convolution in two dims, and its operands as blocks of a matmul's.
//!
//! A block's terms are some channels under every tap of the window: tap after tap, with the
//! channels of each side by side.

use std::mem::MaybeUninit;
use std::ops::Range;

use super::matrix::{Matrix, Product};
use super::pack;
use super::tile::{ROWS, Run};
use super::vector::Vector;

pub const MOST_TAPS: usize = 288;
/// The most terms of a block that is packed at the launch, and of a filter that is packed already.
pub const MOST_TERMS: usize = 2 * MOST_TAPS;
pub const MOST_PACKED_TERMS: usize = 8192;

#[derive(Clone, Copy)]
#[repr(C)]
pub struct Axis {
    /// In pixels: of the image, of the result and of the window.
    pub extent: usize,
    pub results: usize,
    pub taps: usize,
    pub stride: usize,
    pub padding: usize,
    pub dilation: usize,
    /// In elements: between two pixels of the image, and between two taps of the weight.
    pub image_step: isize,
    pub weight_step: isize,
}

#[derive(Clone, Copy)]
#[repr(C)]
pub struct Window {
    pub down: Axis,
    pub across: Axis,
    /// In elements, between two images.
    pub image_step: isize,
}

impl Axis {
    /// Where a result's first tap lies in the image, in elements, and the taps that are inside it.
    #[inline(always)]
    pub fn reach(&self, result: usize) -> (isize, Range<usize>) {
        let start = (result * self.stride) as isize - self.padding as isize;
        let room = self.extent as isize - start;
        let taps_within = |pixels: isize| match self.dilation {
            1 => self.taps.min(pixels.max(0) as usize),
            _ => self
                .taps
                .min((pixels.max(0) as usize).div_ceil(self.dilation)),
        };
        let end = taps_within(room);
        (start * self.image_step, taps_within(-start).min(end)..end)
    }

    /// Where a tap of a result's window lies in the image, in elements, if it is inside.
    #[inline(always)]
    pub fn offset(&self, result: usize, tap: usize) -> Option<isize> {
        let pixel = (result * self.stride + tap * self.dilation).wrapping_sub(self.padding);
        (pixel < self.extent).then(|| pixel as isize * self.image_step)
    }

    /// The pixels that are inside the image, counted from a result's first tap.
    #[inline(always)]
    pub fn inside(&self, result: usize) -> Range<usize> {
        let start = result * self.stride;
        self.padding.saturating_sub(start)..(self.extent + self.padding).saturating_sub(start)
    }

    /// The first result from which on the window reaches past the image's end.
    pub fn whole_until(&self) -> usize {
        let span = (self.taps - 1) * self.dilation;
        let starts = (self.extent + self.padding).saturating_sub(span);
        starts.div_ceil(self.stride).min(self.results)
    }

    #[inline(always)]
    pub fn tap_step(&self) -> isize {
        self.dilation as isize * self.image_step
    }
}

/// A pixel of the result.
#[derive(Clone, Copy)]
pub struct Pixel {
    pub image: usize,
    pub row: usize,
    pub column: usize,
}

impl Window {
    #[inline(always)]
    pub fn taps(&self) -> usize {
        self.down.taps * self.across.taps
    }

    pub fn pixel(&self, number: usize) -> Pixel {
        let line = number / self.across.results;
        Pixel {
            image: line / self.down.results,
            row: line % self.down.results,
            column: number % self.across.results,
        }
    }

    #[inline(always)]
    pub fn advance(&self, pixel: &mut Pixel) {
        pixel.column += 1;
        if pixel.column == self.across.results {
            (pixel.column, pixel.row) = (0, pixel.row + 1);
            if pixel.row == self.down.results {
                (pixel.row, pixel.image) = (0, pixel.image + 1);
            }
        }
    }

    /// Where a tap of the weight lies, in elements.
    #[inline(always)]
    pub fn tap_offset(&self, tap: usize) -> isize {
        let (row, column) = (tap / self.across.taps, tap % self.across.taps);
        row as isize * self.down.weight_step + column as isize * self.across.weight_step
    }

    /// Whether the taps of one channel of a filter are adjacent, and the next channel's follow.
    pub fn has_adjacent_taps(&self, weight: Matrix) -> bool {
        let is_adjacent =
            |axis: &Axis, step: usize| axis.taps == 1 || axis.weight_step == step as isize;
        is_adjacent(&self.across, 1)
            && is_adjacent(&self.down, self.across.taps)
            && weight.row == self.taps() as isize
    }

    /// Writes a block's filters as `pack::terms` would, to panels with `pitch` rows for each tap.
    ///
    /// # Safety
    /// The block is a part of the convolution, and `panels` has room for it.
    #[inline(always)]
    pub unsafe fn pack_filters<V: Vector>(&self, block: &Product, panels: *mut f32, pitch: usize) {
        let (taps, channels, columns) = (self.taps(), block.depth, block.columns);
        let depth = taps * channels;
        // SAFETY: the caller's promise. Each term goes to a row of its own.
        unsafe {
            if self.has_adjacent_taps(block.right) {
                let mut rows = [0_u16; MOST_TERMS];
                for (channel, rows) in rows[..depth].chunks_mut(taps).enumerate() {
                    for (tap, row) in rows.iter_mut().enumerate() {
                        *row = (tap * pitch + channel) as u16;
                    }
                }
                let filters = Matrix {
                    row: 1,
                    ..block.right
                };
                let row_of = |term: usize| *rows.get_unchecked(term) as usize;
                return pack::terms::<V>(filters, depth, columns, panels, taps * pitch, row_of);
            }
            for tap in 0..taps {
                let filters = Matrix {
                    data: block.right.data.wrapping_offset(self.tap_offset(tap)),
                    ..block.right
                };
                let row_of = |channel| tap * pitch + channel;
                pack::terms::<V>(filters, channels, columns, panels, taps * pitch, row_of);
            }
        }
    }
}

/// Finds what the windows of a tile's pixels cover, as runs of adjacent elements. The image is
/// read where it lies, and padding from a run of zeros.
pub struct Patches<'a> {
    window: &'a Window,
    image: *const f32,
    channels: usize,
    /// Whether a run is a whole line of the window, or else one tap.
    by_lines: bool,
    whole_until: usize,
    pixel: Pixel,
    /// A run of zeros, and then room for the lines that reach over an edge.
    spare: *mut f32,
    runs: *mut Run,
    /// The pixel that the runs were made for, while those of its line after it can share them.
    shared: Option<usize>,
}

impl<'a> Patches<'a> {
    /// # Safety
    /// A pixel's channels are adjacent, `spare` has room for the terms of `ROWS + 1` pixels, and
    /// `runs` for one for each tap.
    #[inline(always)]
    pub unsafe fn new(
        window: &'a Window,
        block: &Product,
        spare: *mut f32,
        runs: *mut Run,
    ) -> Self {
        // SAFETY: the caller's promise.
        unsafe { spare.write_bytes(0, window.across.taps * block.depth) };
        Self {
            window,
            image: block.left.data,
            channels: block.depth,
            by_lines: window.across.tap_step() == block.depth as isize,
            whole_until: window.across.whole_until(),
            pixel: window.pixel(block.first_row),
            spare,
            runs,
            shared: None,
        }
    }

    /// The runs of the next `count` pixels, and a number of elements to add to each start.
    ///
    /// # Safety
    /// The pixels are the block's, and at most `ROWS`.
    #[inline(always)]
    pub unsafe fn next(&mut self, count: usize) -> (&[Run], isize) {
        let (window, channels) = (self.window, self.channels);
        let (down, across) = (&window.down, &window.across);
        let (line, in_line) = (
            across.taps * channels,
            if self.by_lines { 1 } else { across.taps },
        );
        let (runs, column) = (self.runs.cast::<*const f32>(), self.pixel.column);
        let step = across.stride as isize * across.image_step;
        // SAFETY: the caller's promise. Only taps that are inside the image are pointed at.
        unsafe {
            let length = down.taps * in_line;
            let is_before_edge = column + count <= self.whole_until;
            if let Some(first) = self.shared.filter(|_| is_before_edge) {
                self.pass(count);
                let shift = (column - first) as isize * step;
                return (std::slice::from_raw_parts(self.runs, length), shift);
            }
            self.shared = None;
            let (top, high) = down.reach(self.pixel.row);
            let (left, wide) = across.reach(self.pixel.column);
            let is_inside = (high.len(), wide.len()) == (down.taps, across.taps);
            // Most tiles lie in one line of the result, and reach over no edge.
            if is_inside && is_before_edge {
                let corner = self.pixel.image as isize * window.image_step + top + left;
                for row in 0..down.taps {
                    let first = corner + row as isize * down.tap_step();
                    for tap in 0..in_line {
                        let first =
                            (self.image).wrapping_offset(first + tap as isize * across.tap_step());
                        let start =
                            |at| MaybeUninit::new(first.wrapping_offset(at as isize * step));
                        *self.runs.add(row * in_line + tap) = std::array::from_fn(start);
                    }
                }
                self.shared = Some(column);
                self.pass(count);
                return (std::slice::from_raw_parts(self.runs, length), 0);
            }
            let mut room = self.spare.add(line);
            for number in 0..count {
                let (top, high) = down.reach(self.pixel.row);
                let (left, wide) = across.reach(self.pixel.column);
                let corner = self.pixel.image as isize * window.image_step + top + left;
                let mut first = self.image.wrapping_offset(corner);
                let mut run = runs.add(number);
                for row in 0..down.taps {
                    let inside = if high.contains(&row) {
                        wide.clone()
                    } else {
                        0..0
                    };
                    if !self.by_lines {
                        for tap in 0..across.taps {
                            let start = first.wrapping_offset(tap as isize * across.tap_step());
                            *run.add(tap * ROWS) = if inside.contains(&tap) {
                                start
                            } else {
                                self.spare
                            };
                        }
                    } else if inside.len() == across.taps {
                        *run = first;
                    } else if inside.is_empty() {
                        *run = self.spare;
                    } else {
                        let start = inside.start * channels;
                        room.write_bytes(0, line);
                        let source = first.wrapping_add(start);
                        source.copy_to_nonoverlapping(room.add(start), inside.len() * channels);
                        (*run, room) = (room, room.add(line));
                    }
                    first = first.wrapping_offset(down.tap_step());
                    run = run.add(in_line * ROWS);
                }
                window.advance(&mut self.pixel);
            }
            (std::slice::from_raw_parts(self.runs, length), 0)
        }
    }

    /// Moves on past some pixels of one line.
    #[inline(always)]
    fn pass(&mut self, count: usize) {
        self.pixel.column += count - 1;
        self.window.advance(&mut self.pixel);
        self.shared = self.shared.filter(|_| self.pixel.column > 0);
    }
}
