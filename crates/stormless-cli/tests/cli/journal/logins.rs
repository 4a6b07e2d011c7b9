//! Logging in to PostgreSQL.

use std::time::Duration;

use stormless::Engine;
use stormless_sidecar::journal::Clients;

use super::{Journal, KEY};

#[tokio::test]
#[ignore = "needs PostgreSQL: run .ci/with-stores"]
async fn a_busy_runtime_does_not_make_a_login_time_out() {
    let url = Journal::postgres().await.url;
    // Each turn of the runtime now takes 10 ms, as under a load that it can barely serve.
    tokio::spawn(async {
        loop {
            std::thread::sleep(Duration::from_millis(10));
            tokio::task::yield_now().await;
        }
    });
    let builder = stormless_journal::Journal::builder(url).keys(KEY);
    let journal = builder.open(Engine::default(), Clients::default()).await.unwrap();
    let id = "01a2c61e0b9450eaa8d43a78bc9223f608d645a31042".parse().unwrap();
    assert!(journal.status(id).await.unwrap().is_none());
}
