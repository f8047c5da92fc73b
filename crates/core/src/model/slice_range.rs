//! Ranges of slices or framebuffer slots, and the ways to lay several side by side.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, ToSchema,
)]
#[schema(as = Span)]
pub struct SliceRange {
    pub start: u32,
    pub size: u32,
}

impl SliceRange {
    pub fn end(self) -> u32 {
        self.start.saturating_add(self.size)
    }

    pub fn overlaps(self, other: Self) -> bool {
        self.start < other.end() && other.start < self.end()
    }
}

/// Seven instances that all differ take 13,700 steps on seven slices. Only a made-up card needs more.
const MAX_STEPS: usize = 50_000;

/// Gives every way to assign each item one of its allowed ranges with no overlap, or the first ways if there are too many.
///
/// Neighbouring items with the same key are interchangeable, and each such set appears once.
pub fn packings<K: PartialEq>(items: &[(K, &[SliceRange])]) -> Vec<Vec<SliceRange>> {
    fn extend<K: PartialEq>(
        items: &[(K, &[SliceRange])],
        chosen: &mut Vec<SliceRange>,
        complete: &mut Vec<Vec<SliceRange>>,
        steps: &mut usize,
    ) {
        let Some((key, allowed)) = items.get(chosen.len()) else {
            complete.push(chosen.clone());
            return;
        };
        let follows_same_key = !chosen.is_empty() && items[chosen.len() - 1].0 == *key;
        for &range in *allowed {
            let is_in_order = !follows_same_key || chosen.last() < Some(&range);
            let fits = is_in_order && !chosen.iter().any(|taken| taken.overlaps(range));
            if fits && *steps < MAX_STEPS {
                *steps += 1;
                chosen.push(range);
                extend(items, chosen, complete, steps);
                chosen.pop();
            }
        }
    }
    let mut complete = Vec::new();
    extend(items, &mut Vec::new(), &mut complete, &mut 0);
    complete
}
