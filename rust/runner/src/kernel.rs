//! Machine code in executable memory.

use std::io;
use std::mem::transmute;

use memmap2::{Mmap, MmapMut};

use crate::Pool;

/// How many tensors, integers and floats.
pub type Arity = (usize, usize, usize);

/// Runs share `part` of `parts`. Returns 0, or the number of its first failed check.
/// With `parts == 0` it reads no tensor, and returns how many shares the work is worth.
pub(crate) type Entry = unsafe extern "C" fn(arguments: *const i64, part: i64, parts: i64) -> u32;

/// Takes the addresses of tensors, then integers, then the bits of floats.
pub struct Kernel {
    pub(crate) entry: Entry,
    _code: Mmap,
    pub arity: Arity,
    /// How many threads the work is worth; `None` to ask the kernel.
    pub(crate) parts: Option<u32>,
    pub(crate) pool: Option<Pool>,
}

impl Kernel {
    /// # Safety
    /// `code` starts with an `Entry`, and runs wherever it is mapped.
    pub unsafe fn new(
        code: &[u8],
        arity: Arity,
        parts: Option<u32>,
        pool: Option<Pool>,
    ) -> io::Result<Self> {
        let mut pages = MmapMut::map_anon(code.len())?;
        pages.copy_from_slice(code);
        let code = pages.make_exec()?;
        Ok(Self {
            // SAFETY: the caller's promise.
            entry: unsafe { transmute::<*const u8, Entry>(code.as_ptr()) },
            _code: code,
            arity,
            parts,
            pool,
        })
    }
}
