//! Which forward node caused each backward node, by autograd's sequence numbers.

use rustc_hash::FxHashMap;

#[derive(Clone, Copy, Debug)]
pub enum Tag {
    Forward(i64),
    Backward(i64),
    /// A node with no number, or a sum of gradients, which no one forward node caused.
    Unmatched,
}

/// Pairs of positions `(backward, forward)`. The first forward node with a number owns it, even
/// when it comes after the backward node, as it does in a subgraph.
pub fn match_owners(tags: &[Tag]) -> Vec<(usize, usize)> {
    let mut owners = FxHashMap::default();
    for (position, tag) in tags.iter().enumerate() {
        if let Tag::Forward(number) = *tag {
            owners.entry(number).or_insert(position);
        }
    }
    let pair = |(position, tag): (usize, &Tag)| match tag {
        Tag::Backward(number) => Some((position, *owners.get(number)?)),
        _ => None,
    };
    tags.iter().enumerate().filter_map(pair).collect()
}

#[cfg(test)]
mod tests {
    use super::Tag::{Backward, Forward, Unmatched};
    use super::*;

    #[test]
    fn the_first_forward_node_owns_a_number() {
        let tags = [
            Backward(-1),
            Forward(7),
            Forward(7),
            Unmatched,
            Backward(7),
            Backward(8),
        ];
        let tags = [&tags[..], &[Backward(7), Forward(-1)]].concat();
        assert_eq!(match_owners(&tags), [(0, 7), (4, 1), (6, 1)]);
    }
}
