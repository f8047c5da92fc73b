//! A map that is cheap to copy, and that knows which of its entries have changed since it was
//! stored.

use std::collections::BTreeSet;

use rpds::RedBlackTreeMapSync;

#[derive(Clone, Debug)]
pub struct ChangeTrackingMap<K: Ord, V> {
    entries: RedBlackTreeMapSync<K, V>,
    changed: BTreeSet<K>,
}

impl<K: Ord, V> Default for ChangeTrackingMap<K, V> {
    fn default() -> Self {
        Self {
            entries: RedBlackTreeMapSync::new_sync(),
            changed: BTreeSet::new(),
        }
    }
}

impl<K: Ord + Clone, V: PartialEq> ChangeTrackingMap<K, V> {
    pub fn get(&self, key: &K) -> Option<&V> {
        self.entries.get(key)
    }

    pub fn contains_key(&self, key: &K) -> bool {
        self.entries.contains_key(key)
    }

    pub fn iter(&self) -> impl Iterator<Item = (&K, &V)> {
        self.entries.iter()
    }

    pub fn values(&self) -> impl Iterator<Item = &V> {
        self.entries.values()
    }

    pub fn values_from(&self, first: K) -> impl Iterator<Item = &V> {
        self.entries.range(first..).map(|(_, value)| value)
    }

    pub fn insert(&mut self, key: K, value: V) {
        if self.get(&key) != Some(&value) {
            self.changed.insert(key.clone());
            self.entries.insert_mut(key, value);
        }
    }

    pub fn remove(&mut self, key: &K) {
        if self.entries.remove_mut(key) {
            self.changed.insert(key.clone());
        }
    }

    /// Gives each key that has changed, with its entry unless that has been removed.
    pub fn changes(&self) -> impl Iterator<Item = (&K, Option<&V>)> {
        self.changed.iter().map(|key| (key, self.get(key)))
    }

    pub fn forget_changes(&mut self) {
        self.changed.clear();
    }
}
