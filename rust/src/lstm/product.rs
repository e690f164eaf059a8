//! A small matmul on matrices as they lie, since packing them would take as long as multiplying.

/// The rows of the right matrix that are read side by side.
const DEPTH: usize = 8;

/// Adds `left @ right`, where `right` has `depth` rows of `width`. `FMA` says that the CPU has that.
#[inline(always)]
pub fn add_product<const FMA: bool>(
    sums: &mut [f32],
    left: &[f32],
    right: &[f32],
    depth: usize,
    width: usize,
) {
    let count = sums.len() / width;
    for (first, right) in (0..depth).step_by(DEPTH).zip(right.chunks(DEPTH * width)) {
        let mut row = 0;
        while row < count {
            let (sums, left) = (&mut sums[row * width..], &left[row * depth + first..]);
            let mut strip = Strip::<FMA> {
                sums,
                left,
                right,
                depth,
                width,
                column: 0,
            };
            if row + 4 <= count {
                strip.add_tiles::<4, 16>();
                strip.add_tiles::<4, 4>();
                strip.add_tiles::<4, 1>();
                row += 4;
            } else {
                strip.add_tiles::<1, 64>();
                strip.add_tiles::<1, 16>();
                strip.add_tiles::<1, 4>();
                strip.add_tiles::<1, 1>();
                row += 1;
            }
        }
    }
}

/// Some rows of the product, which are done up to `column`.
struct Strip<'a, const FMA: bool> {
    sums: &'a mut [f32],
    left: &'a [f32],
    right: &'a [f32],
    depth: usize,
    width: usize,
    column: usize,
}

impl<const FMA: bool> Strip<'_, FMA> {
    /// Goes on for as long as a tile fits. One is held in registers.
    #[inline(always)]
    fn add_tiles<const ROWS: usize, const COLUMNS: usize>(&mut self) {
        let (width, count) = (self.width, self.right.len() / self.width);
        let left: [&[f32]; ROWS] =
            std::array::from_fn(|row| &self.left[row * self.depth..][..count]);
        while self.column + COLUMNS <= width {
            let mut tile = [[0.0; COLUMNS]; ROWS];
            for (row, sums) in tile.iter_mut().enumerate() {
                sums.copy_from_slice(&self.sums[row * width + self.column..][..COLUMNS]);
            }
            #[allow(clippy::needless_range_loop)] // It indexes each of the rows.
            for k in 0..count {
                let mut right = [0.0; COLUMNS];
                right.copy_from_slice(&self.right[k * width + self.column..][..COLUMNS]);
                for row in 0..ROWS {
                    tile[row] = add_multiple::<FMA, COLUMNS>(tile[row], left[row][k], right);
                }
            }
            for (row, sums) in tile.iter().enumerate() {
                self.sums[row * width + self.column..][..COLUMNS].copy_from_slice(sums);
            }
            self.column += COLUMNS;
        }
    }
}

#[inline(always)]
fn add_multiple<const FMA: bool, const N: usize>(
    mut sums: [f32; N],
    factor: f32,
    row: [f32; N],
) -> [f32; N] {
    for i in 0..N {
        sums[i] = plus_product::<FMA>(sums[i], factor, row[i]);
    }
    sums
}

#[inline(always)]
pub fn plus_product<const FMA: bool>(sum: f32, a: f32, b: f32) -> f32 {
    if FMA { a.mul_add(b, sum) } else { a * b + sum }
}
