//! Attention, over the keys that its mask may leave. `targets/llvm/attention.py` launches it.
//!
//! A task is a tile of rows of one head. It holds their scores for those keys, side by side.
//! Two generated kernels turn those into weights: the user's functions, and then a softmax.

use std::iter::once;
use std::mem::transmute;
use std::ops::Range;

use super::arguments::{Fused, Kind};
use super::blocks;
use super::formula::Entry;
use super::matrix::{Matrix, Product};
use super::vector::Vector;

/// It lies in the kernel's code. Kernels are at so many bytes from its start.
#[repr(C)]
pub struct Description {
    kind: Kind,
    modify: usize,
    softmax: usize,
    /// How many addresses and integers `modify` takes.
    addresses: usize,
    integers: usize,
    /// What a launch returns if it cannot allocate.
    out_of_memory: usize,
    keys: Keys,
}

/// Which keys a tile of rows meets.
#[derive(Clone, Copy, PartialEq)]
#[repr(usize)]
#[allow(dead_code)] // Python makes the values.
enum Keys {
    /// Those in the listed blocks. Only with these does the softmax take `peak`.
    Listed,
    All,
    /// Those up to its last row.
    Earlier,
}

/// A tensor by batch, head, row and column, in elements. A dim of size 1 has the stride 0.
#[repr(C)]
struct Tensor {
    offset: isize,
    strides: [isize; 4],
    sizes: [usize; 4],
}

const TENSORS: usize = 10;
const QUERY: usize = 0;
const KEY: usize = 1;
const VALUE: usize = 2;
const OUT: usize = 3;
const LSE: usize = 4;
const PEAK: usize = 5;
/// Each list of blocks is two tensors of int32: how many each row of blocks has, and which.
const LISTS: [usize; 2] = [6, 8];

#[repr(C)]
struct Sizes {
    tensors: [Tensor; TENSORS],
    /// The rows and the columns of a block of the mask, and the rows of a task.
    block: [usize; 2],
    tile: usize,
    /// Where `modify` takes its scores, their pitch, rows and columns, and the first one's batch,
    /// head, row and column. A place past its last argument is none.
    places: [usize; 8],
}

struct Launch<'a> {
    addresses: &'a [*mut f32; TENSORS],
    sizes: &'a Sizes,
    modify: Entry,
    softmax: Entry,
    keys: Keys,
    /// The arguments of `modify`.
    words: Vec<i64>,
}

/// The multiplications that a thread must be given to be worth waking.
const GRAIN: usize = 1 << 17;

/// # Safety
/// As for `entry`. The words are the tensors' addresses, those of `modify`, `Sizes`, and the
/// integers of `modify`. The columns of `out` are adjacent, as are the rows of `lse` and `peak`.
pub unsafe fn run<V: Vector>(
    words: *const i64,
    part: usize,
    parts: usize,
    description: *const Description,
) -> u32 {
    // SAFETY: the caller's promise.
    unsafe {
        let Description {
            modify,
            softmax,
            addresses,
            integers,
            out_of_memory,
            ..
        } = *description;
        let sizes = words.add(TENSORS + addresses).cast::<Sizes>();
        let [batches, heads, rows, width] = (*sizes).tensors[QUERY].sizes;
        let (keys, tile) = ((*sizes).tensors[KEY].sizes[2], (*sizes).tile);
        let tiles = rows.div_ceil(tile);
        if parts == 0 {
            let work = [batches, heads, rows + 16, keys, width]
                .into_iter()
                .fold(1, usize::saturating_mul);
            return (work / GRAIN).min(batches * heads * tiles).min(1 << 16) as u32;
        }
        let code =
            |start| transmute::<*const u8, Entry>(description.cast::<u8>().wrapping_add(start));
        let own = [
            (words.add(TENSORS), addresses),
            (sizes.add(1).cast(), integers),
        ];
        let mut launch = Launch {
            addresses: &*words.cast(),
            sizes: &*sizes,
            modify: code(modify),
            softmax: code(softmax),
            keys: (*description).keys,
            words: own
                .map(|(first, count)| std::slice::from_raw_parts(first, count))
                .concat(),
        };
        let mut scores = Vec::<f32>::new();
        // In turn, and each round in the other direction: under a causal mask later rows take longer.
        let turn = |round: usize| round * parts + [part, parts - 1 - part][round % 2];
        for task in (0..)
            .map(turn)
            .take_while(|&task| task < batches * heads * tiles)
        {
            let at = [
                task / tiles / heads,
                task / tiles % heads,
                task % tiles * tile,
            ];
            let height = tile.min(rows - at[2]);
            let runs = match launch.keys {
                Keys::Listed => launch.listed_columns(at),
                Keys::All => once(0..keys).collect(),
                Keys::Earlier => once(0..keys.min(at[2] + height)).collect(),
            };
            let total = runs.iter().map(Range::len).sum::<usize>();
            if scores.try_reserve(height * total).is_err() {
                return out_of_memory as u32;
            }
            let status = launch.attend::<V>(at, height, &runs, scores.as_mut_ptr());
            if status != 0 {
                return status;
            }
        }
        0
    }
}

impl Launch<'_> {
    /// A tensor's matrix from a row on. Coordinates are clamped, which broadcasts a dim of size 1.
    fn matrix(&self, tensor: usize, at: [usize; 3]) -> Matrix {
        let Tensor {
            offset,
            strides,
            sizes,
        } = &self.sizes.tensors[tensor];
        let steps = (0..3).map(|dim| at[dim].min(sizes[dim] - 1) as isize * strides[dim]);
        Matrix {
            data: self.addresses[tensor].wrapping_offset(offset + steps.sum::<isize>()),
            row: strides[2],
            column: strides[3],
        }
    }

    /// The columns of the blocks that are listed for a row, with neighbours joined.
    unsafe fn listed_columns(&self, [batch, head, row]: [usize; 3]) -> Vec<Range<usize>> {
        let (keys, [height, width]) = (self.sizes.tensors[KEY].sizes[2], self.sizes.block);
        let mut blocks = Vec::new();
        for list in LISTS {
            let [count, listed] =
                [list, list + 1].map(|x| self.matrix(x, [batch, head, row / height]));
            // SAFETY: as in `run`. The count is held to the length of the list.
            let number = |matrix: Matrix, at| unsafe { *matrix.at(0, at).cast::<i32>() };
            let count =
                (number(count, 0).max(0) as usize).min(self.sizes.tensors[list + 1].sizes[3]);
            blocks.extend((0..count).filter_map(|at| usize::try_from(number(listed, at)).ok()));
        }
        blocks.sort_unstable();
        let mut runs: Vec<Range<usize>> = Vec::new();
        for start in blocks
            .into_iter()
            .map(|block| block * width)
            .filter(|&start| start < keys)
        {
            let end = keys.min(start + width);
            match runs.last_mut() {
                Some(run) if run.end >= start => run.end = end,
                _ => runs.push(start..end),
            }
        }
        runs
    }

    /// Returns 0, or the number of a check that failed in the user's functions.
    unsafe fn attend<V: Vector>(
        &mut self,
        at @ [batch, head, top]: [usize; 3],
        rows: usize,
        runs: &[Range<usize>],
        scores: *mut f32,
    ) -> u32 {
        let [_, heads, _, width] = self.sizes.tensors[QUERY].sizes;
        let [_, shared_heads, _, value_width] = self.sizes.tensors[VALUE].sizes;
        let total = runs.iter().map(Range::len).sum::<usize>();
        let scores = Matrix {
            data: scores,
            row: total as isize,
            column: 1,
        };
        let source = |column| [batch, head / (heads / shared_heads), column];
        let multiply = |product: Product| {
            let plain = Fused {
                rows,
                depth: product.depth,
                ..Fused::default()
            };
            // SAFETY: as in `run`. Each product lies within the tensors and the scores.
            unsafe { blocks::multiply::<V>(&plain, &product) }
        };

        let mut done = 0;
        for run in runs {
            let Matrix { data, row, column } = self.matrix(KEY, source(run.start));
            let (keys, part) = (
                Matrix {
                    data,
                    row: column,
                    column: row,
                },
                scores.from(0, done),
            );
            multiply(Product::whole(
                [part, self.matrix(QUERY, at), keys],
                None,
                [rows, run.len(), width],
            ));
            let given = [
                part.data as usize,
                total,
                rows,
                run.len(),
                batch,
                head,
                top,
                run.start,
            ];
            for (&place, number) in self.sizes.places.iter().zip(given) {
                if let Some(word) = self.words.get_mut(place) {
                    *word = number as i64;
                }
            }
            // SAFETY: as in `run`.
            match unsafe { (self.modify)(self.words.as_ptr(), 0, 1) } {
                0 => done += run.len(),
                status => return status,
            }
        }

        let [lse, peak] = [LSE, PEAK].map(|tensor| self.matrix(tensor, at).data as usize);
        let words = match self.keys {
            Keys::Listed => [scores.data as usize, lse, peak, rows, total],
            _ => [scores.data as usize, lse, rows, total, 0],
        }
        .map(|word| word as i64);
        // SAFETY: as in `run`. It keeps its weights where their scores were, and cannot fail.
        unsafe { (self.softmax)(words.as_ptr(), 0, 1) };

        // With no block at all, an empty product writes zeros.
        let (out, mut done) = (self.matrix(OUT, at), 0);
        for run in runs.iter().cloned().chain(runs.is_empty().then_some(0..0)) {
            let matrices = [
                out,
                scores.from(0, done),
                self.matrix(VALUE, source(run.start)),
            ];
            multiply(Product::whole(
                matrices,
                (done > 0).then_some(out),
                [rows, value_width, run.len()],
            ));
            done += run.len();
        }
        0
    }
}
