//! A 3 × 3 convolution by Winograd's F(2 × 2, 3 × 3): a square of four results takes 16
//! multiplications for each channel, and not 36.
//!
//! The 4 × 4 pixels under a square, and each filter, are turned into 16 *points*. Each point is then
//! a matmul of squares by channels by filters, whose sums are turned into the results. The only
//! factors are 1 and 1/2, and a result depends on no pixel outside its own window. Larger squares
//! would lose both of these.

use std::array::from_fn;
use std::cell::RefCell;
use std::mem::MaybeUninit;
use std::ops::Range;

use super::ahead::Ahead;
use super::arguments::Fused;
use super::blocks::{Line, ahead_of, pieces};
use super::caches;
use super::matrix::{LINE, Matrix, Product};
use super::pack;
use super::squares::{Square, points_of_pixels};
use super::tile::{self, ROWS, Run, Tile};
use super::vector::Vector;
use super::window::{Axis, MOST_TERMS, Window};

const TAPS: usize = 9;
const POINTS: usize = 16;
/// It bounds a thread's memory, at 9 MB.
const MOST_CHANNELS: usize = 1024;
/// Turning a filter takes as long as multiplying it with this many squares.
const TURNING_FILTERS: usize = 4;
/// And turning a pixel, on the way in or out, as long as this many multiplications of it.
const TURNING_PIXELS: usize = 6;
/// The most channels of a block of filters.
const DEEPEST: usize = 256;
/// Filters are turned again for each so many squares.
const MOST_SQUARES: usize = 24 * TURNING_FILTERS;

thread_local! {
    static ROOM: RefCell<Vec<Line>> = const { RefCell::new(Vec::new()) };
}

/// How many squares cover the result, if it is quicker by squares. The sizes are the launch's, so
/// every thread decides alike.
pub fn squares(window: &Window, [pixels, filters, channels]: [usize; 3]) -> Option<usize> {
    let fits = |axis: &Axis| (axis.taps, axis.stride, axis.dilation) == (3, 1, 1);
    if !fits(&window.down) || !fits(&window.across) || channels > MOST_CHANNELS {
        return None;
    }
    let (height, width) = (window.down.results, window.across.results);
    let count = pixels.checked_div(height * width)? * height.div_ceil(2) * width.div_ceil(2);
    let turning = TURNING_PIXELS as f64 * (1.0 / filters as f64 + 1.0 / channels as f64);
    let time = (POINTS * (count + TURNING_FILTERS)) as f64 * (1.0 + turning);
    (time < 0.9 * (TAPS * pixels) as f64).then_some(count)
}

/// Computes some squares of a product that has all rows of the launch.
///
/// # Safety
/// As for `entry`, and `squares` has counted these.
pub unsafe fn convolve<V: Vector>(
    fused: &Fused,
    window: &Window,
    product: &Product,
    squares: Range<usize>,
) {
    let pitch = product.depth.next_multiple_of(LINE);
    let deepest = pitch.min(DEEPEST);
    // Four points of a block of filters take a quarter of the second cache.
    let panels = caches::second_level() / 4 / (4 * size_of::<f32>() * deepest * V::COLUMNS);
    let widest = (panels * V::COLUMNS).min(64).max(V::COLUMNS);
    let tallest = squares.len().min(MOST_SQUARES);
    // With a line between them, the points of one element do not compete for a set of the cache.
    let steps = [tallest * pitch, deepest * widest, tallest * widest].map(|step| step + LINE);
    let lengths = [
        pitch,
        widest,
        POINTS * steps[0],
        4 * steps[1],
        POINTS * steps[2],
        usize::from(!fused.is_packed) * TAPS * pitch * widest,
    ];
    ROOM.with_borrow_mut(|room| {
        let lines = lengths.iter().sum::<usize>() / LINE;
        room.resize(lines.max(room.len()), Line([0.0; LINE]));
        room[..pitch / LINE].fill(Line([0.0; LINE]));
        let mut free = room.as_mut_ptr().cast::<f32>();
        let [zeros, bias, pixels, filters, sums, packed] = lengths.map(|length| {
            let start = free;
            free = free.wrapping_add(length);
            start
        });
        let points = |data, row: usize, step| Points {
            first: Matrix {
                data,
                row: row as isize,
                column: 1,
            },
            step,
        };
        for part in pieces(squares.len(), MOST_SQUARES, ROWS) {
            let work = Work {
                fused,
                window,
                squares: squares.start + part.start..squares.start + part.end,
                zeros,
                bias,
                packed,
                pixels: points(pixels, pitch, steps[0]),
                filters: points(filters, V::COLUMNS, steps[1]),
                sums: points(sums, widest, steps[2]),
            };
            // SAFETY: the caller's promise. The room was measured for these squares and blocks.
            unsafe {
                V::enabled(
                    #[inline(always)]
                    || work.run::<V>(product, widest),
                )
            }
        }
    })
}

/// A matrix for each point, `step` elements apart.
struct Points {
    first: Matrix,
    step: usize,
}

impl Points {
    #[inline(always)]
    fn of(&self, point: usize) -> Matrix {
        self.first.from(0, point * self.step)
    }
}

struct Work<'a> {
    fused: &'a Fused<'a>,
    window: &'a Window,
    squares: Range<usize>,
    /// A pixel of padding.
    zeros: *const f32,
    /// The block's bias, and its filters in panels if they do not come so.
    bias: *mut f32,
    packed: *mut f32,
    pixels: Points,
    /// One row of points at a time, in panels.
    filters: Points,
    sums: Points,
}

impl Work<'_> {
    #[inline(always)]
    unsafe fn run<V: Vector>(&self, product: &Product, widest: usize) {
        let mut blocks = pieces(product.columns, widest, V::COLUMNS)
            .map(|columns| product.part(0..product.rows, columns))
            .peekable();
        // SAFETY: as in `convolve`.
        unsafe {
            for (at, square) in self.each_square().enumerate() {
                self.turn_pixels::<V>(product, square, at);
            }
            while let Some(block) = blocks.next() {
                let panels = self.panels::<V>(&block);
                let steps =
                    POINTS * tile::steps::<V>(self.squares.len(), block.columns, block.depth);
                let fetch = |next| ahead_of::<V>(self.fused, next, steps);
                let mut ahead = blocks.peek().map_or(Ahead::nothing(), fetch);
                for channels in pieces(block.depth, DEEPEST, LINE) {
                    self.multiply::<V>(&block, panels, channels, &mut ahead);
                }
                self.write_results::<V>(&block, panels);
            }
            self.finish(product);
        }
    }

    #[inline(always)]
    fn each_square(&self) -> impl Iterator<Item = Square> {
        self.window.squares(self.squares.clone())
    }

    #[inline(always)]
    unsafe fn turn_pixels<V: Vector>(&self, product: &Product, square: Square, at: usize) {
        let covered = self.window.covered(product.left.data, self.zeros, square);
        let whole = product.depth / V::LANES * V::LANES;
        // SAFETY: as in `convolve`.
        unsafe {
            for channel in (0..whole).step_by(V::LANES) {
                self.turn_channels::<V>(&covered, at, channel, V::LANES);
            }
            if whole < product.depth {
                self.turn_channels::<V>(&covered, at, whole, product.depth - whole);
            }
        }
    }

    #[inline(always)]
    unsafe fn turn_channels<V: Vector>(
        &self,
        covered: &[[*const f32; 4]; 4],
        at: usize,
        channel: usize,
        lanes: usize,
    ) {
        // SAFETY: as in `convolve`.
        unsafe {
            let mut lines = [[V::splat(0.0); 4]; 4];
            for (line, pixels) in lines.iter_mut().zip(covered) {
                for (value, pixel) in line.iter_mut().zip(pixels) {
                    *value = V::load_some(pixel.add(channel), lanes);
                }
                *line = points_of_pixels(*line);
            }
            let [a, b, c, d] = lines;
            for column in 0..4 {
                let points = points_of_pixels([a[column], b[column], c[column], d[column]]);
                for (row, point) in points.into_iter().enumerate() {
                    point.store(self.pixels.of(4 * row + column).at(at, channel));
                }
            }
        }
    }

    /// A block's filters in panels, as a packed right operand.
    #[inline(always)]
    unsafe fn panels<V: Vector>(&self, block: &Product) -> Matrix {
        if self.fused.is_packed {
            return block.right;
        }
        // SAFETY: as in `convolve`.
        unsafe {
            pack::clear_last::<V>(TAPS * block.depth, block.columns, self.packed);
            for channels in pieces(block.depth, MOST_TERMS / TAPS, LINE) {
                let target = self.packed.add(channels.start * V::COLUMNS);
                (self.window).pack_filters::<V>(&block.terms(channels), target, block.depth);
            }
        }
        Matrix {
            data: self.packed,
            row: V::COLUMNS as isize,
            column: (TAPS * block.depth) as isize,
        }
    }

    #[inline(always)]
    unsafe fn multiply<V: Vector>(
        &self,
        block: &Product,
        panels: Matrix,
        channels: Range<usize>,
        ahead: &mut Ahead,
    ) {
        for point in 0..POINTS {
            // SAFETY: as in `convolve`.
            unsafe {
                match point {
                    0 => self.turn_filters::<V, 0>(block, panels, &channels),
                    4 => self.turn_filters::<V, 1>(block, panels, &channels),
                    8 => self.turn_filters::<V, 2>(block, panels, &channels),
                    12 => self.turn_filters::<V, 3>(block, panels, &channels),
                    _ => {}
                }
                for rows in tile::cut(self.squares.len()) {
                    let result = self.sums.of(point).from(rows.start, 0);
                    tile::compute::<V>(&mut Tile {
                        result,
                        bias: (channels.start > 0).then_some(result),
                        left: self.pixels.of(point).from(rows.start, channels.start),
                        runs: &[],
                        shift: 0,
                        panel: self.filters.of(point % 4).data,
                        pitch: channels.len(),
                        rows: rows.len(),
                        columns: block.columns.next_multiple_of(V::LANES),
                        depth: channels.len(),
                        ahead,
                    });
                }
            }
        }
    }

    /// Writes one row of the points of some channels of a block's filters.
    #[inline(always)]
    unsafe fn turn_filters<V: Vector, const ROW: usize>(
        &self,
        block: &Product,
        panels: Matrix,
        channels: &Range<usize>,
    ) {
        let (length, step) = (channels.len() * V::COLUMNS, block.depth * V::COLUMNS);
        let targets: [_; 4] = from_fn(|point| self.filters.of(point).data);
        // SAFETY: as in `convolve`.
        unsafe {
            for (panel, column) in (0..block.columns).step_by(V::COLUMNS).enumerate() {
                let taps = panels.at(channels.start, column);
                for at in (0..length).step_by(V::LANES) {
                    let mut line = [V::splat(0.0); 3];
                    for (tap, value) in line.iter_mut().enumerate() {
                        let top = taps.add(tap * step + at);
                        let (middle, bottom) = (top.add(3 * step), top.add(6 * step));
                        *value =
                            points_of_taps([V::load(top), V::load(middle), V::load(bottom)])[ROW];
                    }
                    for (target, value) in targets.into_iter().zip(points_of_taps(line)) {
                        value.store(target.add(panel * length + at));
                    }
                }
            }
        }
    }

    #[inline(always)]
    unsafe fn write_results<V: Vector>(&self, block: &Product, panels: Matrix) {
        // SAFETY: as in `convolve`.
        unsafe {
            for column in 0..block.columns {
                *self.bias.add(column) = block.bias.map_or(0.0, |bias| *bias.at(0, column));
            }
            let (zero, whole) = (V::splat(0.0), block.columns / V::LANES * V::LANES);
            let mut probe = zero; // It stays so while all results are finite.
            for (at, square) in self.each_square().enumerate() {
                let rows = self.window.results(square);
                for column in (0..whole).step_by(V::LANES) {
                    let total = self.write_square::<V>(block, rows, at, column, V::LANES);
                    probe = probe.plus(total.times(zero));
                }
                if whole < block.columns {
                    let total =
                        self.write_square::<V>(block, rows, at, whole, block.columns - whole);
                    probe = probe.plus(total.times(zero));
                }
            }
            if V::totals([probe; 3])[0] != 0.0 {
                self.mend::<V>(block, panels);
            }
        }
    }

    /// Writes a vector of each of a square's results, and gives their sum.
    #[inline(always)]
    unsafe fn write_square<V: Vector>(
        &self,
        block: &Product,
        rows: [Option<usize>; 4],
        at: usize,
        column: usize,
        lanes: usize,
    ) -> V {
        // SAFETY: as in `convolve`.
        unsafe {
            let mut lines = [[V::splat(0.0); 2]; 4];
            for (row, line) in lines.iter_mut().enumerate() {
                let mut sums = [V::splat(0.0); 4];
                for (point, sum) in (4 * row..).zip(&mut sums) {
                    *sum = V::load(self.sums.of(point).at(at, column));
                }
                *line = results_of_points(sums);
            }
            let [a, b, c, d] = lines;
            let left = results_of_points([a[0], b[0], c[0], d[0]]);
            let right = results_of_points([a[1], b[1], c[1], d[1]]);
            let bias = V::load_some(self.bias.add(column), lanes);
            for (row, sum) in rows.into_iter().zip([left[0], right[0], left[1], right[1]]) {
                if let Some(row) = row {
                    sum.plus(bias)
                        .store_some(block.result.at(row, column), lanes);
                }
            }
            left[0].plus(left[1]).plus(right[0].plus(right[1]))
        }
    }

    /// Sums the squares that are not finite again, term by term. A difference of two infinite points
    /// is NaN where the plain sum is infinite, and a point may overflow where no result does.
    #[inline(never)]
    unsafe fn mend<V: Vector>(&self, block: &Product, panels: Matrix) {
        for square in self.each_square() {
            let covered = self.window.covered(block.left.data, self.zeros, square);
            for first in (0..block.columns).step_by(V::COLUMNS) {
                let columns = first..block.columns.min(first + V::COLUMNS);
                let rows = self.window.results(square).into_iter().enumerate();
                let rows = rows.filter_map(|(at, row)| Some((at, row?)));
                let mut places = (rows.clone())
                    .flat_map(|(_, row)| columns.clone().map(move |at| block.result.at(row, at)));
                // SAFETY: as in `convolve`. The sums of the points are no longer needed.
                unsafe {
                    if places.all(|place| (*place).is_finite()) {
                        continue;
                    }
                    let runs: [Run; TAPS] = from_fn(|tap| {
                        from_fn(|at| {
                            MaybeUninit::new(covered[at % 4 / 2 + tap / 3][at % 2 + tap % 3])
                        })
                    });
                    let sums = self.sums.first;
                    let bias = Matrix {
                        data: self.bias.add(first),
                        row: 0,
                        column: 1,
                    };
                    tile::compute::<V>(&mut Tile {
                        result: sums,
                        bias: Some(bias),
                        left: block.left,
                        runs: &runs,
                        shift: 0,
                        panel: panels.at(0, first),
                        pitch: 0,
                        rows: 4,
                        columns: columns.len(),
                        depth: TAPS * block.depth,
                        ahead: &mut Ahead::nothing(),
                    });
                    for (at, row) in rows {
                        let target = block.result.at(row, first);
                        target.copy_from_nonoverlapping(sums.at(at, 0), columns.len());
                    }
                }
            }
        }
    }

    /// Runs the epilogue on the two lines of results that each line of squares has.
    #[inline(always)]
    unsafe fn finish(&self, product: &Product) {
        let (width, last) = (self.window.across.results, self.squares.len() - 1);
        let mut start = None;
        for (at, square) in self.each_square().enumerate() {
            let first = *start.get_or_insert(square);
            if at == last || square.column + 2 >= width {
                let length = width.min(square.column + 2) - first.column;
                for top in self.window.results(first).into_iter().step_by(2).flatten() {
                    // SAFETY: as in `convolve`.
                    unsafe { self.fused.finish(product, top, length) };
                }
                start = None;
            }
        }
    }
}

#[inline(always)]
unsafe fn points_of_taps<V: Vector>([a, b, c]: [V; 3]) -> [V; 4] {
    // SAFETY: as in `convolve`.
    unsafe {
        let ends = a.plus(c).times(V::splat(0.5));
        let (half, less) = (V::splat(0.5), V::splat(-0.5));
        [a, ends.plus_product(b, half), ends.plus_product(b, less), c]
    }
}

#[inline(always)]
unsafe fn results_of_points<V: Vector>([a, b, c, d]: [V; 4]) -> [V; 2] {
    // SAFETY: as in `convolve`.
    unsafe { [a.plus(b.plus(c)), b.minus(c).minus(d)] }
}
