//! What a launch gives the kernel. `targets/llvm/contraction.py` writes it.

use super::formula::{Formula, FormulaCode, Stream};
use super::matrix::{Matrix, Product};
use super::window::Window;

/// The part that is fixed at compile time. It lies in the kernel's code.
#[repr(C)]
pub struct Description {
    pub kind: Kind,
    pub right: FormulaCode,
    pub epilogue: FormulaCode,
    /// The right operand lies in panels already, each as deep as all its terms. Its strides hold
    /// for the first column of each.
    pub is_packed: usize,
}

#[derive(Clone, Copy, PartialEq)]
#[repr(usize)]
#[allow(dead_code)] // Python makes the values.
pub enum Kind {
    Matmul,
    /// A group is a batch, a pixel of the result a row, and a channel of the image a term.
    Convolution,
    /// One batch, whose columns are the channels.
    Depthwise,
    /// It has a description and arguments of its own.
    Attention,
    /// So has each of the rest.
    Int4,
    WeightGradient,
    Int8,
    Sort,
    Pair,
}

/// A batch of matrices, in elements.
#[repr(C)]
pub struct Layout {
    pub offset: isize,
    pub batch: isize,
    pub row: isize,
    pub column: isize,
}

#[repr(C)]
pub struct Sizes {
    pub batches: usize,
    pub rows: usize,
    pub columns: usize,
    pub depth: usize,
    pub has_bias: usize,
    /// Of the result, the left, the right and the bias.
    pub layouts: [Layout; 4],
}

pub struct Arguments<'a> {
    addresses: &'a [*mut f32; 4],
    pub sizes: &'a Sizes,
    pub fused: Fused<'a>,
}

/// What holds for all parts of a product.
#[derive(Default)]
pub struct Fused<'a> {
    pub rows: usize,
    pub depth: usize,
    pub right: Option<Formula<'a>>,
    pub epilogue: Option<Formula<'a>>,
    pub window: Option<&'a Window>,
    pub is_packed: bool,
}

impl<'a> Arguments<'a> {
    /// The words are four addresses and one for each stream, `Sizes`, each `Stream`, and then a
    /// convolution's `Window`. The streams of the right operand's formula come first.
    ///
    /// # Safety
    /// `words` are all that, and `description` lies in code that holds its formulas.
    pub unsafe fn read(words: *const i64, description: *const Description) -> Self {
        // SAFETY: the caller's promise.
        unsafe {
            let Description {
                right,
                epilogue,
                kind,
                is_packed,
            } = &*description;
            let count = right.streams + epilogue.streams;
            let addresses = words.add(4).cast::<*mut u8>();
            let sizes = addresses.add(count).cast::<Sizes>();
            let streams = sizes.add(1).cast::<Stream>();
            let formula = |code: &'a FormulaCode, first: usize| {
                code.bound(description.cast(), addresses.add(first), streams.add(first))
            };
            Self {
                addresses: &*words.cast(),
                sizes: &*sizes,
                fused: Fused {
                    rows: (*sizes).rows,
                    depth: (*sizes).depth,
                    right: formula(right, 0),
                    epilogue: formula(epilogue, right.streams),
                    window: (*kind != Kind::Matmul).then(|| &*streams.add(count).cast()),
                    is_packed: *is_packed != 0,
                },
            }
        }
    }

    pub fn product(&self, batch: usize) -> Product {
        let [result, left, right, bias] = std::array::from_fn(|at| {
            let layout = &self.sizes.layouts[at];
            let start = layout.offset + layout.batch * batch as isize;
            Matrix {
                data: self.addresses[at].wrapping_offset(start),
                row: layout.row,
                column: layout.column,
            }
        });
        let Sizes {
            rows,
            columns,
            depth,
            has_bias,
            ..
        } = *self.sizes;
        let bias = (has_bias != 0).then_some(bias);
        Product {
            batch,
            ..Product::whole([result, left, right], bias, [rows, columns, depth])
        }
    }
}

impl Fused<'_> {
    /// Runs the epilogue on some rows of a product whose sums are complete.
    ///
    /// # Safety
    /// The product is a part of this launch's.
    #[inline(always)]
    pub unsafe fn finish(&self, product: &Product, top: usize, height: usize) {
        if let Some(epilogue) = &self.epilogue {
            let start = [product.batch, product.first_row + top, product.first_column];
            // SAFETY: the caller's promise.
            unsafe { epilogue.run(start, height, product.columns, None) }
        }
    }
}
