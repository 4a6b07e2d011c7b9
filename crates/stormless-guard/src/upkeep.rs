//! What a guard does in the background, for as long as it lives.

use std::{
    sync::{Arc, Weak},
    time::Duration,
};

use stormless_core::http::date;
use tokio::time::sleep;

use crate::{builder::Shared, keys::PURGE_BATCH, observe, observe::TARGET};

const MAX_PURGE_INTERVAL: Duration = Duration::from_secs(30);
const HISTORY_INTERVAL: Duration = Duration::from_secs(5);

pub(crate) fn start(guard: &Arc<Shared>) {
    let interval = guard.settings.retention.clamp(Duration::from_millis(100), MAX_PURGE_INTERVAL);
    tokio::spawn(purge(Arc::downgrade(guard), interval));
    tokio::spawn(report_losses(Arc::downgrade(guard)));
}

/// Counts the unknown keys and purges the expired ones. Each batch has a time limit of its own.
async fn purge(guard: Weak<Shared>, interval: Duration) {
    loop {
        sleep(interval).await;
        let Some(guard) = guard.upgrade() else { return };
        let supervisor = guard.keeper.supervisor();
        observe::count_unknown(supervisor).await;
        let batch = || supervisor.store().purge(PURGE_BATCH);
        while supervisor.run_upkeep("purge", batch).await.is_ok_and(|count| count >= PURGE_BATCH) {
            tokio::task::yield_now().await;
        }
    }
}

/// Tells the operator each time that the store may have lost records.
async fn report_losses(guard: Weak<Shared>) {
    let mut reported = None;
    while let Some(guard) = guard.upgrade() {
        let supervisor = guard.keeper.supervisor();
        let read = supervisor.run_upkeep("read its history", || supervisor.store().history()).await;
        if let Ok(history) = read {
            let loss = history.recent_loss(guard.settings.retention);
            observe::loss(loss);
            if let Some(time) = loss.filter(|_| loss != reported) {
                tracing::error!(
                    target: TARGET,
                    "the key store may have lost keys that were stored before {}, as after a failover, a restart or a restore; \
                     a retry of such a write is refused if it has Stormless-First-Sent, and otherwise may run twice",
                    date::format(time)
                );
            }
            reported = loss;
        }
        drop(guard);
        sleep(HISTORY_INTERVAL).await;
    }
}
