//! Neighbouring pixels of a depthwise convolution, which share the loads of what they all cover.

use std::ops::Range;

use super::vector::Vector;
use super::window::Axis;

/// Their sums and a line of the widest window fit in the registers of AVX2. It divides the widths
/// that images of 224 pixels shrink to.
pub const PIXELS: usize = 7;

/// Pairs are down and across.
pub struct Strip {
    /// The first pixel's first tap in a line that is inside the image.
    pub image: *const f32,
    pub steps: [isize; 2],
    pub weights: *const f32,
    pub pitches: [usize; 2],
    pub lines: usize,
    /// The columns, counted from that tap, that are inside the image.
    pub inside: Range<usize>,
    pub bias: *const f32,
    pub result: *mut f32,
    pub result_step: isize,
    pub pixels: usize,
}

/// Writes some whole vectors of channels.
pub type Write = unsafe fn(&Strip, channels: usize);

/// The code for a window's lines, if they are of a usual kind.
pub fn writer<V: Vector>(across: &Axis) -> Option<Write> {
    match (across.taps, across.stride, across.dilation) {
        (3, 1, 1) => Some(write::<V, 3, 1>),
        (3, 2, 1) => Some(write::<V, 3, 2>),
        (5, 1, 1) => Some(write::<V, 5, 1>),
        (5, 2, 1) => Some(write::<V, 5, 2>),
        (7, 1, 1) => Some(write::<V, 7, 1>),
        _ => None,
    }
}

/// # Safety
/// The CPU supports `V`, and the strip's memory has these channels.
unsafe fn write<V: Vector, const TAPS: usize, const STRIDE: usize>(strip: &Strip, channels: usize) {
    let is_whole = strip.inside.start == 0 && strip.inside.end >= (PIXELS - 1) * STRIDE + TAPS;
    // SAFETY: the caller's promise.
    unsafe {
        V::enabled(
            #[inline(always)]
            || match is_whole && strip.pixels == PIXELS {
                true => strip.write::<V, TAPS, STRIDE, true>(channels),
                false => strip.write::<V, TAPS, STRIDE, false>(channels),
            },
        )
    }
}

/// Repeats a block for each column that a strip can cover. LLVM would leave so long a loop rolled.
macro_rules! each_column {
    ($column:ident => $body:block) => {
        each_column!($column $body 0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15 16)
    };
    ($column:ident $body:block $($number:literal)*) => {
        $({
            let $column: usize = $number;
            $body
        })*
    };
}

impl Strip {
    #[inline(always)]
    unsafe fn write<V: Vector, const TAPS: usize, const STRIDE: usize, const IS_WHOLE: bool>(
        &self,
        channels: usize,
    ) {
        const { assert!((PIXELS - 1) * STRIDE + TAPS <= 17) };
        // A copy that no store can change stays in registers.
        let Self {
            steps,
            pitches,
            lines,
            result_step,
            pixels,
            ..
        } = *self;
        let inside = (1_u32 << self.inside.end.min(17)) - (1 << self.inside.start.min(17));
        let mut first = 0;
        // SAFETY: as in `write`. Only the columns that are inside the image are read.
        unsafe {
            while first < channels {
                let mut sums = [V::load(self.bias.add(first)); PIXELS];
                let (mut line, mut weights) =
                    (self.image.wrapping_add(first), self.weights.add(first));
                for _ in 0..lines {
                    let mut taps = [V::splat(0.0); TAPS];
                    for (at, tap) in taps.iter_mut().enumerate() {
                        *tap = V::load(weights.add(at * pitches[1]));
                    }
                    each_column!(column => {
                        if column < (PIXELS - 1) * STRIDE + TAPS && (IS_WHOLE || inside >> column & 1 == 1) {
                            let value = V::load(line.wrapping_offset(column as isize * steps[1]));
                            for (pixel, sum) in sums.iter_mut().enumerate() {
                                if let Some(tap) = taps.get(column.wrapping_sub(pixel * STRIDE)) {
                                    *sum = sum.plus_product(value, *tap);
                                }
                            }
                        }
                    });
                    line = line.wrapping_offset(steps[0]);
                    weights = weights.wrapping_add(pitches[0]);
                }
                for (pixel, sum) in sums.into_iter().enumerate() {
                    if IS_WHOLE || pixel < pixels {
                        sum.store(self.result.offset(pixel as isize * result_step).add(first));
                    }
                }
                first += V::LANES;
            }
        }
    }
}
