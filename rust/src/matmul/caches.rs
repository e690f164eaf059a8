//! The sizes of the host's caches. They decide how work is ordered, and never the order of a sum.

use std::arch::x86_64::{__cpuid_count, CpuidResult};
use std::sync::LazyLock;

/// The bytes of one core's first cache for data. AMD reports it in one way, and Intel in another.
pub fn first_level() -> usize {
    static BYTES: LazyLock<usize> = LazyLock::new(|| {
        let CpuidResult { ebx, ecx, .. } = ask(4);
        let ways_and_line = ((ebx >> 22) as usize + 1) * ((ebx & 0xFFF) as usize + 1);
        let bytes = (ask(0x8000_0005).ecx >> 24) as usize * 1024;
        (bytes.max(ways_and_line * (ecx as usize + 1))).clamp(32 << 10, 128 << 10)
    });
    *BYTES
}

/// The same of its second cache. A hypervisor may report nothing.
pub fn second_level() -> usize {
    static BYTES: LazyLock<usize> =
        LazyLock::new(|| (ask(0x8000_0006).ecx >> 16).clamp(256, 4096) as usize * 1024);
    *BYTES
}

#[allow(unused_unsafe)] // It is safe in newer versions of Rust.
fn ask(leaf: u32) -> CpuidResult {
    // SAFETY: every x86-64 has the instruction.
    unsafe { __cpuid_count(leaf, 0) }
}
