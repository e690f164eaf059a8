//! Prefetches a matrix a few cache lines at a time, between pieces of arithmetic.

use std::arch::x86_64::{_MM_HINT_T1, _mm_prefetch};

use super::matrix::Matrix;
use crate::prefetch::LINE_BYTES;

pub struct Ahead {
    /// The matrix as runs of adjacent bytes, `pitch` apart.
    run: *const u8,
    pitch: isize,
    runs: usize,
    lines_in_run: usize,
    line: usize,
    lines_a_step: usize,
}

impl Ahead {
    /// All is fetched after `steps` steps. A matrix with no unit stride is left alone.
    #[inline(always)]
    pub fn new(matrix: Matrix, rows: usize, columns: usize, steps: usize) -> Self {
        let (pitch, runs, length) = match (matrix.row, matrix.column) {
            (pitch, 1) => (pitch, rows, columns),
            (1, pitch) => (pitch, columns, rows),
            _ => (0, 0, 0),
        };
        Self::runs(matrix.data.cast(), 4 * pitch, runs, 4 * length, steps)
    }

    #[inline(always)]
    pub fn nothing() -> Self {
        Self::runs(std::ptr::null(), 0, 0, 0, 0)
    }

    /// The pitch and the length of a run are in bytes.
    #[inline(always)]
    pub fn runs(first: *const u8, pitch: isize, runs: usize, length: usize, steps: usize) -> Self {
        let lines_in_run = length.div_ceil(LINE_BYTES);
        Self {
            run: first,
            pitch,
            runs,
            lines_in_run,
            line: 0,
            lines_a_step: (runs * lines_in_run).div_ceil(steps.max(1)),
        }
    }

    #[inline(always)]
    pub fn step(&mut self) {
        for _ in 0..self.lines_a_step {
            if self.runs == 0 {
                return;
            }
            // SAFETY: a prefetch of any address is harmless.
            unsafe {
                _mm_prefetch::<_MM_HINT_T1>(self.run.wrapping_add(self.line * LINE_BYTES).cast())
            }
            self.line += 1;
            if self.line == self.lines_in_run {
                self.line = 0;
                self.run = self.run.wrapping_offset(self.pitch);
                self.runs -= 1;
            }
        }
    }
}
