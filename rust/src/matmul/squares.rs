//! The squares of four results by which Winograd's F(2 × 2, 3 × 3) goes over an image.

use std::array::from_fn;
use std::ops::Range;

use super::vector::Vector;
use super::window::{Axis, Pixel, Window};

/// The first result of a square.
pub type Square = Pixel;

impl Window {
    #[inline(always)]
    pub fn squares(&self, numbers: Range<usize>) -> impl Iterator<Item = Square> {
        let (height, width) = (self.down.results, self.across.results);
        let line = numbers.start / width.div_ceil(2);
        let mut next = Square {
            image: line / height.div_ceil(2),
            row: line % height.div_ceil(2) * 2,
            column: numbers.start % width.div_ceil(2) * 2,
        };
        numbers.map(move |_| {
            let square = next;
            next.column += 2;
            if next.column >= width {
                (next.column, next.row) = (0, next.row + 2);
                if next.row >= height {
                    (next.row, next.image) = (0, next.image + 1);
                }
            }
            square
        })
    }

    /// Where each of the pixels under a square starts, row by row. Padding starts at `zeros`.
    #[inline(always)]
    pub fn covered(
        &self,
        images: *const f32,
        zeros: *const f32,
        square: Square,
    ) -> [[*const f32; 4]; 4] {
        let offsets = |axis: &Axis, first: usize| -> [Option<isize>; 4] {
            from_fn(|at| axis.offset(first, at))
        };
        let image = square.image as isize * self.image_step;
        let columns = offsets(&self.across, square.column);
        offsets(&self.down, square.row).map(|row| {
            columns.map(|column| match row.zip(column) {
                Some((row, column)) => images.wrapping_offset(image + row + column),
                None => zeros,
            })
        })
    }

    /// The numbers of a square's results among all. Those past an odd edge are none.
    #[inline(always)]
    pub fn results(&self, Square { image, row, column }: Square) -> [Option<usize>; 4] {
        let (height, width) = (self.down.results, self.across.results);
        from_fn(|at| {
            let (row, column) = (row + at / 2, column + at % 2);
            (row < height && column < width).then(|| (image * height + row) * width + column)
        })
    }
}

/// Turns a line of the pixels under a square into a line of points.
///
/// # Safety
/// The CPU supports `V`.
#[inline(always)]
pub unsafe fn points_of_pixels<V: Vector>([a, b, c, d]: [V; 4]) -> [V; 4] {
    // SAFETY: the caller's promise.
    unsafe { [a.minus(c), b.plus(c), c.minus(b), b.minus(d)] }
}
