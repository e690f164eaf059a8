//! The sizes of the host's caches. They decide how work is ordered, and never the order of a sum.

use std::arch::x86_64::__cpuid;
use std::sync::LazyLock;

/// The bytes of one core's second cache. Intel and AMD report it alike, and a hypervisor may not.
pub fn second_level() -> usize {
    static BYTES: LazyLock<usize> = LazyLock::new(|| {
        // SAFETY: every x86-64 has this leaf.
        #[allow(unused_unsafe)]
        let kilobytes = unsafe { __cpuid(0x8000_0006) }.ecx >> 16;
        kilobytes.clamp(256, 4096) as usize * 1024
    });
    *BYTES
}
