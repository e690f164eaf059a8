//! Random expressions, compared with their plain meaning at every point of a small domain.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::atom::{Atom, Kind, Op};
use super::error::{Error, Result};
use super::loops::Nest;
use super::poly::Poly;
use super::substitute::Substitution;
use super::{prove, query, rules, table};

#[derive(Clone, Debug)]
enum Tree {
    Constant(i64),
    Leaf(usize),
    Add(Box<Tree>, Box<Tree>),
    Mul(Box<Tree>, Box<Tree>),
    Binary(Op, Box<Tree>, Box<Tree>),
}

/// Three symbols, then the vars.
const NAMES: [&str; 9] = ["s", "u", "z", "i", "j", "k", "a", "b", "c"];
type Point = [i64; 9];

fn leaves() -> Vec<Poly> {
    let symbol = |at: usize, low, high| Poly::from(Atom::symbol(NAMES[at], low, high).unwrap());
    let (s, u) = (symbol(0, Some(2), None), symbol(1, Some(0), None));
    let half = rules::apply(Op::FloorDiv, &s.plus(1).unwrap(), &2.into()).unwrap();
    let extents = [
        4.into(),
        6.into(),
        s.clone(),
        u.clone(),
        s.mul(&u).unwrap(),
        half,
    ];
    let vars = NAMES[3..]
        .iter()
        .zip(extents)
        .map(|(name, n)| Atom::var(name, n).unwrap().into());
    [s, u, symbol(2, None, Some(3))]
        .into_iter()
        .chain(vars)
        .collect()
}

/// The ends of each range and its middle. A var with an empty range gets -1.
fn points() -> impl Strategy<Value = Vec<Point>> {
    let point = (2..7i64, 0..5i64, -5..4i64, any::<[u8; 6]>()).prop_map(|(s, u, z, picks)| {
        let mut point = [s, u, z, 4, 6, s, u, s * u, (s + 1) / 2];
        for (value, pick) in point[3..].iter_mut().zip(picks) {
            *value = match pick % 4 {
                _ if *value == 0 => -1,
                0 => 0,
                1 => *value - 1,
                _ => i64::from(pick / 4) % *value,
            };
        }
        point
    });
    prop::collection::vec(point, 60)
}

fn add(a: Tree, b: Tree) -> Tree {
    Tree::Add(a.into(), b.into())
}

fn mul(a: Tree, b: Tree) -> Tree {
    Tree::Mul(a.into(), b.into())
}

fn binary(op: Op, a: Tree, b: Tree) -> Tree {
    Tree::Binary(op, a.into(), b.into())
}

/// What divisors and strides look like: few enough that they often share a factor.
fn sizes() -> BoxedStrategy<Tree> {
    let factor = prop_oneof![
        6 => prop::sample::select(vec![-4, -1, 1, 2, 2, 3, 4, 6]).prop_map(Tree::Constant),
        4 => prop::sample::select(vec![0, 0, 0, 1, 2]).prop_map(Tree::Leaf),
        1 => Just(binary(Op::Max, Tree::Leaf(1), Tree::Constant(1))),
        1 => (-3..2i64).prop_map(|c| add(Tree::Leaf(0), Tree::Constant(c))),
    ];
    prop_oneof![2 => factor.clone(), 1 => (factor.clone(), factor).prop_map(|(a, b)| mul(a, b))]
        .boxed()
}

fn trees() -> impl Strategy<Value = Tree> {
    let leaf = prop_oneof![
        1 => (-9..10i64).prop_map(Tree::Constant),
        4 => (0..NAMES.len()).prop_map(Tree::Leaf),
    ];
    leaf.prop_recursive(5, 24, 2, |tree| {
        let division = prop::sample::select(vec![Op::FloorDiv, Op::Mod]);
        let any_op = prop::sample::select(vec![Op::FloorDiv, Op::Mod, Op::Min, Op::Max]);
        let digits =
            (tree.clone(), sizes(), sizes(), sizes(), 0..3).prop_map(|(x, a, b, k, form)| {
                let quotient = binary(Op::FloorDiv, x.clone(), a.clone());
                let (high, low, n) = match form {
                    0 => (quotient, x, a),
                    1 => (binary(Op::Mod, quotient, b), x, a),
                    _ => (binary(Op::FloorDiv, x, mul(a, b.clone())), quotient, b),
                };
                mul(k, add(mul(n.clone(), high), binary(Op::Mod, low, n)))
            });
        prop_oneof![
            4 => (tree.clone(), sizes(), tree.clone()).prop_map(|(a, n, b)| add(mul(a, n), b)),
            4 => (division, tree.clone(), sizes()).prop_map(|(op, x, n)| binary(op, x, n)),
            2 => (any_op, tree.clone(), tree.clone()).prop_map(|(op, a, b)| binary(op, a, b)),
            1 => (tree.clone(), tree).prop_map(|(a, b)| mul(a, b)),
            1 => digits,
        ]
    })
}

impl Tree {
    fn build(&self, leaves: &[Poly]) -> Result<Poly> {
        match self {
            Tree::Constant(value) => Ok((*value).into()),
            Tree::Leaf(at) => Ok(leaves[*at].clone()),
            Tree::Add(a, b) => a
                .build(leaves)?
                .add(&b.build(leaves)?)
                .map(rules::recombine),
            Tree::Mul(a, b) => a
                .build(leaves)?
                .mul(&b.build(leaves)?)
                .map(rules::recombine),
            Tree::Binary(op, a, b) => rules::apply(*op, &a.build(leaves)?, &b.build(leaves)?),
        }
    }

    /// `None` where it divides by zero or uses a var with no value.
    fn value(&self, point: &Point) -> Option<i64> {
        match self {
            Tree::Constant(value) => Some(*value),
            Tree::Leaf(at) => Some(point[*at]).filter(|value| *at < 3 || *value >= 0),
            Tree::Add(a, b) => a.value(point)?.checked_add(b.value(point)?),
            Tree::Mul(a, b) => a.value(point)?.checked_mul(b.value(point)?),
            Tree::Binary(op, a, b) => {
                let (a, b) = (a.value(point)?, b.value(point)?);
                let floor = || {
                    if b > 0 {
                        Some(a.div_euclid(b))
                    } else {
                        (-a).checked_div_euclid(-b)
                    }
                };
                match op {
                    Op::FloorDiv => floor(),
                    Op::Mod => Some(a - b * floor()?),
                    Op::Min => Some(a.min(b)),
                    Op::Max => Some(a.max(b)),
                }
            }
        }
    }
}

fn value_at(index: &Poly, point: &Point) -> Result<i64> {
    query::evaluate(index, &|name| {
        Ok(point[NAMES.iter().position(|n| *n == name).unwrap()])
    })
}

/// Applies the rules again to every part.
fn rebuilt(index: &Poly) -> Result<Poly> {
    let mut sum = Poly::default();
    for term in index.terms() {
        let mut product = Poly::from(term.coefficient);
        for factor in &term.factors {
            product = product.mul(&match factor.kind() {
                Kind::Binary(op, a, b) => rules::apply(*op, &rebuilt(a)?, &rebuilt(b)?)?,
                _ => factor.into(),
            })?;
        }
        sum = sum.add(&product)?;
    }
    Ok(rules::recombine(sum))
}

/// The values of the indices in the order in which the loops visit them.
fn visit(loops: &[Atom], indices: &[Poly], given: &[(String, i64)]) -> Vec<Result<i64>> {
    let lookup = |name: &str| Ok(given.iter().find(|(known, _)| known == name).unwrap().1);
    let Some((outer, inner)) = loops.split_first() else {
        return indices
            .iter()
            .map(|index| query::evaluate(index, &lookup))
            .collect();
    };
    let extent = query::evaluate::<Error>(outer.extent().unwrap(), &lookup).unwrap();
    let step = |value| {
        visit(
            inner,
            indices,
            &[given, &[(outer.to_string(), value)]].concat(),
        )
    };
    (0..extent).flat_map(step).collect()
}

fn config() -> ProptestConfig {
    let cases = std::env::var("PROPTEST_CASES").map_or(600, |cases| cases.parse().unwrap());
    let rng_seed = RngSeed::Fixed(1);
    ProptestConfig {
        cases,
        rng_seed,
        failure_persistence: None,
        ..ProptestConfig::default()
    }
}

proptest! {
    #![proptest_config(config())]

    #[test]
    fn values_and_bounds_hold(tree in trees(), points in points()) {
        let index = tree.build(&leaves());
        for (point, value) in points.iter().filter_map(|p| Some((p, tree.value(p)?))) {
            let index = index.as_ref().unwrap();
            prop_assert_eq!(value_at(index, point), Ok(value), "{} at {:?}", index, point);
            let (low, high) = query::bounds(index);
            prop_assert!(low.is_none_or(|low| low <= value), "{index} at {point:?}");
            prop_assert!(high.is_none_or(|high| value <= high), "{index} at {point:?}");
        }
    }

    #[test]
    fn proofs_hold(a in trees(), b in trees(), slack in -2..4i64, points in points()) {
        let b = add(b, Tree::Constant(slack));
        let leaves = leaves();
        if let (Ok(left), Ok(right)) = (a.build(&leaves), b.build(&leaves)) {
            let ordered = prove::proves_le(&left, &right);
            let divisible = query::proves_divisible(&left, &right) == Ok(true);
            for (x, y) in points.iter().filter_map(|point| a.value(point).zip(b.value(point))) {
                prop_assert!(!ordered || x <= y, "{left} <= {right}");
                prop_assert!(!divisible || y == 0 || x % y == 0, "{right} divides {left}");
            }
        }
    }

    #[test]
    fn a_second_pass_changes_nothing(tree in trees()) {
        if let Ok(index) = tree.build(&leaves()) {
            prop_assert_eq!(rebuilt(&index), Ok(index));
        }
    }

    #[test]
    fn a_table_restores_the_expression(tree in trees()) {
        if let Ok(index) = tree.build(&leaves()) {
            prop_assert_eq!(table::restore(table::flatten(&index)), Ok(index));
        }
    }

    #[test]
    fn substitution_composes(tree in trees(), image in trees(), points in points()) {
        let leaves = leaves();
        let image = binary(Op::Mod, image, Tree::Constant(6));
        if let (Ok(index), Ok(new)) = (tree.build(&leaves), image.build(&leaves)) {
            let j = leaves[4].as_atom().unwrap().clone();
            let composed = Substitution::new([(j, new)]).apply(&index);
            for point in &points {
                let mut moved = *point;
                moved[4] = image.value(point).unwrap_or(-1);
                if let Some(value) = tree.value(&moved).filter(|_| moved[4] >= 0) {
                    prop_assert_eq!(value_at(composed.as_ref().unwrap(), point), Ok(value));
                }
            }
        }
    }

    #[test]
    fn reshaped_loops_visit_the_same_values(
        tree in trees(),
        order in Just(vec![3, 4, 7]).prop_shuffle(),
        (s, u) in (2..4i64, 0..3i64),
    ) {
        let mut leaves = leaves();
        let loops: Vec<Atom> = order.iter().map(|&at| leaves[at].as_atom().unwrap().clone()).collect();
        let flat = loops.iter().fold(Poly::default(), |flat, var| {
            Poly::from(var).add_product(&flat, var.extent().unwrap()).unwrap()
        });
        for other in [5, 6, 8] {
            leaves[other] = flat.clone();
        }
        if let Ok(index) = tree.build(&leaves) {
            let sizes = [("s".into(), s), ("u".into(), u), ("z".into(), -2)];
            let indices = vec![index, flat];
            let expected = visit(&loops, &indices, &sizes);
            let nest = || Nest::new(loops.clone(), indices.clone()).unwrap();
            for nest in [nest().merge().unwrap(), nest().split()] {
                let mut change = Substitution::new(loops.iter().cloned().zip(nest.originals));
                let moved: Result<Vec<Poly>> = indices.iter().map(|x| change.apply(x)).collect();
                if expected.iter().all(Result::is_ok) {
                    prop_assert_eq!(&visit(&nest.loops, &moved.unwrap(), &sizes), &expected);
                }
            }
        }
    }

    #[test]
    fn extreme_constants_keep_their_value_or_are_refused(
        constants in prop::array::uniform4(prop::sample::select(
            vec![i64::MIN, i64::MIN + 1, -(1 << 32), -3, -1, 1, 2, 1 << 32, 1 << 62, i64::MAX],
        )),
        ops in prop::array::uniform2(prop::sample::select(vec![Op::FloorDiv, Op::Mod, Op::Min])),
        leaf in 0..6usize,
        points in points(),
    ) {
        let [k, c, m, n] = constants.map(i128::from);
        let [stride, offset, first, second] = constants.map(Tree::Constant);
        let x = add(mul(Tree::Leaf(leaf), stride), offset);
        let exact = |op, a: i128, b: i128| {
            let floor = if b > 0 { a.div_euclid(b) } else { (-a).div_euclid(-b) };
            match op {
                Op::FloorDiv => floor,
                Op::Mod => a - b * floor,
                _ => a.min(b),
            }
        };
        if let Ok(index) = binary(ops[1], binary(ops[0], x, first), second).build(&leaves()) {
            let (low, high) = query::bounds(&index);
            for point in &points {
                let value = exact(ops[1], exact(ops[0], k * i128::from(point[leaf]) + c, m), n);
                let got = value_at(&index, point).map(i128::from);
                prop_assert!(got == Ok(value) || got == Err(Error::Overflow), "{index}");
                prop_assert!(low.is_none_or(|low| i128::from(low) <= value), "{index}");
                prop_assert!(high.is_none_or(|high| value <= i128::from(high)), "{index}");
            }
        }
    }
}
