//! A matmul whose result only a depthwise convolution reads, as in an inverted residual.
//!
//! That image is several times as large as those around it. Here a thread computes a few of its
//! lines at a time, which the convolution takes from the cache. It is never stored whole.

use std::cell::RefCell;
use std::ops::Range;

use super::arguments::{self, Arguments, Kind};
use super::blocks::{self, Line};
use super::matrix::LINE;
use super::vector::Vector;
use super::window::Window;
use super::{caches, depthwise, shares};

/// Where a kernel's description lies in its code.
const DESCRIPTION: usize = 32;
/// What a launch returns if it cannot allocate.
const OUT_OF_MEMORY: u32 = 1;

/// `targets/llvm/pairs.py` writes it.
#[repr(C)]
pub struct Description {
    kind: Kind,
    halves: [Half; 2],
}

#[repr(C)]
struct Half {
    /// Its kernel, in bytes from the description.
    start: usize,
    addresses: usize,
    integers: usize,
    /// A bit for each address that is the image's between the two.
    between: usize,
}

thread_local! {
    static ROOM: RefCell<Vec<Line>> = const { RefCell::new(Vec::new()) };
}

/// One of the two, with its arguments.
struct Launch {
    words: Vec<i64>,
    between: usize,
    description: *const arguments::Description,
}

impl Launch {
    /// Its arguments, if the whole image between started at `image`.
    unsafe fn with(&mut self, image: *mut f32) -> Arguments<'_> {
        for at in (0..usize::BITS as usize).filter(|at| self.between >> at & 1 == 1) {
            self.words[at] = image as i64;
        }
        // SAFETY: as in `run`.
        unsafe { Arguments::read(self.words.as_ptr(), self.description) }
    }
}

/// # Safety
/// As for `entry`, of both halves. The words are the addresses of each, and then their integers. The
/// image between them is the matmul's one result, and lies channels-last with no gaps.
pub unsafe fn run<V: Vector>(
    words: *const i64,
    part: usize,
    parts: usize,
    description: *const Description,
) -> u32 {
    // SAFETY: the caller's promise.
    unsafe {
        let halves = &(*description).halves;
        let mut places = [words, words.add(halves[0].addresses + halves[1].addresses)];
        let [mut matmul, mut convolution] = halves.each_ref().map(|half| {
            let mut words = Vec::new();
            for (place, count) in places.iter_mut().zip([half.addresses, half.integers]) {
                words.extend(std::slice::from_raw_parts(*place, count));
                *place = place.add(count);
            }
            let description = description.byte_add(half.start + DESCRIPTION).cast();
            Launch {
                words,
                between: half.between,
                description,
            }
        });
        let first = Arguments::read(matmul.words.as_ptr(), matmul.description).sizes;
        let second = Arguments::read(convolution.words.as_ptr(), convolution.description);
        let Some(&window) = second.fused.window else {
            return 0;
        };
        let lines = second
            .sizes
            .rows
            .checked_div(window.across.results)
            .unwrap_or(0);
        if parts == 0 {
            let worth = shares::worth((1, first.rows, first.columns), first.depth);
            return worth.min(lines.min(1 << 16) as u32);
        }
        let (share, channels) = (
            lines * part / parts..lines * (part + 1) / parts,
            first.columns,
        );
        ROOM.with_borrow_mut(|room| {
            let length = window.across.extent * channels;
            let span = (window.down.taps - 1) * window.down.dilation + 1;
            // The lines take a third of the second cache, if a window's fit in that.
            let fitting = caches::second_level() / 3 / size_of::<f32>() / length.max(1);
            let step = fitting.saturating_sub(span) / window.down.stride + 1;
            let needed = (((step - 1) * window.down.stride + span) * length).div_ceil(LINE);
            if room.try_reserve(needed.saturating_sub(room.len())).is_err() {
                return OUT_OF_MEMORY;
            }
            room.resize(needed.max(room.len()), Line([0.0; LINE]));
            let (room, mut held) = (room.as_mut_ptr().cast::<f32>(), 0..0);
            for band in bands(share, step, window.down.results) {
                let wanted = covered(&window, &band);
                let kept = match held.contains(&wanted.start) {
                    true => held.end - wanted.start,
                    false => 0,
                };
                room.copy_from(room.add((held.len() - kept) * length), kept * length);
                let image = room.wrapping_sub(wanted.start * length);
                let (given, width) = (matmul.with(image), window.across.extent);
                let fresh = (wanted.start + kept) * width..wanted.end * width;
                if !fresh.is_empty() {
                    blocks::multiply::<V>(&given.fused, &given.product(0).part(fresh, 0..channels));
                }
                let (given, width) = (convolution.with(image), window.across.results);
                let results = given
                    .product(0)
                    .part(band.start * width..band.end * width, 0..channels);
                depthwise::convolve::<V>(&given.fused, &window, &results);
                held = wanted;
            }
            0
        })
    }
}

/// Cuts lines of the result, counted through all images, into bands that stay in one image.
fn bands(
    mut lines: Range<usize>,
    longest: usize,
    height: usize,
) -> impl Iterator<Item = Range<usize>> {
    std::iter::from_fn(move || {
        let start = lines.next()?;
        lines.start = (start + longest)
            .min((start / height + 1) * height)
            .min(lines.end);
        Some(start..lines.start)
    })
}

/// The lines of the image, counted likewise, that a band's windows cover.
fn covered(Window { down, .. }: &Window, band: &Range<usize>) -> Range<usize> {
    let (image, first) = (band.start / down.results, band.start % down.results);
    let end = (first + band.len() - 1) * down.stride + (down.taps - 1) * down.dilation + 1;
    let line =
        |padded: usize| image * down.extent + padded.saturating_sub(down.padding).min(down.extent);
    line(first * down.stride)..line(end)
}
