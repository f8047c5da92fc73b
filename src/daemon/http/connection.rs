//! One connection, and the limits on how many there are and how long each may take.

use std::collections::HashMap;
use std::hash::Hash;
use std::pin::pin;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use axum::Router;
use hyper::body::Incoming;

use hyper::service::{Service, service_fn};
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use hyper_util::server::conn::auto;
use hyper_util::service::TowerToHyperService;
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncWrite, BufReader};
use tokio::sync::Semaphore;
use vgpuctl_agent::service::ServiceError;

use super::access::ConnectionPeer;
use super::error::HttpError;
use super::extract::RawBody;

/// A peer has this long for a TLS handshake, for the head of a request, and for the next request.
pub const IO_TIMEOUT: Duration = Duration::from_secs(10);
/// After this time a connection is closed as soon as it is idle, or else after `GRACE`.
const LIFETIME: Duration = Duration::from_secs(300);
const GRACE: Duration = Duration::from_secs(30);
const MAX_HEAD_BYTES: usize = 16 << 10;
const MAX_STREAMS: u32 = 16;
const MAX_PER_PEER: usize = 96;
const MAX_PER_QUOTA: usize = 192;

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

    pub fn acquire(&self, peer: K) -> Option<ConnectionPermit<K>> {
        let mut open = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let has_room =
            open.values().sum::<usize>() < MAX_PER_QUOTA && open.get(&peer) < Some(&MAX_PER_PEER);
        if !has_room {
            return None;
        }
        *open.entry(peer.clone()).or_default() += 1;
        Some(ConnectionPermit(self.0.clone(), peer))
    }
}

impl<K: Eq + Hash> Drop for ConnectionPermit<K> {
    fn drop(&mut self) {
        let mut open = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(count) = open.get_mut(&self.1) {
            *count -= 1;
        }
        open.retain(|_, count| *count > 0);
    }
}

/// An error in accepting is one connection's, or a want of descriptors. Neither is a reason to stop.
pub async fn back_off_on_error<T>(result: std::io::Result<T>) -> Option<T> {
    if result.is_err() {
        tokio::time::sleep(Duration::from_millis(100)).await;
    }
    result.ok()
}

/// Tells a limited number of connections at a time why they are refused.
pub struct RefusalResponder(Arc<Semaphore>);

impl RefusalResponder {
    pub fn new() -> Self {
        Self(Arc::new(Semaphore::new(MAX_REFUSALS)))
    }

    /// Answers the first request of a connection with `busy`. If too many are being refused
    /// already, the connection is closed.
    pub fn refuse<S: AsyncRead + AsyncWrite + Unpin + Send + 'static>(
        &self,
        stream: impl Future<Output = std::io::Result<S>> + Send + 'static,
    ) {
        self.refuse_with(
            stream,
            ServiceError::busy("it has as many connections as it takes").into(),
        );
    }

    pub fn refuse_with<S: AsyncRead + AsyncWrite + Unpin + Send + 'static>(
        &self,
        stream: impl Future<Output = std::io::Result<S>> + Send + 'static,
        error: HttpError,
    ) {
        let Ok(permit) = self.0.clone().try_acquire_owned() else {
            return;
        };
        let router =
            super::with_foreign_errors(Router::new().fallback(async move |_: RawBody| error));
        let answer = async move {
            serve_stranger(stream.await.ok()?, router).await;
            Some(permit)
        };
        tokio::spawn(tokio::time::timeout(REFUSAL_TIMEOUT, answer));
    }
}

/// Serves a connection whose caller has yet to say who they are.
pub async fn serve_stranger(stream: impl AsyncRead + AsyncWrite + Unpin + 'static, router: Router) {
    serve_connection(stream, router, ConnectionPeer::Remote(Vec::new()), false).await;
}

/// Serves HTTP on one connection. `may_last_forever` lifts the limit on its lifetime, since the
/// answer to an `apply` lasts as long as the run.
pub(super) async fn serve_connection(
    stream: impl AsyncRead + AsyncWrite + Unpin + 'static,
    router: Router,
    peer: ConnectionPeer,
    may_last_forever: bool,
) {
    let router = TowerToHyperService::new(router);
    let peer = Arc::new(peer);
    let service = service_fn(|mut request: hyper::Request<Incoming>| {
        request.extensions_mut().insert(peer.clone());
        router.call(request)
    });
    // hyper would wait without a limit for the bytes that tell HTTP/2 from HTTP/1.
    let mut stream = BufReader::with_capacity(1024, stream);
    if tokio::time::timeout(IO_TIMEOUT, stream.fill_buf())
        .await
        .is_err()
    {
        return;
    }
    let mut builder = auto::Builder::new(TokioExecutor::new());
    builder
        .http1()
        .timer(TokioTimer::new())
        .header_read_timeout(IO_TIMEOUT)
        .max_buf_size(MAX_HEAD_BYTES);
    builder
        .http2()
        .timer(TokioTimer::new())
        .keep_alive_interval(IO_TIMEOUT)
        .keep_alive_timeout(IO_TIMEOUT)
        .max_concurrent_streams(MAX_STREAMS)
        .max_header_list_size(MAX_HEAD_BYTES as u32);
    let mut connection = pin!(builder.serve_connection(TokioIo::new(stream), service));
    if tokio::time::timeout(LIFETIME, &mut connection)
        .await
        .is_err()
    {
        connection.as_mut().graceful_shutdown();
        let grace = if may_last_forever {
            Duration::MAX
        } else {
            GRACE
        };
        _ = tokio::time::timeout(grace, connection).await;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_peer_cannot_take_every_permit_and_all_together_only_so_many() {
        let quota = ConnectionQuota::new();
        let take_all = |peer| std::iter::from_fn(|| quota.acquire(peer)).collect::<Vec<_>>();
        let first = take_all(1);
        let second = take_all(2);
        assert_eq!((first.len(), second.len(), take_all(3).len()), (96, 96, 0));
        drop(first);
        assert_eq!(take_all(3).len(), 96);
    }
}
