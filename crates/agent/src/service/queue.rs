//! Queues work for another thread. The work is either begun and then answered, or refused and then
//! never begun.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use tokio::sync::oneshot;

use super::ServiceError;

/// Work that has not been begun within this time is refused as `busy`.
const QUEUE_TIMEOUT: Duration = Duration::from_secs(10);

/// The worker's end of a queued call.
pub struct QueuedCallResponder<T> {
    is_decided: Arc<AtomicBool>,
    answer: oneshot::Sender<T>,
}

/// The caller's end of a queued call.
pub struct QueuedCallReceiver<T> {
    is_decided: Arc<AtomicBool>,
    answer: oneshot::Receiver<T>,
}

pub fn queued_call<T>() -> (QueuedCallResponder<T>, QueuedCallReceiver<T>) {
    let is_decided = Arc::new(AtomicBool::new(false));
    let (sender, receiver) = oneshot::channel();
    (
        QueuedCallResponder {
            is_decided: is_decided.clone(),
            answer: sender,
        },
        QueuedCallReceiver {
            is_decided,
            answer: receiver,
        },
    )
}

impl<T> QueuedCallResponder<T> {
    /// Returns `None` if the caller has gone, or has been told that the daemon is busy.
    pub fn begin(self) -> Option<oneshot::Sender<T>> {
        let is_too_late = self.is_decided.swap(true, Ordering::SeqCst) || self.answer.is_closed();
        if is_too_late { None } else { Some(self.answer) }
    }
}

impl<T> QueuedCallReceiver<T> {
    pub async fn wait(self) -> Result<T, ServiceError> {
        self.wait_for_start(QUEUE_TIMEOUT).await
    }

    async fn wait_for_start(mut self, timeout: Duration) -> Result<T, ServiceError> {
        let answer = match tokio::time::timeout(timeout, &mut self.answer).await {
            Ok(answer) => answer,
            Err(_) if self.is_decided.swap(true, Ordering::SeqCst) => self.answer.await,
            Err(_) => {
                return Err(ServiceError::busy(
                    "it has more work than it can do in time",
                ));
            }
        };
        answer.map_err(|_| ServiceError::too_slow())
    }
}

/// Runs work on files or the database beside the thread that answers, which must never wait.
pub async fn off_thread<T: Send + 'static>(
    work: impl FnOnce() -> Result<T, ServiceError> + Send + 'static,
) -> Result<T, ServiceError> {
    let (call, pending) = queued_call();
    tokio::task::spawn_blocking(move || {
        if let Some(answer) = call.begin() {
            _ = answer.send(work());
        }
    });
    pending.wait().await?
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn work_that_has_been_refused_or_abandoned_is_never_begun() {
        let (refused, pending) = queued_call::<()>();
        let failure = pending.wait_for_start(Duration::ZERO).await.err().unwrap();
        assert_eq!(
            (failure.kind, failure.problems[0].code),
            (
                crate::service::ServiceErrorKind::Unavailable,
                vgpuctl_core::model::ProblemCode::Busy
            )
        );
        assert!(refused.begin().is_none());
        let (abandoned, _) = queued_call::<()>();
        assert!(abandoned.begin().is_none());
    }

    #[tokio::test]
    async fn work_that_has_been_begun_is_answered_however_late() {
        let (call, pending) = queued_call();
        let answer = call.begin().unwrap();
        let late = async {
            tokio::time::sleep(Duration::from_millis(20)).await;
            answer.send(7).unwrap();
        };
        let (result, ()) = tokio::join!(pending.wait_for_start(Duration::ZERO), late);
        assert_eq!(result.ok(), Some(7));
    }
}
