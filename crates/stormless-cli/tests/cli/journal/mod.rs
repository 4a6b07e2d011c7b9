//! The journal, on each database. Every state is compared with what the upstream has received.

mod accounts;
mod corrections;
mod delivery;
mod fleet;
mod format;
mod limits;
mod logins;
mod operators;
mod recording;
mod repeats;
mod secrets;
mod sending;
mod settling;

use std::time::Instant;

use http::request::Builder;
use serde_json::Value;
use stormless_faults::Server;

use crate::{
    guard::setup::server_url,
    support::{Answer, PATIENCE, Proxy, Ran, Sandbox, ms, orders::Session, until},
};

/// Makes a module with one test for each database, from an `async fn(Journal)` of the same name.
macro_rules! on_journals {
    ($case:ident) => {
        mod $case {
            use crate::journal::Journal;

            #[tokio::test]
            async fn sqlite() {
                super::$case(Journal::sqlite()).await;
            }

            #[tokio::test]
            #[ignore = "needs PostgreSQL: run .ci/with-stores"]
            async fn postgres() {
                super::$case(Journal::postgres().await).await;
            }
        }
    };
}
use on_journals;

const KEY: &str = "a-key-of-at-least-thirty-two-characters";
const LATER: &str = "deliver_for = '1h'";
const KEYED: &str = "safety = 'key'";
const CHECKED: &str =
    "safety = 'status-check'\nstatus_check = { path = '/orders/1', settle = '300ms' }";

/// A journal that several processes can open, one after the other or at once.
pub struct Journal {
    url: String,
    folder: Sandbox,
}

/// A configuration in which `upstream` has these lines, and `POST /orders` has those of `endpoint`.
fn config(url: &str, upstream: &str, endpoint: &str) -> String {
    format!(
        "[[upstream]]\nname = 'orders'\nurl = '{url}'\nlisten = 0\n{upstream}\n\
         [[upstream.endpoint]]\nmethod = 'POST'\npath = '/orders'\n{endpoint}\n"
    )
}

impl Journal {
    fn sqlite() -> Self {
        let folder = Sandbox::new();
        Self { url: format!("sqlite:{}", folder.path("writes.db").display()), folder }
    }

    async fn postgres() -> Self {
        let (url, name) =
            (server_url("STORMLESS_TEST_POSTGRES"), format!("test_{}", fastrand::u64(..)));
        Session::open(&url).await.unwrap().run(&format!("CREATE SCHEMA {name}")).await.unwrap();
        Self::at(format!("{url}?options[search_path]={name}"))
    }

    fn at(url: String) -> Self {
        Self { url, folder: Sandbox::new() }
    }

    fn is_sqlite(&self) -> bool {
        self.url.starts_with("sqlite:")
    }

    fn sandbox(&self, config: &str) -> Sandbox {
        let sandbox = Sandbox::with_config(config).env("STORMLESS_JOURNAL", &self.url);
        sandbox.env("STORMLESS_JOURNAL_KEY", KEY).env("USER", "bob")
    }

    /// A proxy for `service`, with a lease of a second.
    async fn proxy(&self, service: &Server, upstream: &str, endpoint: &str) -> Proxy {
        self.proxy_with(&config(&service.url(""), upstream, endpoint), &[]).await
    }

    async fn proxy_with(&self, config: &str, flags: &[&str]) -> Proxy {
        start(self.sandbox(config), flags).await
    }

    async fn command(&self, args: &[&str]) -> Ran {
        self.sandbox("").run(&[&["journal"], args].concat()).await
    }

    async fn json(&self, args: &[&str]) -> Value {
        let ran = self.command(&[args, &["--json"]].concat()).await;
        serde_json::from_slice(&ran.stdout).expect(&ran.stderr)
    }

    async fn ids(&self) -> Vec<String> {
        let entries = self.json(&["list"]).await;
        entries
            .as_array()
            .unwrap()
            .iter()
            .map(|entry| entry["id"].as_str().unwrap().into())
            .collect()
    }

    /// Kills `proxy` once `service` has one more request, and returns the id of that write.
    async fn kill_during(&self, proxy: Proxy, service: &Server, lines: &str) -> String {
        let before = service.request_count();
        let _caller = proxy
            .raw(format!("POST /orders HTTP/1.1\r\n{lines}content-length: 9\r\n\r\n{{\"sku\":1}}"))
            .await;
        until("the service has the write", || service.request_count() > before).await;
        proxy.kill().await;
        self.ids().await.pop().unwrap()
    }
}

async fn start(sandbox: Sandbox, flags: &[&str]) -> Proxy {
    Proxy::start(sandbox, &[&["--journal-lease", "1s", "--admin", "0"], flags].concat()).await
}

fn order(proxy: &Proxy, key: &str) -> Builder {
    proxy.request("POST", "/orders").header("idempotency-key", key)
}

async fn post(proxy: &Proxy, key: &str) -> Answer {
    proxy.call(order(proxy, key), "{\"sku\":1}").await
}

/// Has a write accepted, and returns its id.
async fn accept(proxy: &Proxy, key: &str) -> String {
    let answer =
        proxy.call(order(proxy, key).header("prefer", "respond-async"), "{\"sku\":1}").await;
    assert_eq!(answer.status, 202, "{answer:?}\n{}", proxy.process.stderr());
    id_of(&answer)
}

fn id_of(answer: &Answer) -> String {
    answer.header("stormless-journal-id").unwrap_or_else(|| panic!("{answer:?}")).into()
}

async fn status(proxy: &Proxy, id: &str) -> Value {
    serde_json::from_slice(&proxy.get(&format!("/.stormless/journal/{id}")).await.body).unwrap()
}

async fn until_status(proxy: &Proxy, id: &str, holds: impl Fn(&Value) -> bool) -> Value {
    let started = Instant::now();
    loop {
        let status = status(proxy, id).await;
        if holds(&status) {
            return status;
        }
        assert!(started.elapsed() < PATIENCE, "{status}\n{}", proxy.process.stderr());
        tokio::time::sleep(ms(20)).await;
    }
}

/// The state in which an entry ends.
async fn end_of(proxy: &Proxy, id: &str) -> String {
    let has_ended = |status: &Value| status["state"] != "pending" && status["state"] != "in-doubt";
    until_status(proxy, id, has_ended).await["state"].as_str().unwrap().into()
}

fn count(service: &Server, method: &str) -> usize {
    service.requests().iter().filter(|request| request.method() == method).count()
}

/// The status, the outcome, and the code of the proxy's own problem.
fn told(answer: &Answer) -> String {
    let problem: Value = serde_json::from_slice(&answer.body).unwrap_or_default();
    let code = problem["type"].as_str().map(|name| name.trim_start_matches("urn:stormless:"));
    let replayed = answer.header("idempotent-replayed").map(|_| "replayed");
    let words = [answer.header("stormless-outcome"), code, replayed].into_iter().flatten();
    words.fold(answer.status.to_string(), |told, word| format!("{told} {word}"))
}
