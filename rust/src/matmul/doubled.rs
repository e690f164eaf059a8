//! Two vectors of AVX2 as one, with the sizes of AVX-512. Tests run its tiles on either kind of CPU.

use super::vector::{Avx2, Avx512, Vector};

#[derive(Clone, Copy)]
pub struct Doubled([Avx2; 2]);

const HALF: usize = Avx2::LANES;

macro_rules! by_halves {
    ($($name:ident($($operand:ident),*);)*) => {$(
        unsafe fn $name(self, $($operand: Self),*) -> Self {
            unsafe { Self([0, 1].map(|at| self.0[at].$name($($operand.0[at]),*))) }
        }
    )*};
}

impl Vector for Doubled {
    const LANES: usize = Avx512::LANES;
    const COLUMNS: usize = Avx512::COLUMNS;
    const NARROW: (usize, usize) = Avx512::NARROW;
    const WIDE: (usize, usize) = Avx512::WIDE;
    const PREFERS_LONG_ROWS: bool = Avx512::PREFERS_LONG_ROWS;

    fn is_supported() -> bool {
        Avx2::is_supported()
    }

    unsafe fn enabled(work: impl FnOnce()) {
        unsafe { Avx2::enabled(work) }
    }

    unsafe fn splat(value: f32) -> Self {
        unsafe { Self([Avx2::splat(value); 2]) }
    }

    unsafe fn load(source: *const f32) -> Self {
        unsafe { source.cast::<Self>().read_unaligned() }
    }

    unsafe fn store(self, target: *mut f32) {
        unsafe { target.cast::<Self>().write_unaligned(self) }
    }

    unsafe fn load_first(source: *const f32, count: usize) -> Self {
        let mut lanes = [0.0; Self::LANES];
        unsafe {
            source.copy_to_nonoverlapping(lanes.as_mut_ptr(), count);
            Self::load(lanes.as_ptr())
        }
    }

    unsafe fn store_first(self, target: *mut f32, count: usize) {
        unsafe { target.copy_from_nonoverlapping(self.0.as_ptr().cast(), count) }
    }

    unsafe fn totals(vectors: [Self; 3]) -> [f32; 3] {
        unsafe { Avx2::totals(vectors.map(|Self([low, high])| low.plus(high))) }
    }

    unsafe fn load_quads(source: *const f32, pitch: isize) -> Self {
        let start = |half: isize| source.wrapping_offset(half * (HALF / 4) as isize * pitch);
        unsafe { Self([0, 1].map(|half| Avx2::load_quads(start(half), pitch))) }
    }

    unsafe fn turn_quads(rows: [Self; 4]) -> [Self; 4] {
        let [low, high] = [0, 1].map(|at| unsafe { Avx2::turn_quads(rows.map(|row| row.0[at])) });
        std::array::from_fn(|row| Self([low[row], high[row]]))
    }

    by_halves! {
        plus(other);
        minus(other);
        times(other);
        plus_product(a, b);
    }
}
