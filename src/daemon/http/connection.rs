//! One connection, and the limits on how many there are and how long each may take.

use std::collections::HashMap;
use std::hash::Hash;
use std::pin::pin;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use axum::Router;
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::{Service, service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::sync::Semaphore;
use vgpuctl_agent::service::ServiceError;

use super::access::Peer;
use super::error::{HttpError, RawBody};

/// For a TLS handshake, for the head of a request, and for the next request.
pub const PATIENCE: Duration = Duration::from_secs(10);
/// After this a connection is closed as soon as it is idle, or else after `GRACE`.
const LIFETIME: Duration = Duration::from_secs(300);
const GRACE: Duration = Duration::from_secs(30);
const MAX_HEAD_BYTES: usize = 16 << 10;
const MAX_OF_A_PEER: usize = 96;
const MAX_OF_A_QUOTA: usize = 192;

/// So many connections beyond a quota are told at a time that the daemon is busy, each within `REFUSAL_TIMEOUT`.
const MAX_REFUSALS: usize = 32;
const REFUSAL_TIMEOUT: Duration = Duration::from_secs(2);

/// The open connections of each peer. Together the quotas stay below the usual 1,024 descriptors, so that
/// they never take those that a run needs.
pub struct ConnectionQuota<K>(Arc<Mutex<HashMap<K, usize>>>);

pub struct ConnectionPermit<K: Eq + Hash>(Arc<Mutex<HashMap<K, usize>>>, K);

impl<K: Clone + Eq + Hash> ConnectionQuota<K> {
    pub fn new() -> Self {
        Self(Arc::default())
    }

    pub fn seat(&self, peer: K) -> Option<ConnectionPermit<K>> {
        let mut open = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let has_room =
            open.values().sum::<usize>() < MAX_OF_A_QUOTA && open.get(&peer) < Some(&MAX_OF_A_PEER);
        has_room.then(|| {
            *open.entry(peer.clone()).or_default() += 1;
            ConnectionPermit(self.0.clone(), peer)
        })
    }
}

impl<K: Eq + Hash> Drop for ConnectionPermit<K> {
    fn drop(&mut self) {
        let mut open = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        open.get_mut(&self.1)
            .into_iter()
            .for_each(|count| *count -= 1);
        open.retain(|_, count| *count > 0);
    }
}

/// An error in accepting is one connection's, or a want of descriptors. Neither is a reason to stop.
pub async fn accepted<T>(result: std::io::Result<T>) -> Option<T> {
    if result.is_err() {
        tokio::time::sleep(Duration::from_millis(100)).await;
    }
    result.ok()
}

/// The places of the connections that are being refused.
pub struct BusyResponder(Arc<Semaphore>);

impl BusyResponder {
    pub fn new() -> Self {
        Self(Arc::new(Semaphore::new(MAX_REFUSALS)))
    }

    /// Answers the first request of a connection with `busy`. With no place for even that, it is closed.
    pub fn refuse<S: AsyncRead + AsyncWrite + Unpin + Send>(
        &self,
        stream: impl Future<Output = std::io::Result<S>> + Send + 'static,
    ) {
        let Ok(place) = self.0.clone().try_acquire_owned() else {
            return;
        };
        let router = Router::new()
            .fallback(async |_: RawBody| {
                HttpError::from(ServiceError::busy("it has as many connections as it takes"))
            })
            .layer(axum::middleware::from_fn(
                crate::compat::egs::envelope::envelop_errors,
            ));
        let answer = async move {
            converse(stream.await.ok()?, router, Peer::Remote(Vec::new()), false).await;
            Some(place)
        };
        tokio::spawn(tokio::time::timeout(REFUSAL_TIMEOUT, answer));
    }
}

/// With `is_unhurried` it has no lifetime: the answer to an `apply` lasts as long as the run.
pub async fn converse(
    stream: impl AsyncRead + AsyncWrite + Unpin,
    router: Router,
    peer: Peer,
    is_unhurried: bool,
) {
    let (router, peer) = (TowerToHyperService::new(router), Arc::new(peer));
    let service = service_fn(|mut request: hyper::Request<Incoming>| {
        request.extensions_mut().insert(peer.clone());
        router.call(request)
    });
    let mut builder = http1::Builder::new();
    builder
        .timer(TokioTimer::new())
        .header_read_timeout(PATIENCE)
        .max_buf_size(MAX_HEAD_BYTES);
    let mut connection = pin!(builder.serve_connection(TokioIo::new(stream), service));
    if tokio::time::timeout(LIFETIME, &mut connection)
        .await
        .is_err()
    {
        connection.as_mut().graceful_shutdown();
        _ = tokio::time::timeout(if is_unhurried { Duration::MAX } else { GRACE }, connection)
            .await;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_peer_cannot_take_every_seat_and_all_together_only_so_many() {
        let quota = ConnectionQuota::new();
        let take_all = |peer| std::iter::from_fn(|| quota.seat(peer)).collect::<Vec<_>>();
        let (first, second) = (take_all(1), take_all(2));
        assert_eq!((first.len(), second.len(), take_all(3).len()), (96, 96, 0));
        drop(first);
        assert_eq!(take_all(3).len(), 96);
    }
}
