use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::arguments::{Layout, Sizes};
use super::doubled::Doubled;
use super::formula::FormulaCode;
use super::*;

#[repr(C)]
struct Words {
    addresses: [*mut f32; 4],
    sizes: Sizes,
}

const NO_FORMULA: FormulaCode = FormulaCode {
    start: 0,
    streams: 0,
    unit: 1,
    pitched: 0,
};
pub const PLAIN: Description = Description {
    right: NO_FORMULA,
    epilogue: NO_FORMULA,
    kind: Kind::Matmul,
    is_packed: 0,
};

/// An entry that this CPU runs, and the width of its panels.
pub fn kernel(is_wide: bool) -> Option<(Entry, usize)> {
    let narrow = entry_for("avx2")?;
    Some(match is_wide {
        true => (
            entry_for("avx512").unwrap_or(entry::<Doubled>),
            Avx512::COLUMNS,
        ),
        false => (narrow, Avx2::COLUMNS),
    })
}

/// Small integers, so that every order of summing gives the same result.
struct Operand {
    values: Vec<f32>,
    strides: [usize; 3],
}

impl Operand {
    fn new([batches, rows, columns]: [usize; 3], kind: usize) -> Self {
        let kinds = [
            (columns + 3, 1),
            (1, rows + 50),
            (1, rows),
            (2 * columns, 2),
            (0, 1),
            (1, 0),
        ];
        let (row, column) = kinds[kind];
        let batch = rows * row + columns * column + 1;
        let value = |at: usize| ((at * at / 3 + kind) % 7) as f32 - 3.0;
        Self {
            values: (0..batches * batch).map(value).collect(),
            strides: [batch, row, column],
        }
    }

    fn place(&self, at: [usize; 3]) -> usize {
        at.iter().zip(self.strides).map(|(i, step)| i * step).sum()
    }

    fn get(&self, at: [usize; 3]) -> f32 {
        self.values[self.place(at)]
    }

    fn layout(&self) -> Layout {
        let [batch, row, column] = self.strides.map(|step| step as isize);
        Layout {
            offset: 0,
            batch,
            row,
            column,
        }
    }
}

/// One of them may cross the edge of a block or a region.
fn sizes() -> impl Strategy<Value = [usize; 3]> {
    let short = || 0..40_usize;
    prop_oneof![
        [short(), short(), short()],
        [40..900_usize, short(), short()],
        [short(), 40..1100_usize, short()],
        [short(), short(), 40..1700_usize],
        [1..4_usize, 200..600_usize, 200..800_usize],
        [1..14_usize, 1..70_usize, 120..2100_usize],
    ]
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 250,
        rng_seed: RngSeed::Fixed(0),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn shares_write_the_product_and_nothing_else(
        [rows, columns, depth] in sizes(),
        batches in 1..3_usize,
        kinds in [0..6_usize, 0..6_usize, 0..6_usize],
        has_bias: bool,
        parts in 1..12_i64,
        is_wide: bool,
    ) {
        let Some((entry, _)) = kernel(is_wide) else { return Ok(()) };
        let mut operands = [
            Operand::new([batches, rows, columns], 0),
            Operand::new([batches, rows, depth], kinds[0]),
            Operand::new([batches, depth, columns], kinds[1]),
            Operand::new([batches, rows, columns], kinds[2]),
        ];
        let [result, left, right, bias] = &operands;
        let mut expected = result.values.clone();
        for at in 0..batches * rows * columns {
            let at @ [b, i, j] = [at / columns / rows, at / columns % rows, at % columns];
            let sum: f32 = (0..depth).map(|k| left.get([b, i, k]) * right.get([b, k, j])).sum();
            expected[result.place(at)] = sum + if has_bias { bias.get(at) } else { 0.0 };
        }
        let arguments = Words {
            addresses: operands.each_mut().map(|operand| operand.values.as_mut_ptr()),
            sizes: Sizes {
                batches,
                rows,
                columns,
                depth,
                has_bias: has_bias.into(),
                layouts: operands.each_ref().map(Operand::layout),
            },
        };
        for part in 0..parts {
            // SAFETY: the CPU has been checked, and each operand holds all that its layout reaches.
            unsafe { entry((&raw const arguments).cast(), part, parts, &PLAIN) };
        }
        prop_assert!(operands[0].values == expected);
    }
}
