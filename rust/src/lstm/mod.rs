//! The loop over time of a small LSTM layer, for which a call of oneDNN takes longer to set up than
//! to run. The gates lie as in torch: input, forget, candidate, output.

mod product;
pub mod python;

use product::{add_product, plus_product};

#[derive(Clone, Copy)]
pub struct Layer {
    pub length: usize,
    pub batch: usize,
    pub width: usize,
    pub reverse: bool,
}

impl Layer {
    /// The elements of one state.
    fn states(self) -> usize {
        self.batch * self.width
    }

    fn time(self, step: usize) -> usize {
        if self.reverse {
            self.length - 1 - step
        } else {
            step
        }
    }
}

pub struct Forward<'a> {
    /// What the input and the biases add to the gates, at each time.
    pub driven: &'a [f32],
    /// `width` rows of `4 * width`.
    pub weight: &'a [f32],
    pub hidden: &'a [f32],
    /// The first one, which becomes the last.
    pub cell: &'a mut [f32],
    pub output: &'a mut [f32],
    /// These two are for backward, and may be empty.
    pub gates: &'a mut [f32],
    pub cells: &'a mut [f32],
}

pub struct Backward<'a> {
    /// The gradient of the output.
    pub given: &'a [f32],
    /// `4 * width` rows of `width`.
    pub weight: &'a [f32],
    pub gates: &'a [f32],
    pub cells: &'a [f32],
    pub first_cell: &'a [f32],
    /// The gradients of the last states, which become those of the first.
    pub of_hidden: &'a mut [f32],
    pub of_cell: &'a mut [f32],
    pub of_driven: &'a mut [f32],
}

/// Compiles a function for AVX2 too.
macro_rules! widest {
    ($name:ident, $body:ident, $arrays:ty) => {
        pub fn $name(layer: Layer, arrays: $arrays) {
            #[cfg(target_arch = "x86_64")]
            if is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma") {
                #[target_feature(enable = "avx2,fma")]
                fn wide(layer: Layer, arrays: $arrays) {
                    $body::<true>(layer, arrays);
                }
                // SAFETY: this CPU has the features.
                return unsafe { wide(layer, arrays) };
            }
            $body::<{ cfg!(target_arch = "aarch64") }>(layer, arrays);
        }
    };
}

widest!(forward, run_forward, Forward<'_>);
widest!(backward, run_backward, Backward<'_>);

#[inline(always)]
fn run_forward<const FMA: bool>(layer: Layer, arrays: Forward<'_>) {
    let (width, states) = (layer.width, layer.states());
    let mut hidden = arrays.hidden.to_vec();
    let mut gates = vec![0.0; 4 * states];
    for step in 0..layer.length {
        let at = layer.time(step) * states;
        gates.copy_from_slice(&arrays.driven[4 * at..][..4 * states]);
        add_product::<FMA>(&mut gates, &hidden, arrays.weight, width, 4 * width);
        for (row, gates) in gates.chunks_exact_mut(4 * width).enumerate() {
            let cell = &mut arrays.cell[row * width..][..width];
            let hidden = &mut hidden[row * width..][..width];
            let [input, forget, candidate, output] = quarters(gates, width);
            for i in 0..width {
                (input[i], forget[i]) = (sigmoid::<FMA>(input[i]), sigmoid::<FMA>(forget[i]));
                (candidate[i], output[i]) = (tanh::<FMA>(candidate[i]), sigmoid::<FMA>(output[i]));
            }
            for i in 0..width {
                cell[i] = forget[i] * cell[i] + input[i] * candidate[i];
                hidden[i] = output[i] * tanh::<FMA>(cell[i]);
            }
        }
        arrays.output[at..][..states].copy_from_slice(&hidden);
        if !arrays.gates.is_empty() {
            arrays.gates[4 * at..][..4 * states].copy_from_slice(&gates);
            arrays.cells[at..][..states].copy_from_slice(arrays.cell);
        }
    }
}

#[inline(always)]
fn run_backward<const FMA: bool>(layer: Layer, arrays: Backward<'_>) {
    let (width, states) = (layer.width, layer.states());
    for step in (0..layer.length).rev() {
        let at = layer.time(step) * states;
        let before = match step {
            0 => arrays.first_cell,
            _ => &arrays.cells[layer.time(step - 1) * states..],
        };
        let of_gates = &mut arrays.of_driven[4 * at..][..4 * states];
        for (row, of_gates) in of_gates.chunks_exact_mut(4 * width).enumerate() {
            let (start, now) = (row * width, at + row * width);
            let [input, forget, candidate, output] =
                [0, 1, 2, 3].map(|gate| &arrays.gates[4 * now + gate * width..][..width]);
            let [of_input, of_forget, of_candidate, of_output] = quarters(of_gates, width);
            let (given, cell) = (&arrays.given[now..][..width], &arrays.cells[now..][..width]);
            let (before, later) = (
                &before[start..][..width],
                &arrays.of_hidden[start..][..width],
            );
            let of_cell = &mut arrays.of_cell[start..][..width];
            for i in 0..width {
                let (total, squashed) = (given[i] + later[i], tanh::<FMA>(cell[i]));
                of_output[i] = total * squashed * output[i] * (1.0 - output[i]);
                of_cell[i] += total * output[i] * (1.0 - squashed * squashed);
            }
            for i in 0..width {
                of_input[i] = of_cell[i] * candidate[i] * input[i] * (1.0 - input[i]);
                of_forget[i] = of_cell[i] * before[i] * forget[i] * (1.0 - forget[i]);
                of_candidate[i] = of_cell[i] * input[i] * (1.0 - candidate[i] * candidate[i]);
                of_cell[i] *= forget[i];
            }
        }
        arrays.of_hidden.fill(0.0);
        add_product::<FMA>(arrays.of_hidden, of_gates, arrays.weight, 4 * width, width);
    }
}

#[inline(always)]
fn quarters(gates: &mut [f32], width: usize) -> [&mut [f32]; 4] {
    let (first, rest) = gates.split_at_mut(width);
    let (second, rest) = rest.split_at_mut(width);
    let (third, rest) = rest.split_at_mut(width);
    [first, second, third, &mut rest[..width]]
}

#[inline(always)]
fn sigmoid<const FMA: bool>(x: f32) -> f32 {
    1.0 / (2.0 + exp_minus_one::<FMA>(-x))
}

#[inline(always)]
fn tanh<const FMA: bool>(x: f32) -> f32 {
    let grown = exp_minus_one::<FMA>(2.0 * x.abs());
    (grown / (grown + 2.0)).copysign(x)
}

/// Has no branch or call, so that loops over it become vectors. It stays finite, and keeps NaN.
#[inline(always)]
fn exp_minus_one<const FMA: bool>(x: f32) -> f32 {
    // Adding this rounds to an integer, and leaves that in the lowest bits.
    const ROUNDER: f32 = 12_582_912.0;
    const LN_2_HIGH: f32 = 355.0 / 512.0;
    const LN_2_LOW: f32 = -2.121_944_4e-4;
    let x = x.clamp(-87.0, 87.0);
    let shifted = plus_product::<FMA>(ROUNDER, x, std::f32::consts::LOG2_E);
    let twos = shifted - ROUNDER;
    let rest = plus_product::<FMA>(plus_product::<FMA>(x, twos, -LN_2_HIGH), twos, -LN_2_LOW);
    let mut series = 1.0 / 5040.0;
    for factorial in [720.0, 120.0, 24.0, 6.0, 2.0, 1.0] {
        series = plus_product::<FMA>(1.0 / factorial, series, rest);
    }
    let power = f32::from_bits(shifted.to_bits().wrapping_add(127) << 23);
    plus_product::<FMA>(power - 1.0, power, series * rest)
}

#[cfg(test)]
mod tests {
    #[test]
    fn activations_are_accurate_and_keep_nan() {
        check(super::sigmoid::<false>, super::tanh::<false>);
        check(super::sigmoid::<true>, super::tanh::<true>);
    }

    fn check(sigmoid: fn(f32) -> f32, tanh: fn(f32) -> f32) {
        let near_zero = (1..60).map(|n| 0.5_f32.powi(n));
        for x in (-800..800_i16)
            .map(|n| f32::from(n) / 10.0)
            .chain(near_zero)
        {
            let wide = f64::from(x);
            for (got, exact) in [
                (tanh(x), wide.tanh()),
                (sigmoid(x), 1.0 / (1.0 + (-wide).exp())),
            ] {
                assert!(
                    (f64::from(got) - exact).abs() <= 4e-7 * exact.abs(),
                    "at {x}"
                );
            }
        }
        assert!(tanh(f32::NAN).is_nan() && sigmoid(f32::NAN).is_nan());
        assert_eq!(
            [tanh(f32::NEG_INFINITY), sigmoid(f32::INFINITY)],
            [-1.0, 1.0]
        );
    }
}
