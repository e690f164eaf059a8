//! int4 weights as ATen packs them: each is `(level - 8) * scale + zero`.
//!
//! The columns lie in blocks. For each term, a block has a byte for two columns: the low halves of
//! the bytes are its first columns, and the high halves the rest. A last block that is narrower has
//! neighbouring columns in each byte. Scales and zeros lie as `[group][column][2]`.

use std::arch::x86_64::*;
use std::ops::Range;

use super::vector::Vector;
use crate::prefetch::{LINE_BYTES, prefetch};

pub const WIDEST_BLOCK: usize = 64;
const BYTES_AHEAD: usize = 2048;

#[derive(Clone, Copy)]
#[repr(usize)]
#[allow(dead_code)] // Python makes the values.
pub enum ScaleType {
    Float32,
    Bfloat16,
    Float16,
}

/// Its unsafe functions need AVX2, and terms and columns that the weight has.
pub struct Weight {
    pub levels: *const u8,
    pub scales: *const u8,
    pub scale_type: ScaleType,
    pub columns: usize,
    pub depth: usize,
    pub group: usize,
    pub block_width: usize,
}

/// Of one group, for each column of a block.
#[repr(align(64))]
pub struct Settings {
    pub scales: [f32; WIDEST_BLOCK],
    pub zeros: [f32; WIDEST_BLOCK],
}

impl Settings {
    pub const ZERO: Self = Self {
        scales: [0.0; WIDEST_BLOCK],
        zeros: [0.0; WIDEST_BLOCK],
    };
}

impl ScaleType {
    pub fn bytes(self) -> usize {
        if matches!(self, Self::Float32) { 4 } else { 2 }
    }

    /// The scales and the zeros of four columns from each of two places.
    ///
    /// # Safety
    /// The CPU has AVX2, and `first` points to the settings of those columns and the earlier ones.
    #[inline]
    #[target_feature(enable = "avx2,f16c")]
    pub unsafe fn widened(self, first: *const u8, columns: [usize; 2]) -> [__m256; 2] {
        // SAFETY: the caller's promise.
        unsafe {
            let low = first.add(2 * self.bytes() * columns[0]);
            let high = first.add(2 * self.bytes() * columns[1]);
            match self {
                Self::Bfloat16 => {
                    let bits = _mm256_loadu2_m128i(high.cast(), low.cast());
                    let zeros = _mm256_and_si256(bits, _mm256_set1_epi32(-1 << 16));
                    let scales = _mm256_slli_epi32::<16>(bits);
                    [_mm256_castsi256_ps(scales), _mm256_castsi256_ps(zeros)]
                }
                Self::Float16 => evens_and_odds(
                    _mm256_cvtph_ps(_mm_loadu_si128(low.cast())),
                    _mm256_cvtph_ps(_mm_loadu_si128(high.cast())),
                ),
                Self::Float32 => {
                    evens_and_odds(_mm256_loadu_ps(low.cast()), _mm256_loadu_ps(high.cast()))
                }
            }
        }
    }
}

impl Weight {
    #[inline(always)]
    pub fn columns_of(&self, block: usize) -> Range<usize> {
        block * self.block_width..self.columns.min((block + 1) * self.block_width)
    }

    #[inline(always)]
    pub fn levels_of(&self, block: usize) -> *const u8 {
        (self.levels).wrapping_add(block * self.block_width / 2 * self.depth)
    }

    /// Where the scale and the zero of a block's first column lie.
    #[inline(always)]
    pub fn settings_of(&self, group: usize, block: usize) -> *const u8 {
        let column = group * self.columns + block * self.block_width;
        (self.scales).wrapping_add(column * 2 * self.scale_type.bytes())
    }

    /// Fetches what the work on the block before it would have.
    pub fn fetch_start_of(&self, block: usize) {
        let levels = self.levels_of(block) as usize;
        (levels..levels + BYTES_AHEAD)
            .step_by(LINE_BYTES)
            .for_each(prefetch);
        (0..self.depth / self.group).for_each(|group| self.fetch_settings(group, block));
    }

    #[inline(always)]
    pub fn fetch_settings(&self, group: usize, block: usize) {
        let first = self.settings_of(group, block) as usize;
        let lines = self.block_width * 2 * self.scale_type.bytes() / LINE_BYTES;
        (0..lines).for_each(|line| prefetch(first + line * LINE_BYTES));
    }

    /// Widens a block's scales and zeros, and fetches those of the next.
    #[inline(never)]
    #[target_feature(enable = "avx2,f16c")]
    pub unsafe fn read_settings(&self, group: usize, block: usize, found: &mut Settings) {
        self.fetch_settings(group, block + 1);
        let first = self.settings_of(group, block);
        for at in (0..self.columns_of(block).len() / 8).map(|eighth| 8 * eighth) {
            // SAFETY: the caller's promise.
            unsafe {
                let [scales, zeros] = self.scale_type.widened(first, [at, at + 4]);
                _mm256_storeu_ps(found.scales.as_mut_ptr().add(at), scales);
                _mm256_storeu_ps(found.zeros.as_mut_ptr().add(at), zeros);
            }
        }
    }
}

#[inline]
#[target_feature(enable = "avx2")]
fn evens_and_odds(a: __m256, b: __m256) -> [__m256; 2] {
    let (low, high) = (
        _mm256_permute2f128_ps::<0x20>(a, b),
        _mm256_permute2f128_ps::<0x31>(a, b),
    );
    [
        _mm256_shuffle_ps::<0x88>(low, high),
        _mm256_shuffle_ps::<0xDD>(low, high),
    ]
}

#[inline(always)]
pub fn fetch_ahead_of(levels: *const u8) {
    prefetch(levels as usize + BYTES_AHEAD)
}

/// The low halves and the high halves of `V::LANES` bytes.
///
/// # Safety
/// The CPU supports `V`, and there are so many bytes.
#[inline(always)]
pub unsafe fn halves<V: Vector>(bytes: *const u8) -> [V; 2] {
    // SAFETY: the caller's promise.
    unsafe {
        if V::LANES == 16 {
            let [low, high] = sixteen_halves(bytes.cast::<[u8; 16]>().read());
            return [V::load(low.as_ptr()), V::load(high.as_ptr())];
        }
        // From a plain loop, LLVM would widen each half apart.
        let wide = _mm256_cvtepu8_epi32(_mm_loadl_epi64(bytes.cast()));
        let low = _mm256_cvtepi32_ps(_mm256_and_si256(wide, _mm256_set1_epi32(15)));
        let high = _mm256_cvtepi32_ps(_mm256_srli_epi32::<4>(wide));
        [
            V::load((&raw const low).cast()),
            V::load((&raw const high).cast()),
        ]
    }
}

/// It has no intrinsics, so that any machine tests it.
#[inline(always)]
fn sixteen_halves(bytes: [u8; 16]) -> [[f32; 16]; 2] {
    let mut found = [[0.0; 16]; 2];
    for (at, byte) in bytes.into_iter().map(i32::from).enumerate() {
        (found[0][at], found[1][at]) = ((byte & 15) as f32, (byte >> 4) as f32);
    }
    found
}

#[test]
fn sixteen_bytes_give_their_low_halves_first() {
    let bytes = std::array::from_fn(|at| (16 * (15 - at) + at) as u8);
    let [low, high] = sixteen_halves(bytes);
    assert_eq!(low, std::array::from_fn(|at| at as f32));
    assert_eq!(high, std::array::from_fn(|at| (15 - at) as f32));
}
