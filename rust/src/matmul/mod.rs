//! A float32 matmul for AVX2 and AVX-512. It is built ahead of time, so it adds nothing to a compile.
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
mod vector;

use matrix::{Matrix, Product};
use vector::{Avx2, Avx512, Vector};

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

type Entry = unsafe extern "C" fn(*const i64, i64, i64) -> u32;

/// The matmul for an instruction set, if there is one and this CPU can run it.
pub fn entry_for(instruction_set: &str) -> Option<Entry> {
    match instruction_set {
        "avx2" if Avx2::is_supported() => Some(entry::<Avx2>),
        "avx512" if Avx512::is_supported() => Some(entry::<Avx512>),
        _ => None,
    }
}

/// Called as a generated kernel is: runs share `part` of `parts`, or with `parts == 0` says how
/// many shares the work is worth.
///
/// # Safety
/// The CPU supports `V`, and `arguments` are `Arguments` that describe live memory. The
/// elements of a row of the result are adjacent.
unsafe extern "C" fn entry<V: Vector>(arguments: *const i64, part: i64, parts: i64) -> u32 {
    // SAFETY: the caller's promise.
    let arguments = unsafe { &*arguments.cast::<Arguments>() };
    let size = (arguments.batches, arguments.rows, arguments.columns);
    if parts == 0 {
        return shares::worth(size, arguments.depth);
    }
    for (batch, rows, columns) in shares::share::<V>(size, part as usize, parts as usize) {
        // SAFETY: the caller's promise. No other share has these elements of the result.
        unsafe { blocks::multiply::<V>(&arguments.product(batch).part(rows, columns)) }
    }
    0
}
