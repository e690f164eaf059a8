//! Sorts rows of float32 stably. A key and its position make one integer, so no tie is left.

/// `lowering/ops/sorting.py` writes it. All tensors are contiguous.
#[repr(C)]
struct Arguments {
    values: *mut f32,
    positions: *mut i64,
    given: *const f32,
    offset: usize,
    rows: usize,
    length: usize,
    is_descending: usize,
}

/// The elements that a thread must be given to be worth waking.
const GRAIN: usize = 1 << 11;
/// What a launch returns if it cannot allocate.
const OUT_OF_MEMORY: u32 = 1;

/// # Safety
/// As for `entry`. A row has at most 2³² elements.
pub unsafe fn run(words: *const i64, part: usize, parts: usize) -> u32 {
    // SAFETY: the caller's promise.
    let given = unsafe { &*words.cast::<Arguments>() };
    let (rows, length) = (given.rows, given.length);
    if parts == 0 {
        return (rows * length / GRAIN).min(rows).min(1 << 16) as u32;
    }
    let mut keyed = Vec::new();
    if keyed.try_reserve_exact(length).is_err() {
        return OUT_OF_MEMORY;
    }
    let flip = if given.is_descending == 0 {
        0
    } else {
        u32::MAX
    };
    for start in (rows * part / parts..rows * (part + 1) / parts).map(|row| row * length) {
        // SAFETY: the caller's promise. No other share has this row.
        unsafe {
            let row = given.given.wrapping_add(given.offset + start);
            keyed.clear();
            keyed.extend(
                (0..length).map(|at| u64::from(key(*row.add(at)) ^ flip) << 32 | at as u64),
            );
            keyed.sort_unstable();
            for (at, position) in keyed.iter().map(|&both| both as u32).enumerate() {
                *given.values.add(start + at) = *row.add(position as usize);
                *given.positions.add(start + at) = position.into();
            }
        }
    }
    0
}

/// Orders as ATen does: the zeros are equal, as are all NaN, which come last.
fn key(value: f32) -> u32 {
    let bits = if value == 0.0 { 0 } else { value.to_bits() };
    match value.is_nan() {
        true => u32::MAX,
        false => bits ^ ((bits as i32 >> 31) as u32 | 1 << 31),
    }
}
