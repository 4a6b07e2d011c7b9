//! The writes that callers make, and the contracts that they fall under.

use std::convert::Infallible;

use bytes::Bytes;
use http::Request;
use http_body_util::{BodyExt, Channel, Full, combinators::BoxBody};

use crate::arms::{Arm, BINARY, Wire};

pub type Body = BoxBody<Bytes, Infallible>;

/// What keeps a write from running twice.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Protection {
    /// Nothing, so it must never be resent on a guess.
    None,
    /// The service's own status endpoint.
    StatusCheck,
    /// The guard.
    Key,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Payload {
    Empty,
    Small,
    /// In several pieces, with no stated length.
    Streamed,
    /// More than the sockets take at once.
    Large,
}

#[derive(Clone, Debug)]
pub struct Write {
    pub id: u64,
    pub protection: Protection,
    pub key: String,
    pub payload: Payload,
    /// Whether its deadline is so short that a slow attempt is followed only by a status check.
    pub is_hurried: bool,
}

/// A generator that depends only on these numbers.
pub fn dice(seed: u64, id: u64, salt: u64) -> fastrand::Rng {
    let mixed = [id, salt].iter().fold(seed, |state, number| {
        fastrand::Rng::with_seed(state).u64(..) ^ number.wrapping_mul(0x9e37_79b9_7f4a_7c15)
    });
    fastrand::Rng::with_seed(mixed)
}

impl Write {
    pub fn new(arm: &Arm, seed: u64, id: u64) -> Self {
        let mut dice = dice(seed, id, u64::MAX);
        let protection = match dice.u8(..10) {
            _ if arm.hop_retries => Protection::Key,
            2.. if arm.guards > 0 => Protection::Key,
            0 if !arm.only_go_aways => Protection::StatusCheck,
            _ => Protection::None,
        };
        // Some of these become another write's key once a hop has decoded and normalised a path.
        let other = id + 1;
        let key = match dice.u8(..24) {
            // The released proxy puts any key in the path of its status check.
            _ if arm.proxy_binary != BINARY => format!("k{id}"),
            0 => format!("/k{other}"),
            1 => format!("x{id}/../k{other}"),
            2 => format!("k{id}/a+b=="),
            3 => format!("%6B{other}"),
            4 => format!("k{other}?{id}"),
            5 => format!("k{id} and a space"),
            6 => format!("k.{id}."),
            _ => format!("k{id}"),
        };
        let payload = match dice.u8(..100) {
            ..35 => Payload::Empty,
            _ if arm.only_go_aways && dice.bool() => Payload::Empty,
            35..80 => Payload::Small,
            80..99 => Payload::Streamed,
            _ => Payload::Large,
        };
        let is_hurried = dice.u8(..4) == 0 && !arm.only_go_aways;
        Self { id, protection, key, payload, is_hurried }
    }

    pub fn path(&self) -> &'static str {
        match self.protection {
            Protection::None => "/plain",
            Protection::StatusCheck => "/checked",
            Protection::Key if self.is_hurried => "/hurried",
            Protection::Key => "/keyed",
        }
    }

    /// The header with the key. The guard does not look at the status endpoint's.
    pub fn key_header(&self) -> Option<&'static str> {
        match self.protection {
            Protection::None => None,
            Protection::StatusCheck => Some("x-reference"),
            Protection::Key => Some("idempotency-key"),
        }
    }

    pub fn headers(&self) -> Vec<(&'static str, String)> {
        let mut headers = vec![("authorization", "ann".into()), ("x-write", self.id.to_string())];
        headers.extend(self.key_header().map(|name| (name, self.key.clone())));
        headers
    }

    pub fn bytes(&self) -> Bytes {
        let length = match self.payload {
            Payload::Empty => 0,
            Payload::Small => 40,
            Payload::Streamed => 6000,
            Payload::Large => 600_000,
        };
        vec![b'a' + (self.id % 26) as u8; length].into()
    }

    pub fn body(&self) -> Body {
        let bytes = self.bytes();
        if self.payload != Payload::Streamed {
            return Full::new(bytes).boxed();
        }
        let (mut sender, body) = Channel::new(1);
        tokio::spawn(async move {
            for piece in bytes.chunks(2000) {
                tokio::task::yield_now().await;
                let _ = sender.send_data(bytes.slice_ref(piece)).await;
            }
        });
        body.boxed()
    }

    pub fn request<B>(&self, url: &str, body: B) -> Request<B> {
        let request = self
            .headers()
            .into_iter()
            .fold(Request::post(url), |request, (name, value)| request.header(name, value));
        request.body(body).unwrap()
    }
}

/// The `stormless.toml` for an upstream at `url`. `lines` go in its table.
pub fn config(arm: &Arm, url: &str, lines: &str) -> String {
    let protocol = if arm.wire == Wire::Http1 { "http1" } else { "http2" };
    let retrying_hop = if arm.hop_retries { "retrying_hop = true" } else { "" };
    let mut config = format!(
        "[[upstream]]\nname = 'orders'\nurl = '{url}'\nprotocol = '{protocol}'\nbudget = false
         not_applied = [429]\n{retrying_hop}\n{lines}
         policy = {{ deadline = '7s', attempt_timeout = '700ms', base = '5ms', cap = '200ms' }}\n"
    );
    let keyed = "safety = 'key'\nstatus_check = 'guard'
        key = { retention = '24h', scope = 'credential', concurrent = 'excluded' }";
    // `settle` is well over all the delays that can add up before a write lands.
    let checked = "safety = 'status-check'\nkey = { header = 'X-Reference' }
        status_check = { path = '/references/{key}', settle = '3s' }";
    let hurried = &format!("{keyed}\npolicy = {{ deadline = '500ms' }}");
    for (path, contract) in
        [("/plain", ""), ("/checked", checked), ("/keyed", keyed), ("/hurried", hurried)]
    {
        for path in [path.to_owned(), format!("/moved{path}")] {
            config +=
                &format!("[[upstream.endpoint]]\nmethod = 'POST'\npath = '{path}'\n{contract}\n");
        }
    }
    config
}
