use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::arguments::{Layout, Sizes};
use super::tests::{PLAIN, kernel};
use super::window::{Axis, Window};
use super::*;

#[repr(C)]
struct Words {
    addresses: [*mut f32; 4],
    sizes: Sizes,
    window: Window,
}

/// Small integers, so that every order of summing gives the same result.
fn integers(count: usize) -> Vec<f32> {
    (0..count)
        .map(|at| (at * at / 5 % 7) as f32 - 3.0)
        .collect()
}

fn layout(row: usize, column: usize) -> Layout {
    Layout {
        offset: 0,
        batch: 0,
        row: row as isize,
        column: column as isize,
    }
}

/// The taps of its weight are adjacent.
fn window_over(
    [height, width, channels]: [usize; 3],
    taps: usize,
    stride: usize,
    padding: usize,
) -> Window {
    let axis = |extent: usize, image_step: usize, weight_step: usize| Axis {
        extent,
        results: (extent + 2 * padding - taps) / stride + 1,
        taps,
        stride,
        padding,
        dilation: 1,
        image_step: image_step as isize,
        weight_step: weight_step as isize,
    };
    Window {
        down: axis(height, width * channels, taps),
        across: axis(width, channels, 1),
        image_step: (height * width * channels) as isize,
    }
}

/// Where the pixel under a tap of a result's window starts, if it is inside the image.
fn under(window: &Window, result: usize, tap: usize) -> Option<usize> {
    let (pixel, Window { down, across, .. }) = (window.pixel(result), window);
    let row = (pixel.row * down.stride + tap / across.taps).wrapping_sub(down.padding);
    let column = (pixel.column * across.stride + tap % across.taps).wrapping_sub(across.padding);
    let number = || (pixel.image * down.extent + row) * across.extent + column;
    (row < down.extent && column < across.extent).then(|| number() * across.image_step as usize)
}

fn is_same((a, b): (&f32, &f32)) -> bool {
    a == b || (a.is_nan() && b.is_nan())
}

/// Channels and filters. With no filters, it is depthwise.
fn widths() -> impl Strategy<Value = (usize, usize)> {
    prop_oneof![
        (1..20_usize, 1..40_usize),
        (24..70_usize, 24..140_usize),
        (257..300_usize, 17..24_usize),
        (1..90_usize, Just(0)),
        ((1..6_usize).prop_map(|vectors| 16 * vectors), Just(0)),
    ]
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 120,
        rng_seed: RngSeed::Fixed(0),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn shares_write_the_convolution(
        (channels, filters) in widths(),
        (taps, stride) in prop_oneof![Just((3, 1)), (1..8_usize, 1..3_usize)],
        [height, width] in [7..10_usize, 7..34_usize],
        images in 1..3_usize,
        padding in 0..3_usize,
        is_packed: bool,
        has_infinity: bool,
        parts in 1..5_i64,
        is_wide: bool,
    ) {
        let Some((entry, panel)) = kernel(is_wide) else { return Ok(()) };
        let is_depthwise = filters == 0;
        let (filters, depth) = if is_depthwise { (channels, 1) } else { (filters, channels) };
        let is_packed = is_packed && !is_depthwise;
        let window = window_over([height, width, channels], taps, stride, padding);
        let rows = images * window.down.results * window.across.results;
        let terms = taps * taps * depth;
        let place = |filter: usize, channel: usize, tap: usize| match is_packed {
            true => filter / panel * panel * terms + (tap * depth + channel) * panel + filter % panel,
            false => filter * terms + channel * taps * taps + tap,
        };
        let mut x = integers(images * height * width * channels);
        if has_infinity {
            x[(2 * width + 3) * channels] = f32::INFINITY;
        }
        let mut weight = integers(filters.next_multiple_of(panel) * terms);
        let (mut bias, mut result) = (integers(filters), vec![0.5; rows * filters]);
        let expected = (0..rows * filters).map(|at| {
            let (filter, mut sum) = (at % filters, bias[at % filters]);
            for tap in 0..taps * taps {
                if let Some(first) = under(&window, at / filters, tap) {
                    let first = first + filter * usize::from(is_depthwise);
                    let term = |channel| x[first + channel] * weight[place(filter, channel, tap)];
                    sum += (0..depth).map(term).sum::<f32>();
                }
            }
            sum
        });
        let expected: Vec<f32> = expected.collect();
        let by_channel = if is_packed { panel } else { taps * taps };
        let arguments = Words {
            addresses: [&mut result, &mut x, &mut weight, &mut bias].map(|x| x.as_mut_ptr()),
            sizes: Sizes {
                batches: 1,
                rows,
                columns: filters,
                depth,
                has_bias: 1,
                layouts: [layout(filters, 1), layout(0, 1), layout(by_channel, terms), layout(0, 1)],
            },
            window,
        };
        let description = Description {
            kind: if is_depthwise { Kind::Depthwise } else { Kind::Convolution },
            is_packed: is_packed.into(),
            ..PLAIN
        };
        for part in 0..parts {
            // SAFETY: the CPU has been checked, and each operand holds all that its layout reaches.
            unsafe { entry((&raw const arguments).cast(), part, parts, &description) };
        }
        prop_assert!(result.iter().zip(&expected).all(is_same));
    }

    #[test]
    fn shares_write_the_gradient_of_the_weight(
        (channels, filters) in prop_oneof![(1..20_usize, 1..20_usize), (40..80_usize, 40..60_usize), (30..34_usize, 145..160_usize)],
        (taps, stride) in prop_oneof![Just((3, 1)), (1..6_usize, 1..3_usize)],
        [height, width] in [5..9_usize, 5..40_usize],
        images in 1..3_usize,
        padding in 0..3_usize,
        has_infinity: bool,
        parts in 1..4_i64,
        is_wide: bool,
    ) {
        let Some((entry, _)) = kernel(is_wide) else { return Ok(()) };
        let window = window_over([height, width, channels], taps, stride, padding);
        let (pixels, taps) = (images * window.down.results * window.across.results, taps * taps);
        let (mut x, mut grad) = (integers(images * height * width * channels), integers(pixels * filters));
        if has_infinity {
            x[(2 * width + 3) * channels] = f32::INFINITY;
        }
        let mut expected = vec![0.0; filters * channels * taps];
        for (pixel, tap) in (0..pixels * taps).map(|at| (at / taps, at % taps)) {
            let Some(first) = under(&window, pixel, tap) else { continue };
            for (filter, sums) in expected.chunks_mut(channels * taps).enumerate() {
                for channel in 0..channels {
                    sums[channel * taps + tap] += grad[pixel * filters + filter] * x[first + channel];
                }
            }
        }
        let mut result = vec![0.5; expected.len()];
        let arguments = gradient::Arguments {
            addresses: [&mut result, &mut grad, &mut x].map(|x| x.as_mut_ptr()),
            offsets: [0; 3],
            images,
            filters,
            channels,
            steps: [(channels * taps) as isize, taps as isize],
            window,
        };
        let description = Description { kind: Kind::WeightGradient, ..PLAIN };
        for part in 0..parts {
            // SAFETY: the CPU has been checked, and each operand holds all that its layout reaches.
            unsafe { entry((&raw const arguments).cast(), part, parts, &description) };
        }
        prop_assert!(result.iter().zip(&expected).all(is_same));
    }
}
