//! Matmuls, convolutions, attention and a sort for AVX2 and AVX-512. They are built ahead of time,
//! so only the formulas that they call add to a compile.
//!
//! A model's weights come from main memory and meet only a few rows of activations each. BLAS
//! libraries wait while they repack them. Here the next block is fetched during the arithmetic.

mod ahead;
mod arguments;
mod attention;
mod blocks;
mod caches;
#[cfg(test)]
mod convolution_tests;
mod depthwise;
mod dots;
#[cfg(test)]
mod doubled;
mod formula;
mod gradient;
mod int4;
mod int4_row;
mod int8;
mod matrix;
mod nibbles;
mod pack;
mod pair;
mod shares;
mod sort;
mod squares;
mod strips;
#[cfg(test)]
mod tests;
mod tile;
mod vector;
mod window;
mod winograd;

use arguments::{Arguments, Description, Kind};
use vector::{Avx2, Avx512, Vector};

pub type Entry = unsafe extern "C" fn(*const i64, i64, i64, *const Description) -> u32;

/// The matmul for an instruction set, if there is one and this CPU can run it.
pub fn entry_for(instruction_set: &str) -> Option<Entry> {
    match instruction_set {
        "avx2" if Avx2::is_supported() => Some(entry::<Avx2>),
        "avx512" if Avx512::is_supported() => Some(entry::<Avx512>),
        _ => None,
    }
}

/// Called as a generated kernel is, but for the description: runs share `part` of `parts`, or with
/// `parts == 0` says how many shares the work is worth.
///
/// # Safety
/// The CPU supports `V`, and `Arguments::read` finds arguments that describe live memory. The
/// elements of a row of the result are adjacent, as are the channels of an image, and a window
/// keeps to the limits in `window.rs`.
unsafe extern "C" fn entry<V: Vector>(
    words: *const i64,
    part: i64,
    parts: i64,
    description: *const Description,
) -> u32 {
    let (part, parts) = (part as usize, parts as usize);
    // SAFETY: the caller's promise.
    unsafe {
        match description.cast::<Kind>().read() {
            Kind::Attention => attention::run::<V>(words, part, parts, description.cast()),
            Kind::Int4 => int4::run::<V>(words, part, parts, description.cast()),
            Kind::Int8 => int8::run(words, part, parts),
            Kind::Pair => pair::run::<V>(words, part, parts, description.cast()),
            Kind::Sort => sort::run(words, part, parts),
            Kind::WeightGradient => gradient::run::<V>(words, part, parts),
            kind => contract::<V>(kind, &Arguments::read(words, description), part, parts),
        }
    }
}

/// # Safety
/// As for `entry`.
unsafe fn contract<V: Vector>(kind: Kind, arguments: &Arguments, part: usize, parts: usize) -> u32 {
    let (sizes, fused) = (arguments.sizes, &arguments.fused);
    let size = (sizes.batches, sizes.rows, sizes.columns);
    if parts == 0 {
        let taps = fused.window.map_or(1, |window| window.taps());
        return shares::worth(size, sizes.depth * taps);
    }
    let squares = (fused.window.filter(|_| kind == Kind::Convolution))
        .and_then(|window| winograd::squares(window, [sizes.rows, sizes.columns, sizes.depth]));
    let size = (size.0, squares.unwrap_or(size.1), size.2);
    for (batch, rows, columns) in shares::share::<V>(size, fused.is_packed, part, parts) {
        if rows.is_empty() || columns.is_empty() {
            continue;
        }
        let whole = arguments.product(batch);
        // SAFETY: the caller's promise. No other share has these elements of the result.
        unsafe {
            match (kind, fused.window) {
                (Kind::Depthwise, Some(window)) => {
                    depthwise::convolve::<V>(fused, window, &whole.part(rows, columns))
                }
                (_, Some(window)) if squares.is_some() => winograd::convolve::<V>(
                    fused,
                    window,
                    &whole.part(0..whole.rows, columns),
                    rows,
                ),
                _ => blocks::multiply::<V>(fused, &whole.part(rows, columns)),
            }
        }
    }
    0
}
