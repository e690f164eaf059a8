//! One row by int4 weights as ATen packs them for AVX2, as in decoding.
//!
//! Widening bytes to lanes would keep the shuffle units busier than the multipliers. Here a lane
//! keeps its eight levels, and a mask picks each where it lies. Its place is a power of 16, which
//! is taken out of the sum afterwards.

use std::arch::x86_64::*;
use std::ops::Range;

use super::nibbles::{ScaleType, Weight, fetch_ahead_of};
use super::vector::{Avx2, Vector};

/// The columns of a block. A vector has two terms of them all.
pub const WIDTH: usize = 32;

/// Four columns from each half of a block, for each of four vectors.
type Columns = [Avx2; 4];

/// Writes the results of some whole blocks. They are right only if all are finite, which it says.
///
/// # Safety
/// The CPU has AVX2, and the weight these blocks. `group_sums` has the sums of the row's groups.
#[inline(never)]
#[target_feature(enable = "avx2,fma,f16c")]
pub unsafe fn multiply(
    weight: &Weight,
    blocks: Range<usize>,
    row: &[f32],
    group_sums: &[f32],
    result: *mut f32,
    spread: &mut Vec<f32>,
) -> bool {
    weight.fetch_start_of(blocks.start);
    spread.resize(4 * row.len() + Avx2::LANES, 0.0);
    let start = spread.as_ptr().align_offset(size_of::<Avx2>());
    let spread = &mut spread[start..][..4 * row.len()];
    (spread.chunks_exact_mut(4).zip(row)).for_each(|(lanes, &term)| lanes.fill(term));
    // SAFETY: the caller's promise.
    unsafe {
        let mut doubt = Avx2::splat(0.0);
        for block in blocks {
            let (mut totals, mut levels) = ([Avx2::splat(0.0); 4], weight.levels_of(block));
            let groups = spread.chunks_exact(4 * weight.group).zip(group_sums);
            for (group, (terms, &sum)) in groups.enumerate() {
                weight.fetch_settings(group, block + 1);
                let settings = weight.settings_of(group, block);
                add_group(levels, settings, weight.scale_type, terms, sum, &mut totals);
                levels = levels.add(weight.group * WIDTH / 2);
            }
            for (at, total) in totals.into_iter().enumerate() {
                let low = result.add(block * WIDTH + 4 * at);
                _mm256_storeu2_m128(low.add(WIDTH / 2), low, total);
                doubt = doubt.plus_product(total, Avx2::splat(0.0));
            }
        }
        _mm256_movemask_ps(_mm256_cmp_ps::<_CMP_UNORD_Q>(doubt, doubt)) == 0
    }
}

/// `terms` has each four times, and `sum` is their sum. Inlined, it would run out of registers.
#[inline(never)]
#[target_feature(enable = "avx2,fma,f16c")]
unsafe fn add_group(
    mut levels: *const u8,
    settings: *const u8,
    scale_type: ScaleType,
    terms: &[f32],
    sum: f32,
    totals: &mut Columns,
) {
    // SAFETY: as in `multiply`.
    unsafe {
        // One for each place in a lane. Its low half has the even terms, and its high the odd.
        let mut sums = [Avx2::splat(0.0); 8];
        for pair in terms.chunks_exact(Avx2::LANES) {
            fetch_ahead_of(levels);
            let (factors, low) = (Avx2::load(pair.as_ptr()), _mm256_loadu_si256(levels.cast()));
            // With fewer masks, all fit in the registers.
            let high = _mm256_srli_epi32::<16>(low);
            for (place, sum) in sums.iter_mut().enumerate() {
                let mask = _mm256_set1_epi32(15 << (4 * (place % 4)));
                let level = _mm256_and_si256(if place < 4 { low } else { high }, mask);
                *sum = sum.plus_product(factors, _mm256_cvtepi32_ps(level));
            }
            levels = levels.add(WIDTH);
        }
        let plain = Avx2::splat(sum);
        for (at, (total, sum)) in totals.iter_mut().zip(in_order(sums, plain)).enumerate() {
            let [scales, zeros] = scale_type.widened(settings, [4 * at, 4 * at + WIDTH / 2]);
            *total = total.plus_product(zeros, plain).plus_product(scales, sum);
        }
    }
}

/// Turns the sums of the places into the sums of `(level - 8) * term`. `plain` is the sum of the terms.
#[inline]
#[target_feature(enable = "avx2,fma")]
unsafe fn in_order(sums: [Avx2; 8], plain: Avx2) -> Columns {
    // SAFETY: as in `multiply`.
    unsafe {
        let (offset, mut bytes) = (plain.times(Avx2::splat(-8.0)), [plain; 4]);
        for (at, byte) in bytes.iter_mut().enumerate() {
            let (low, high) = (sums[2 * at], sums[2 * at + 1]);
            let crossed = _mm256_permute2f128_ps::<0x21>(low, high);
            let both = _mm256_blend_ps::<0xF0>(low, high).plus(crossed);
            let worth = if at % 2 == 0 { 1.0 } else { 1.0 / 256.0 };
            let worths = _mm256_setr_m128(_mm_set1_ps(worth), _mm_set1_ps(worth / 16.0));
            *byte = offset.plus_product(both, worths);
        }
        Avx2::turn_quads(bytes)
    }
}
