//! Calls generated kernels on blocks that are in a cache: an operand's formula, and the epilogue.

use std::mem::{MaybeUninit, transmute};

use super::ahead::Ahead;
use super::arguments::Layout;

pub type Entry = unsafe extern "C" fn(words: *const i64, part: i64, parts: i64) -> u32;

/// The most buffers that a formula is given.
pub const MOST_STREAMS: usize = 12;

/// A kernel over lines of adjacent points. It takes a pointer for each stream, the number of lines,
/// their length in units, and the distance between the lines of each stream that has one.
#[repr(C)]
pub struct FormulaCode {
    /// In bytes from the description; zero if there is no formula.
    pub start: usize,
    pub streams: usize,
    pub unit: usize,
    /// A bit for each stream that moves from line to line.
    pub pitched: usize,
}

/// The elements of one buffer that a formula loads or stores. Its rows are the kernel's lines, and
/// its columns their units.
#[repr(C)]
pub struct Stream {
    pub layout: Layout,
    pub element_bytes: isize,
}

pub struct Formula<'a> {
    entry: Entry,
    code: &'a FormulaCode,
    addresses: &'a [*mut u8],
    streams: &'a [Stream],
}

impl FormulaCode {
    /// # Safety
    /// Its kernel lies `start` bytes from `base`, and there is an address and a stream for each.
    pub unsafe fn bound(
        &self,
        base: *const u8,
        addresses: *const *mut u8,
        streams: *const Stream,
    ) -> Option<Formula<'_>> {
        // SAFETY: the caller's promise.
        (self.start != 0).then(|| unsafe {
            Formula {
                entry: transmute::<*const u8, Entry>(base.wrapping_add(self.start)),
                code: self,
                addresses: std::slice::from_raw_parts(addresses, self.streams),
                streams: std::slice::from_raw_parts(streams, self.streams),
            }
        })
    }
}

impl Formula<'_> {
    /// A power of two, at whose multiples lines may be cut.
    pub fn unit(&self) -> usize {
        self.code.unit
    }

    fn address(&self, stream: usize, [batch, line, place]: [usize; 3]) -> *mut u8 {
        let Stream {
            layout,
            element_bytes,
        } = &self.streams[stream];
        let element = layout.offset
            + layout.batch * batch as isize
            + layout.row * line as isize
            + layout.column * (place >> self.code.unit.trailing_zeros()) as isize;
        self.addresses[stream].wrapping_offset(element * element_bytes)
    }

    /// Runs it on a rectangle. An operand's formula writes to `scratch`, with no gaps.
    ///
    /// # Safety
    /// The rectangle lies within the matrix, and its sides are at multiples of the unit.
    pub unsafe fn run(
        &self,
        start: [usize; 3],
        lines: usize,
        length: usize,
        scratch: Option<*mut f32>,
    ) {
        if lines == 0 || length == 0 {
            return;
        }
        let mut words = [MaybeUninit::<i64>::uninit(); 2 * MOST_STREAMS + 4];
        let mut free = words.iter_mut();
        let mut push = |word: i64| _ = free.next().map(|slot| slot.write(word));
        for stream in 0..self.streams.len() {
            push(self.address(stream, start) as i64);
        }
        scratch.inspect(|&scratch| push(scratch as i64));
        push(lines as i64);
        push((length >> self.code.unit.trailing_zeros()) as i64);
        for (at, stream) in self.streams.iter().enumerate() {
            if self.code.pitched >> at & 1 == 1 {
                push(stream.layout.row as i64);
            }
        }
        // SAFETY: the caller's promise. A formula has no checks, so it cannot fail.
        unsafe { (self.entry)(words.as_ptr().cast(), 0, 1) };
    }

    /// Fetches a rectangle of the first stream that has an element for each point.
    pub fn ahead(&self, start: [usize; 3], lines: usize, length: usize, steps: usize) -> Ahead {
        let is_full = |stream: &Stream| {
            stream.layout.row != 0 && stream.layout.column == self.unit() as isize
        };
        let Some(at) = self.streams.iter().position(is_full) else {
            return Ahead::nothing();
        };
        let bytes = self.streams[at].element_bytes;
        let pitch = self.streams[at].layout.row * bytes;
        let first = self.address(at, start);
        Ahead::runs(first, pitch, lines, length * bytes as usize, steps)
    }
}
