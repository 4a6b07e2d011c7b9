//! The tasks that a shutdown must wait for.

use tokio::{sync::watch, task::JoinHandle};
use tracing::Instrument;

/// Each task holds a receiver of this channel, so the channel closes when none is left.
#[derive(Clone, Default)]
pub(crate) struct Tasks(watch::Sender<()>);

impl Tasks {
    /// Runs `work` to its end whatever becomes of the caller, within the caller's tracing span.
    pub(crate) fn spawn<T: Send + 'static>(
        &self,
        work: impl Future<Output = T> + Send + 'static,
    ) -> JoinHandle<T> {
        // Boxed first, since each wrapper below would copy all of a large future, or hold it twice.
        let (alive, work) = (self.0.subscribe(), Box::pin(work).in_current_span());
        tokio::spawn(async move {
            let _alive = alive;
            work.await
        })
    }

    /// Waits until no task is running.
    pub(crate) async fn ended(&self) {
        self.0.closed().await;
    }
}
