//! The tasks that drive one client's connections.

use tokio::{sync::watch, task::AbortHandle};

/// Spawns tasks, and can wait until none of them is left.
#[derive(Clone, Default)]
pub(super) struct Tasks(watch::Sender<()>);

impl Tasks {
    pub(super) fn spawn(&self, task: impl Future + Send + 'static) -> AbortHandle {
        let alive = self.0.subscribe();
        let task = tokio::spawn(async move {
            let _alive = alive;
            task.await;
        });
        task.abort_handle()
    }

    pub(super) async fn ended(&self) {
        self.0.closed().await;
    }
}
