//! A convolution in which each channel has a window of its own. Channels run across the lanes.

use super::arguments::Fused;
use super::blocks::{SCRATCH_ELEMENTS, pieces, scratch};
use super::caches;
use super::matrix::Product;
use super::strips::{self, Strip};
use super::vector::Vector;
use super::window::Window;

/// About how many elements of the result wait for the epilogue. They stay in the nearest cache.
const WAITING: usize = 2048;

/// # Safety
/// As for `entry`. The channels of a pixel are adjacent in the image.
pub unsafe fn convolve<V: Vector>(fused: &Fused, window: &Window, product: &Product) {
    // Each pixel reads all weights of a block. If they overflow the first cache, blocks are made so
    // narrow that it also holds the pixels under the window.
    let fitting = caches::first_level() / size_of::<f32>() / window.taps();
    let widest = match product.columns <= fitting {
        true => fitting,
        false => fitting / 4,
    };
    let room = (SCRATCH_ELEMENTS / (window.taps() + 1) / V::COLUMNS - 1) * V::COLUMNS;
    let widest = widest.next_multiple_of(V::COLUMNS).min(room);
    for columns in pieces(product.columns, widest, V::COLUMNS) {
        let block = product.part(0..product.rows, columns);
        // SAFETY: the caller's promise. The block's taps fit in this thread's scratch memory.
        unsafe {
            V::enabled(
                #[inline(always)]
                || convolve_block::<V>(fused, window, &block, scratch()),
            )
        }
    }
}

#[inline(always)]
unsafe fn convolve_block<V: Vector>(
    fused: &Fused,
    window: &Window,
    block: &Product,
    packed: *mut f32,
) {
    let (channels, taps) = (block.columns, window.taps());
    let pitch = channels.next_multiple_of(V::LANES);
    // SAFETY: as in `convolve`.
    unsafe {
        // A row for each tap, and then one for the bias.
        for tap in 0..taps {
            let weights = block.right.data.wrapping_offset(window.tap_offset(tap));
            for channel in 0..channels {
                *packed.add(tap * pitch + channel) =
                    *weights.offset(channel as isize * block.right.column);
            }
        }
        for channel in 0..channels {
            *packed.add(taps * pitch + channel) =
                block.bias.map_or(0.0, |bias| *bias.at(0, channel));
        }
        let images = block.left.data.wrapping_add(block.first_column);
        let mut pixel = window.pixel(block.first_row);
        let whole_until = window.across.whole_until();
        let by_strips =
            strips::writer::<V>(&window.across).filter(|_| channels.is_multiple_of(V::LANES));
        let band = (WAITING / channels)
            .max(1)
            .next_multiple_of(window.across.results.min(4 * strips::PIXELS));
        for top in (0..block.rows).step_by(band) {
            let height = band.min(block.rows - top);
            let mut row = top;
            while row < top + height {
                let (down, high) = window.down.reach(pixel.row);
                let (across, wide) = window.across.reach(pixel.column);
                let steps = [window.down.tap_step(), window.across.tap_step()];
                let corner = pixel.image as isize * window.image_step + down + across;
                let corner = corner + high.start as isize * steps[0];
                let pixels = (window.across.results - pixel.column).min(top + height - row);
                if let Some(write) = by_strips.filter(|_| pixels > strips::PIXELS / 2) {
                    let strip = Strip {
                        image: images.wrapping_offset(corner),
                        steps,
                        weights: packed.add(high.start * window.across.taps * pitch),
                        pitches: [window.across.taps * pitch, pitch],
                        lines: high.len(),
                        inside: window.across.inside(pixel.column),
                        bias: packed.add(taps * pitch),
                        result: block.result.at(row, 0),
                        result_step: block.result.row,
                        pixels: pixels.min(strips::PIXELS),
                    };
                    write(&strip, channels);
                    (row, pixel.column) = (row + strip.pixels, pixel.column + strip.pixels - 1);
                    window.advance(&mut pixel);
                    continue;
                }
                let first = corner + wide.start as isize * steps[1];
                let mut sums = Sums {
                    image: images.wrapping_offset(first),
                    steps,
                    weights: packed.add((high.start * window.across.taps + wide.start) * pitch),
                    pitches: [window.across.taps * pitch, pitch],
                    counts: [high.len(), wide.len()],
                    bias: packed.add(taps * pitch),
                    result: block.result.at(row, 0),
                    next: [
                        window.across.stride as isize * window.across.image_step,
                        block.result.row,
                    ],
                };
                // The pixels from here on that have the same taps.
                let alike = match wide.len() == window.across.taps {
                    true => (whole_until - pixel.column).min(top + height - row),
                    false => 1,
                };
                let mut left = alike;
                while left >= 4 {
                    sums.write_pixels::<V, 4>(channels);
                    left -= 4;
                }
                if left >= 2 {
                    sums.write_pixels::<V, 2>(channels);
                }
                if left % 2 == 1 {
                    sums.write_pixels::<V, 1>(channels);
                }
                (row, pixel.column) = (row + alike, pixel.column + alike - 1);
                window.advance(&mut pixel);
            }
            fused.finish(block, top, height);
        }
    }
}

/// The sums of pixels in a line, over their taps that are inside the image. Pairs are down and across.
struct Sums {
    image: *const f32,
    steps: [isize; 2],
    weights: *const f32,
    pitches: [usize; 2],
    counts: [usize; 2],
    bias: *const f32,
    result: *mut f32,
    /// From one pixel to the next, in the image and in the result.
    next: [isize; 2],
}

impl Sums {
    /// Writes all channels of `PIXELS` pixels, and moves on past them.
    #[inline(always)]
    unsafe fn write_pixels<V: Vector, const PIXELS: usize>(&mut self, channels: usize) {
        let mut at = 0;
        // SAFETY: as in `convolve`.
        unsafe {
            while PIXELS < 4 && at + 4 * V::LANES <= channels {
                self.write::<V, PIXELS, 4>(at, V::LANES);
                at += 4 * V::LANES;
            }
            while at + 2 * V::LANES <= channels {
                self.write::<V, PIXELS, 2>(at, V::LANES);
                at += 2 * V::LANES;
            }
            if at + V::LANES <= channels {
                self.write::<V, PIXELS, 1>(at, V::LANES);
                at += V::LANES;
            }
            if at < channels {
                self.write::<V, PIXELS, 1>(at, channels - at);
            }
        }
        self.image = self.image.wrapping_offset(PIXELS as isize * self.next[0]);
        self.result = self.result.wrapping_offset(PIXELS as isize * self.next[1]);
    }

    /// Writes `WIDTH` vectors of `lanes` channels each, from the channel `first` on.
    #[inline(always)]
    unsafe fn write<V: Vector, const PIXELS: usize, const WIDTH: usize>(
        &self,
        first: usize,
        lanes: usize,
    ) {
        // SAFETY: as in `convolve`.
        unsafe {
            let mut sums = [[V::splat(0.0); PIXELS]; WIDTH];
            for (vector, sums) in sums.iter_mut().enumerate() {
                *sums = [V::load_some(self.bias.add(first).add(vector * V::LANES), lanes); PIXELS];
            }
            for row in 0..self.counts[0] {
                let mut image = self
                    .image
                    .wrapping_offset(row as isize * self.steps[0] + first as isize);
                let mut weights = self.weights.add(row * self.pitches[0] + first);
                for _ in 0..self.counts[1] {
                    for (vector, sums) in sums.iter_mut().enumerate() {
                        let weight = V::load_some(weights.add(vector * V::LANES), lanes);
                        for (pixel, sum) in (0..).zip(sums) {
                            let source = image.wrapping_offset(pixel * self.next[0]);
                            *sum = sum.plus_product(
                                V::load_some(source.add(vector * V::LANES), lanes),
                                weight,
                            );
                        }
                    }
                    image = image.wrapping_offset(self.steps[1]);
                    weights = weights.wrapping_add(self.pitches[1]);
                }
            }
            for (vector, sums) in sums.into_iter().enumerate() {
                for (pixel, sum) in (0..).zip(sums) {
                    let target = self
                        .result
                        .offset(pixel * self.next[1])
                        .add(first + vector * V::LANES);
                    sum.store_some(target, lanes);
                }
            }
        }
    }
}
