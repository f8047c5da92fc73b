//! Runs of slices or framebuffer slots, and the ways to lay several side by side.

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

/// Seven instances that all differ take 13,700 on seven slices. Only a made-up card needs more.
const MAX_STEPS: usize = 50_000;

/// Every way to give each item one of its allowed spans with no overlap, or the first of too many.
///
/// Neighbouring items of the same kind are interchangeable, and each such set appears once.
pub fn packings<K: PartialEq>(items: &[(K, &[SliceRange])]) -> Vec<Vec<SliceRange>> {
    fn extend<K: PartialEq>(
        items: &[(K, &[SliceRange])],
        chosen: &mut Vec<SliceRange>,
        found: &mut Vec<Vec<SliceRange>>,
        steps: &mut usize,
    ) {
        let Some((kind, allowed)) = items.get(chosen.len()) else {
            found.push(chosen.clone());
            return;
        };
        let twin = chosen
            .last()
            .copied()
            .filter(|_| items[chosen.len() - 1].0 == *kind);
        for &span in *allowed {
            let fits = twin.is_none_or(|twin| twin < span)
                && !chosen.iter().any(|taken| taken.overlaps(span));
            if fits && *steps < MAX_STEPS {
                *steps += 1;
                chosen.push(span);
                extend(items, chosen, found, steps);
                chosen.pop();
            }
        }
    }
    let mut found = Vec::new();
    extend(items, &mut Vec::new(), &mut found, &mut 0);
    found
}
