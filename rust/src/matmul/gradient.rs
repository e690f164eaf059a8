//! The gradient of a convolution's weight, from channels-last images.
//!
//! For each tap it is a matmul of filters by pixels by channels. A 3 × 3 window goes by Winograd's
//! squares where that is quicker, with a matmul for each of the 16 points (see `winograd.rs`).

use std::array::from_fn;
use std::cell::RefCell;
use std::ops::Range;

use super::ahead::Ahead;
use super::blocks::{Line, pieces};
use super::matrix::{LINE, Matrix};
use super::pack::BAND;
use super::squares::points_of_pixels;
use super::tile::{self, Tile};
use super::vector::Vector;
use super::window::Window;
use super::{shares, winograd};

/// The most filters and channels of a block, and the pixels or squares that are summed at a time.
const FILTERS: usize = 3 * BAND;
const CHANNELS: usize = 64;
const TERMS: usize = 128;
/// A line between the matrices of points keeps them from competing for a set of the cache.
const LEFT: usize = FILTERS * TERMS + LINE;
const RIGHT: usize = CHANNELS * TERMS + LINE;
const SUMS: usize = FILTERS * CHANNELS + LINE;
const POINTS: usize = 16;

/// `lowering/weight_gradient.py` writes it. The window's weight is the result.
#[repr(C)]
pub struct Arguments {
    /// The result, the gradient of the convolution's result with no gaps, and the images.
    pub addresses: [*mut f32; 3],
    pub offsets: [isize; 3],
    pub images: usize,
    pub filters: usize,
    pub channels: usize,
    /// In the result, from one filter to the next and from one channel to the next.
    pub steps: [isize; 2],
    pub window: Window,
}

thread_local! {
    static ROOM: RefCell<Vec<Line>> = const { RefCell::new(Vec::new()) };
}

/// # Safety
/// As for `entry`.
pub unsafe fn run<V: Vector>(words: *const i64, part: usize, parts: usize) -> u32 {
    // SAFETY: the caller's promise.
    let given = unsafe { &*words.cast::<Arguments>() };
    let (window, size) = (&given.window, (1, given.filters, given.channels));
    let pixels = given.images * window.down.results * window.across.results;
    if parts == 0 {
        return shares::worth(size, pixels * window.taps());
    }
    let squares = winograd::squares(window, [pixels, given.filters, given.channels]);
    let [result, gradient, images] =
        from_fn(|at| given.addresses[at].wrapping_offset(given.offsets[at]));
    ROOM.with_borrow_mut(|room| {
        let lines = (FILTERS + 4 * (LEFT + RIGHT) + POINTS * SUMS) / LINE;
        room.resize(lines, Line([0.0; LINE]));
        let zeros = room.as_mut_ptr().cast::<f32>();
        let (left, [row, column]) = (zeros.wrapping_add(FILTERS), given.steps);
        let result = Matrix {
            data: result,
            row,
            column,
        };
        for (_, all_filters, all_channels) in shares::share::<V>(size, false, part, parts) {
            for filters in pieces(all_filters.len(), FILTERS, BAND) {
                for channels in pieces(all_channels.len(), CHANNELS, V::COLUMNS) {
                    let (filter, channel) = (
                        all_filters.start + filters.start,
                        all_channels.start + channels.start,
                    );
                    let block = Block {
                        window,
                        result: result.from(filter, channel),
                        gradient: Matrix {
                            data: gradient.wrapping_add(filter),
                            row: given.filters as isize,
                            column: 1,
                        },
                        images: images.wrapping_add(channel),
                        filters: filters.len(),
                        channels: channels.len(),
                        zeros,
                        left,
                        right: left.wrapping_add(4 * LEFT),
                        sums: left.wrapping_add(4 * (LEFT + RIGHT)),
                    };
                    // SAFETY: the caller's promise. No other share has these elements.
                    unsafe { block.compute::<V>(pixels, squares) }
                }
            }
        }
    });
    0
}

/// Some filters and channels. Its unsafe functions need what `run` does.
struct Block<'a> {
    window: &'a Window,
    result: Matrix,
    gradient: Matrix,
    images: *const f32,
    filters: usize,
    channels: usize,
    zeros: *const f32,
    /// Four matrices of filters by terms in bands, and four of terms by channels in panels.
    left: *mut f32,
    right: *mut f32,
    /// A matrix of filters by channels for each point.
    sums: *mut f32,
}

/// Calls `work` with the start and the lanes of each vector in a length.
#[inline(always)]
fn each_vector<V: Vector>(length: usize, mut work: impl FnMut(usize, usize)) {
    let mut at = 0;
    while at + V::LANES <= length {
        work(at, V::LANES);
        at += V::LANES;
    }
    if at < length {
        work(at, length - at);
    }
}

impl Block<'_> {
    unsafe fn compute<V: Vector>(&self, pixels: usize, squares: Option<usize>) {
        // SAFETY: the caller's promise.
        unsafe {
            V::enabled(
                #[inline(always)]
                || {
                    // A difference of two infinite points is NaN where the plain sum is infinite.
                    match squares {
                        Some(count) if self.by_squares::<V>(count) => {}
                        _ => self.by_taps::<V>(pixels),
                    }
                },
            )
        }
    }

    #[inline(always)]
    fn left_at(&self, matrix: usize, term: usize, filter: usize) -> *mut f32 {
        let row = filter / BAND * TERMS + term;
        (self.left).wrapping_add(matrix * LEFT + row * BAND + filter % BAND)
    }

    #[inline(always)]
    fn right_at<V: Vector>(&self, matrix: usize, term: usize, channel: usize) -> *mut f32 {
        let row = channel / V::COLUMNS * TERMS + term;
        (self.right).wrapping_add(matrix * RIGHT + row * V::COLUMNS + channel % V::COLUMNS)
    }

    #[inline(always)]
    fn sums_of(&self, point: usize) -> Matrix {
        Matrix {
            data: self.sums.wrapping_add(point * SUMS),
            row: CHANNELS as isize,
            column: 1,
        }
    }

    /// Adds the product of one of the left matrices and one of the right to a point's sums.
    #[inline(always)]
    unsafe fn multiply<V: Vector>(&self, matrix: usize, point: usize, terms: &Range<usize>) {
        for top in (0..self.filters).step_by(BAND) {
            for rows in tile::cut(BAND.min(self.filters - top)) {
                let result = self.sums_of(point).from(top + rows.start, 0);
                let data = self.left_at(matrix, 0, top + rows.start);
                // SAFETY: the caller's promise.
                unsafe {
                    tile::compute::<V>(&mut Tile {
                        result,
                        bias: (terms.start > 0).then_some(result),
                        left: Matrix {
                            data,
                            row: 1,
                            column: BAND as isize,
                        },
                        runs: &[],
                        shift: 0,
                        panel: self.right_at::<V>(matrix, 0, 0),
                        pitch: TERMS,
                        rows: rows.len(),
                        columns: self.channels.next_multiple_of(V::LANES),
                        depth: terms.len(),
                        ahead: &mut Ahead::nothing(),
                    })
                }
            }
        }
    }

    #[inline(always)]
    unsafe fn write<V: Vector>(
        &self,
        tap: isize,
        filter: usize,
        channel: usize,
        lanes: usize,
        sum: V,
    ) {
        let (first, mut each) = (
            self.result.at(filter, channel).wrapping_offset(tap),
            [0.0; LINE],
        );
        // SAFETY: the caller's promise.
        unsafe {
            if self.result.column == 1 && lanes == V::LANES {
                return sum.store(first);
            }
            sum.store(each.as_mut_ptr());
            for (lane, value) in (0..).zip(&each[..lanes]) {
                *first.offset(lane * self.result.column) = *value;
            }
        }
    }

    #[inline(always)]
    unsafe fn by_taps<V: Vector>(&self, pixels: usize) {
        // SAFETY: the caller's promise.
        unsafe {
            for taps in pieces(self.window.taps(), POINTS, 1) {
                for terms in pieces(pixels, TERMS, 1) {
                    for (term, pixel) in terms.clone().enumerate() {
                        each_vector::<V>(
                            self.filters,
                            #[inline(always)]
                            |at, lanes| {
                                V::load_some(self.gradient.at(pixel, at), lanes)
                                    .store(self.left_at(0, term, at))
                            },
                        );
                    }
                    for (point, tap) in taps.clone().enumerate() {
                        self.copy_pixels::<V>(&terms, tap);
                        self.multiply::<V>(0, point, &terms);
                    }
                }
                for filter in 0..self.filters {
                    for (point, tap) in taps.clone().enumerate() {
                        let tap = self.window.tap_offset(tap);
                        each_vector::<V>(
                            self.channels,
                            #[inline(always)]
                            |at, lanes| {
                                self.write(
                                    tap,
                                    filter,
                                    at,
                                    lanes,
                                    V::load(self.sums_of(point).at(filter, at)),
                                )
                            },
                        );
                    }
                }
            }
        }
    }

    /// Copies what lies under one tap of some results' windows.
    #[inline(always)]
    unsafe fn copy_pixels<V: Vector>(&self, results: &Range<usize>, tap: usize) {
        let (window, width) = (self.window, self.window.across.taps);
        let (mut pixel, down, across) = (window.pixel(results.start), tap / width, tap % width);
        for term in 0..results.len() {
            let offsets = (window.down.offset(pixel.row, down))
                .zip(window.across.offset(pixel.column, across));
            let image = pixel.image as isize * window.image_step;
            let source = offsets.map_or(self.zeros, |(row, column)| {
                self.images.wrapping_offset(image + row + column)
            });
            // SAFETY: the caller's promise.
            each_vector::<V>(
                self.channels,
                #[inline(always)]
                |at, lanes| unsafe {
                    V::load_some(source.add(at), lanes).store(self.right_at::<V>(0, term, at))
                },
            );
            window.advance(&mut pixel);
        }
    }

    /// Says whether all results are finite.
    #[inline(always)]
    unsafe fn by_squares<V: Vector>(&self, count: usize) -> bool {
        // SAFETY: the caller's promise.
        unsafe {
            for terms in pieces(count, TERMS, 1) {
                for row in 0..4 {
                    match row {
                        0 => self.turn::<V, 0>(&terms),
                        1 => self.turn::<V, 1>(&terms),
                        2 => self.turn::<V, 2>(&terms),
                        _ => self.turn::<V, 3>(&terms),
                    }
                    for column in 0..4 {
                        self.multiply::<V>(column, 4 * row + column, &terms);
                    }
                }
            }
            self.write_taps::<V>()
        }
    }

    /// Writes one row of the points of some squares, for their pixels and for their gradients.
    #[inline(always)]
    unsafe fn turn<V: Vector, const ROW: usize>(&self, squares: &Range<usize>) {
        for (term, square) in self.window.squares(squares.clone()).enumerate() {
            let covered = self.window.covered(self.images, self.zeros, square);
            let [a, b, c, d] = (self.window.results(square))
                .map(|pixel| pixel.map_or(self.zeros, |pixel| self.gradient.at(pixel, 0)));
            // SAFETY: the caller's promise.
            unsafe {
                each_vector::<V>(
                    self.channels,
                    #[inline(always)]
                    |at, lanes| {
                        let mut line = [V::splat(0.0); 4];
                        for (column, point) in line.iter_mut().enumerate() {
                            let mut pixels = [*point; 4];
                            for (pixel, starts) in pixels.iter_mut().zip(&covered) {
                                *pixel = V::load_some(starts[column].add(at), lanes);
                            }
                            *point = points_of_pixels(pixels)[ROW];
                        }
                        for (matrix, point) in points_of_pixels(line).into_iter().enumerate() {
                            point.store(self.right_at::<V>(matrix, term, at));
                        }
                    },
                );
                each_vector::<V>(
                    self.filters,
                    #[inline(always)]
                    |at, lanes| {
                        let mut line = [V::splat(0.0); 2];
                        for (point, [top, bottom]) in line.iter_mut().zip([[a, c], [b, d]]) {
                            let pair = [
                                V::load_some(top.add(at), lanes),
                                V::load_some(bottom.add(at), lanes),
                            ];
                            *point = points_of_gradients(pair)[ROW];
                        }
                        for (matrix, point) in points_of_gradients(line).into_iter().enumerate() {
                            point.store(self.left_at(matrix, term, at));
                        }
                    },
                );
            }
        }
    }

    /// Turns the sums of the points into the taps, and says whether all are finite.
    #[inline(always)]
    unsafe fn write_taps<V: Vector>(&self) -> bool {
        let offsets: [isize; 9] = from_fn(|tap| self.window.tap_offset(tap));
        // SAFETY: the caller's promise.
        unsafe {
            let zero = V::splat(0.0);
            let mut probe = zero; // It stays so while all results are finite.
            for filter in 0..self.filters {
                each_vector::<V>(
                    self.channels,
                    #[inline(always)]
                    |at, lanes| {
                        let mut lines = [[zero; 3]; 4];
                        for (row, line) in lines.iter_mut().enumerate() {
                            let mut sums = [zero; 4];
                            for (column, sum) in sums.iter_mut().enumerate() {
                                *sum = V::load(self.sums_of(4 * row + column).at(filter, at));
                            }
                            *line = taps_of_points(sums);
                        }
                        let [a, b, c, d] = lines;
                        for column in 0..3 {
                            let taps = taps_of_points([a[column], b[column], c[column], d[column]]);
                            for (row, tap) in taps.into_iter().enumerate() {
                                self.write(offsets[3 * row + column], filter, at, lanes, tap);
                                probe = probe.plus_product(tap, zero);
                            }
                        }
                    },
                );
            }
            V::totals([probe; 3])[0] == 0.0
        }
    }
}

#[inline(always)]
unsafe fn points_of_gradients<V: Vector>([a, b]: [V; 2]) -> [V; 4] {
    // SAFETY: as in `run`.
    unsafe { [a, a.plus(b), a.minus(b), V::splat(0.0).minus(b)] }
}

#[inline(always)]
unsafe fn taps_of_points<V: Vector>([a, b, c, d]: [V; 4]) -> [V; 3] {
    // SAFETY: as in `run`.
    unsafe {
        let (sum, half) = (b.plus(c), V::splat(0.5));
        [
            a.plus_product(sum, half),
            b.minus(c).times(half),
            d.plus_product(sum, half),
        ]
    }
}
