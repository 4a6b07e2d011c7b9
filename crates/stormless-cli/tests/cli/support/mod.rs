//! Runs the binary, and talks to it.

mod certs;
mod command;
pub mod orders;
#[allow(dead_code, reason = "the history test uses the rest")]
pub mod processes;
mod proxy;
#[allow(dead_code, reason = "the history test uses the rest")]
pub mod store_server;
pub mod tonic_peer;

use std::time::{Duration, Instant};

pub use certs::Authority;
pub use command::{Ran, Running, Sandbox, send};
pub use proxy::{Answer, Proxy, Raw, stream};
use stormless_faults::{Received, Server, Step};

/// Longer than anything should take on a busy machine.
pub const PATIENCE: Duration = Duration::from_secs(20);

pub const fn ms(millis: u64) -> Duration {
    Duration::from_millis(millis)
}

pub fn server(script: impl IntoIterator<Item = Step>) -> Server {
    Server::start(script).unwrap()
}

/// A port that refuses connections.
pub fn closed() -> Server {
    Server::builder().closed().start([Step::status(201)]).unwrap()
}

/// A configuration for `server`, with one endpoint.
pub fn contract(server: &Server, method: &str, path: &str, lines: &str) -> String {
    let url = server.url("");
    format!(
        "[[upstream]]\nname = 'orders'\nurl = '{url}'\nlisten = 0\n[[upstream.endpoint]]\nmethod = '{method}'\npath = '{path}'\n{lines}\n"
    )
}

pub fn keyed(server: &Server) -> String {
    contract(server, "POST", "/orders", "safety = 'key'")
}

/// Every line of header `name`, request by request.
pub fn lines_of(requests: &[Received], name: &str) -> Vec<Vec<String>> {
    let lines = |request: &Received| {
        request
            .headers()
            .get_all(name)
            .iter()
            .map(|line| line.to_str().unwrap().to_owned())
            .collect()
    };
    requests.iter().map(lines).collect()
}

/// Bytes in which a lost, repeated or moved piece shows.
pub fn noise(length: usize) -> Vec<u8> {
    let mut bytes = vec![0; length];
    fastrand::Rng::with_seed(7).fill(&mut bytes);
    bytes
}

pub async fn until(what: &str, mut holds: impl FnMut() -> bool) {
    let started = Instant::now();
    while !holds() {
        assert!(started.elapsed() < PATIENCE, "gave up waiting until {what}");
        tokio::time::sleep(ms(5)).await;
    }
}
