//! A float32 matmul for AVX2. It is built ahead of time, so it adds nothing to a compile.
//!
//! A model's weights come from main memory and meet only a few rows of activations each. BLAS
//! libraries wait while they repack them. Here the next block is fetched during the arithmetic.

mod ahead;
mod blocks;
mod matrix;
mod pack;
mod shares;
#[cfg(test)]
mod tests;
mod tile;

use matrix::{Matrix, Product};

/// A batch of matrices, as a launch gives it. All but the address counts elements.
#[repr(C)]
struct Layout {
    offset: isize,
    batch: isize,
    row: isize,
    column: isize,
}

/// The words of a launch. The operands are the result, the left, the right and the bias.
#[repr(C)]
struct Arguments {
    addresses: [*mut f32; 4],
    batches: usize,
    rows: usize,
    columns: usize,
    depth: usize,
    has_bias: usize,
    layouts: [Layout; 4],
}

impl Arguments {
    fn product(&self, batch: usize) -> Product {
        let [result, left, right, bias] = std::array::from_fn(|at| {
            let layout = &self.layouts[at];
            let start = layout.offset + layout.batch * batch as isize;
            Matrix {
                data: self.addresses[at].wrapping_offset(start),
                row: layout.row,
                column: layout.column,
            }
        });
        Product {
            result,
            left,
            right,
            bias: (self.has_bias != 0).then_some(bias),
            rows: self.rows,
            columns: self.columns,
            depth: self.depth,
        }
    }
}

/// The address of `entry`, if this CPU can run it.
pub fn address() -> Option<usize> {
    let runs = is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma");
    runs.then_some(entry as *const () as usize)
}

/// Called as a generated kernel is: runs share `part` of `parts`, or with `parts == 0` says how
/// many shares the work is worth.
///
/// # Safety
/// The CPU has AVX2 and FMA, and `arguments` are `Arguments` that describe live memory. The
/// elements of a row of the result are adjacent.
unsafe extern "C" fn entry(arguments: *const i64, part: i64, parts: i64) -> u32 {
    // SAFETY: the caller's promise.
    let arguments = unsafe { &*arguments.cast::<Arguments>() };
    let size = (arguments.batches, arguments.rows, arguments.columns);
    if parts == 0 {
        return shares::worth(size, arguments.depth);
    }
    for (batch, rows, columns) in shares::share(size, part as usize, parts as usize) {
        // SAFETY: the caller's promise. No other share has these elements of the result.
        unsafe { blocks::multiply(&arguments.product(batch).part(rows, columns)) }
    }
    0
}
