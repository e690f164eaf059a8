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
pub fn match_owners(tags: &[Tag]) -> impl Iterator<Item = (usize, usize)> {
    let owners = Owners::of(tags);
    tags.iter()
        .enumerate()
        .filter_map(move |(position, tag)| match *tag {
            Tag::Backward(number) => Some((position, owners.get(number)?)),
            _ => None,
        })
}

/// Autograd counts up by one, so nearly every number finds room in an array, which stays in cache.
struct Owners {
    lowest: i64,
    near: Vec<Option<usize>>,
    far: FxHashMap<i64, usize>,
}

impl Owners {
    fn of(tags: &[Tag]) -> Self {
        let forward = tags
            .iter()
            .enumerate()
            .filter_map(|(position, tag)| match *tag {
                Tag::Forward(number) => Some((position, number)),
                _ => None,
            });
        let lowest = forward.clone().map(|(_, number)| number).min().unwrap_or(0);
        let (mut near, mut far) = (Vec::new(), FxHashMap::default());
        for (position, number) in forward {
            if number.abs_diff(lowest) < tags.len() as u64 {
                let slot = number.abs_diff(lowest) as usize;
                near.resize(near.len().max(slot + 1), None);
                near[slot].get_or_insert(position);
            } else {
                far.entry(number).or_insert(position);
            }
        }
        Self { lowest, near, far }
    }

    fn get(&self, number: i64) -> Option<usize> {
        let slot = number
            .checked_sub(self.lowest)
            .and_then(|slot| usize::try_from(slot).ok());
        match slot.and_then(|slot| self.near.get(slot)) {
            Some(&owner) => owner,
            None => self.far.get(&number).copied(),
        }
    }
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
        assert_eq!(
            match_owners(&tags).collect::<Vec<_>>(),
            [(0, 7), (4, 1), (6, 1)]
        );
    }

    #[test]
    fn numbers_may_lie_far_apart() {
        let numbers = [i64::MAX, i64::MIN, 0, i64::MAX];
        let tags = [numbers.map(Forward), numbers.map(Backward)].concat();
        assert_eq!(
            match_owners(&tags).collect::<Vec<_>>(),
            [(4, 0), (5, 1), (6, 2), (7, 0)]
        );
    }
}
