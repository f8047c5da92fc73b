//! Asks the user database about a local caller. That can hang, so each lookup has a thread of its own.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use nix::unistd::{Gid, Uid};
use tokio::sync::watch;

use super::access::Peer;

/// A directory service that takes longer leaves a user known by number alone.
const LOOKUP_TIMEOUT: Duration = Duration::from_secs(2);
/// A lookup that hangs keeps its thread.
const MAX_LOOKUPS: usize = 256;

/// This has the user, the group and the login user of a caller.
type Credentials = (Uid, Gid, Option<Uid>);
type UnderWay = HashMap<Credentials, watch::Receiver<Option<Peer>>>;

/// The connections of one caller share the lookup that is under way.
#[derive(Clone)]
pub struct Lookups {
    under_way: Arc<Mutex<UnderWay>>,
    look_up: fn(Uid, Gid, Option<Uid>) -> Peer,
}

impl Lookups {
    pub fn new() -> Self {
        Self {
            under_way: Arc::default(),
            look_up: Peer::by_name,
        }
    }

    pub async fn peer(&self, credentials: Credentials) -> Peer {
        let named = async {
            let mut lookup = self.join_or_start(credentials)?;
            lookup.wait_for(Option::is_some).await.ok()?.clone()
        };
        let named = tokio::time::timeout(LOOKUP_TIMEOUT, named)
            .await
            .ok()
            .flatten();
        named.unwrap_or_else(|| Peer::by_number(credentials.0, credentials.1))
    }

    fn join_or_start(&self, credentials: Credentials) -> Option<watch::Receiver<Option<Peer>>> {
        let mut under_way = self
            .under_way
            .lock()
            .unwrap_or_else(PoisonError::into_inner);
        if let Some(lookup) = under_way.get(&credentials) {
            return Some(lookup.clone());
        }
        if under_way.len() >= MAX_LOOKUPS {
            return None;
        }
        let (sender, lookup) = watch::channel(None);
        let lookups = self.clone();
        let look_up = move || {
            let peer = (lookups.look_up)(credentials.0, credentials.1, credentials.2);
            lookups
                .under_way
                .lock()
                .unwrap_or_else(PoisonError::into_inner)
                .remove(&credentials);
            sender.send_replace(Some(peer));
        };
        std::thread::Builder::new()
            .name("lookup".into())
            .spawn(look_up)
            .ok()?;
        under_way.insert(credentials, lookup.clone());
        Some(lookup)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_lookup_that_hangs_holds_up_only_its_own_caller_and_takes_one_thread() {
        let look_up = |uid: Uid, gid, login| {
            while uid.as_raw() == 4242 {
                std::thread::park();
            }
            Peer::by_name(uid, gid, login)
        };
        let lookups = Lookups {
            look_up,
            ..Lookups::new()
        };
        let of = |uid| (Uid::from_raw(uid), Gid::from_raw(uid), None);
        for _ in 0..2 * MAX_LOOKUPS {
            lookups.join_or_start(of(4242)).unwrap();
        }
        let mut other = lookups.join_or_start(of(1)).unwrap();
        assert!(
            other
                .wait_for(Option::is_some)
                .await
                .unwrap()
                .as_ref()
                .unwrap()
                .is_fully_known()
        );
        assert!(!lookups.peer(of(4242)).await.is_fully_known());
        assert_eq!(lookups.under_way.lock().unwrap().len(), 1);
    }
}
