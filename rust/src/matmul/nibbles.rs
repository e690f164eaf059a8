//! int4 weights as ATen packs them: each is `(level - 8) * scale + zero`.
//!
//! The columns lie in blocks. For each term, a block has a byte for two columns: the low halves of
//! the bytes are its first columns, and the high halves the rest. A last block that is narrower has
//! neighbouring columns in each byte. Scales and zeros lie as `[group][column][2]`.

use std::arch::x86_64::*;
use std::ops::Range;

use super::vector::Vector;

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

    /// Widens a block's scales and zeros, and fetches those of the next.
    #[inline(never)]
    #[target_feature(enable = "avx2,f16c")]
    pub unsafe fn read_settings(&self, group: usize, block: usize, found: &mut Settings) {
        let (columns, pair) = (self.columns_of(block), 2 * self.scale_type.bytes());
        // SAFETY: the caller's promise. A prefetch of any address is harmless.
        unsafe {
            let first = (self.scales).add((group * self.columns + columns.start) * pair);
            for at in (0..columns.len() / 8).map(|eighth| 8 * eighth) {
                let place = first.add(at * pair);
                _mm_prefetch::<_MM_HINT_T0>(place.wrapping_add(self.block_width * pair).cast());
                let [scales, zeros] = match self.scale_type {
                    ScaleType::Bfloat16 => {
                        let bits = _mm256_loadu_si256(place.cast());
                        let high = _mm256_and_si256(bits, _mm256_set1_epi32(-1 << 16));
                        let low = _mm256_slli_epi32::<16>(bits);
                        [_mm256_castsi256_ps(low), _mm256_castsi256_ps(high)]
                    }
                    ScaleType::Float16 => evens_and_odds(
                        _mm256_cvtph_ps(_mm_loadu_si128(place.cast())),
                        _mm256_cvtph_ps(_mm_loadu_si128(place.add(16).cast())),
                    ),
                    ScaleType::Float32 => evens_and_odds(
                        _mm256_loadu_ps(place.cast()),
                        _mm256_loadu_ps(place.add(32).cast()),
                    ),
                };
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
    // SAFETY: a prefetch of any address is harmless.
    unsafe { _mm_prefetch::<_MM_HINT_T0>(levels.wrapping_add(BYTES_AHEAD).cast()) }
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
