//! All that differs between instruction sets.

use std::arch::x86_64::*;

/// Its unsafe functions need a CPU that passes `is_supported`, and pointers to all that they move.
pub trait Vector: Copy {
    const LANES: usize;
    /// The columns of a tile that fills the registers.
    const COLUMNS: usize;
    /// The most terms and columns of a block of the right operand. Narrow blocks are packed straight
    /// into a near cache, and need little fetched before the work can start.
    const NARROW: (usize, usize);
    /// For a left operand that is packed again for each block.
    const WIDE: (usize, usize);
    /// Whether a right operand that lies by rows is better read in wide blocks too.
    const PREFERS_LONG_ROWS: bool;

    fn is_supported() -> bool;
    /// Compiles `work`, and all that is inlined into it, for this instruction set.
    unsafe fn enabled(work: impl FnOnce());

    unsafe fn splat(value: f32) -> Self;
    unsafe fn load(source: *const f32) -> Self;
    unsafe fn store(self, target: *mut f32);
    /// These touch only the first `count` elements, which are fewer than the lanes.
    unsafe fn load_first(source: *const f32, count: usize) -> Self;
    unsafe fn store_first(self, target: *mut f32, count: usize);
    #[inline(always)]
    unsafe fn load_some(source: *const f32, count: usize) -> Self {
        unsafe {
            match count == Self::LANES {
                true => Self::load(source),
                false => Self::load_first(source, count),
            }
        }
    }
    #[inline(always)]
    unsafe fn store_some(self, target: *mut f32, count: usize) {
        unsafe {
            match count == Self::LANES {
                true => self.store(target),
                false => self.store_first(target, count),
            }
        }
    }
    /// Adds up the lanes of each.
    unsafe fn totals(vectors: [Self; 3]) -> [f32; 3];
    unsafe fn plus(self, other: Self) -> Self;
    unsafe fn minus(self, other: Self) -> Self;
    unsafe fn times(self, other: Self) -> Self;
    unsafe fn plus_product(self, a: Self, b: Self) -> Self;
    /// Runs of 4 elements that start `pitch` apart, side by side.
    unsafe fn load_quads(source: *const f32, pitch: isize) -> Self;
    /// Transposes each 4 × 4 square.
    unsafe fn turn_quads(rows: [Self; 4]) -> [Self; 4];
}

/// The functions that differ only in the names of their intrinsics.
macro_rules! arithmetic {
    (
        $splat:ident $load:ident $store:ident $add:ident $sub:ident $mul:ident $fma:ident
        $low:ident $high:ident $pick:ident
    ) => {
        #[inline(always)]
        unsafe fn splat(value: f32) -> Self {
            unsafe { $splat(value) }
        }

        #[inline(always)]
        unsafe fn load(source: *const f32) -> Self {
            unsafe { $load(source) }
        }

        #[inline(always)]
        unsafe fn store(self, target: *mut f32) {
            unsafe { $store(target, self) }
        }

        #[inline(always)]
        unsafe fn plus(self, other: Self) -> Self {
            unsafe { $add(self, other) }
        }

        #[inline(always)]
        unsafe fn minus(self, other: Self) -> Self {
            unsafe { $sub(self, other) }
        }

        #[inline(always)]
        unsafe fn times(self, other: Self) -> Self {
            unsafe { $mul(self, other) }
        }

        #[inline(always)]
        unsafe fn plus_product(self, a: Self, b: Self) -> Self {
            unsafe { $fma(a, b, self) }
        }

        #[inline(always)]
        unsafe fn turn_quads([a, b, c, d]: [Self; 4]) -> [Self; 4] {
            unsafe {
                let (low, high) = (($low(a, b), $low(c, d)), ($high(a, b), $high(c, d)));
                [
                    $pick::<0x44>(low.0, low.1),
                    $pick::<0xEE>(low.0, low.1),
                    $pick::<0x44>(high.0, high.1),
                    $pick::<0xEE>(high.0, high.1),
                ]
            }
        }
    };
}

pub type Avx2 = __m256;
pub type Avx512 = __m512;

/// Tuned on AMD Zen 3.
impl Vector for Avx2 {
    const LANES: usize = 8;
    const COLUMNS: usize = 16;
    const NARROW: (usize, usize) = (768, 32);
    const WIDE: (usize, usize) = (256, 256);
    const PREFERS_LONG_ROWS: bool = false;

    fn is_supported() -> bool {
        is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma")
    }

    #[inline(never)]
    #[target_feature(enable = "avx2,fma")]
    unsafe fn enabled(work: impl FnOnce()) {
        work()
    }

    #[inline(always)]
    unsafe fn load_quads(source: *const f32, pitch: isize) -> Self {
        unsafe { _mm256_loadu2_m128(source.offset(pitch), source) }
    }

    #[inline(always)]
    unsafe fn load_first(source: *const f32, count: usize) -> Self {
        unsafe { _mm256_maskload_ps(source, first_lanes(count)) }
    }

    #[inline(always)]
    unsafe fn store_first(self, target: *mut f32, count: usize) {
        unsafe { _mm256_maskstore_ps(target, first_lanes(count), self) }
    }

    #[inline(always)]
    unsafe fn totals([a, b, c]: [Self; 3]) -> [f32; 3] {
        unsafe {
            let halves = _mm256_hadd_ps(_mm256_hadd_ps(a, b), _mm256_hadd_ps(c, c));
            let all = _mm_add_ps(
                _mm256_castps256_ps128(halves),
                _mm256_extractf128_ps::<1>(halves),
            );
            let [a, b, c, _] = std::mem::transmute::<__m128, [f32; 4]>(all);
            [a, b, c]
        }
    }

    arithmetic!(
        _mm256_set1_ps _mm256_loadu_ps _mm256_storeu_ps _mm256_add_ps _mm256_sub_ps _mm256_mul_ps
        _mm256_fmadd_ps _mm256_unpacklo_ps _mm256_unpackhi_ps _mm256_shuffle_ps
    );
}

#[inline(always)]
unsafe fn first_lanes(count: usize) -> __m256i {
    unsafe {
        _mm256_cmpgt_epi32(
            _mm256_set1_epi32(count as i32),
            _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7),
        )
    }
}

/// Tuned on Intel Ice Lake.
impl Vector for Avx512 {
    const LANES: usize = 16;
    const COLUMNS: usize = 64;
    const NARROW: (usize, usize) = (768, 64);
    const WIDE: (usize, usize) = (128, 512);
    const PREFERS_LONG_ROWS: bool = true;

    fn is_supported() -> bool {
        is_x86_feature_detected!("avx512f")
    }

    #[inline(never)]
    #[target_feature(enable = "avx512f")]
    unsafe fn enabled(work: impl FnOnce()) {
        work()
    }

    #[inline(always)]
    unsafe fn load_quads(source: *const f32, pitch: isize) -> Self {
        unsafe {
            let quads = _mm512_castps128_ps512(_mm_loadu_ps(source));
            let quads = _mm512_insertf32x4::<1>(quads, _mm_loadu_ps(source.offset(pitch)));
            let quads = _mm512_insertf32x4::<2>(quads, _mm_loadu_ps(source.offset(2 * pitch)));
            _mm512_insertf32x4::<3>(quads, _mm_loadu_ps(source.offset(3 * pitch)))
        }
    }

    #[inline(always)]
    unsafe fn load_first(source: *const f32, count: usize) -> Self {
        unsafe { _mm512_maskz_loadu_ps((1 << count) - 1, source) }
    }

    #[inline(always)]
    unsafe fn store_first(self, target: *mut f32, count: usize) {
        unsafe { _mm512_mask_storeu_ps(target, (1 << count) - 1, self) }
    }

    #[inline(always)]
    unsafe fn totals([a, b, c]: [Self; 3]) -> [f32; 3] {
        unsafe {
            [
                _mm512_reduce_add_ps(a),
                _mm512_reduce_add_ps(b),
                _mm512_reduce_add_ps(c),
            ]
        }
    }

    arithmetic!(
        _mm512_set1_ps _mm512_loadu_ps _mm512_storeu_ps _mm512_add_ps _mm512_sub_ps _mm512_mul_ps
        _mm512_fmadd_ps _mm512_unpacklo_ps _mm512_unpackhi_ps _mm512_shuffle_ps
    );
}
