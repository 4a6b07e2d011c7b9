//! The paths that writes take. Each arm has an adapter, what stands behind it, and its faults.
//!
//! ```text
//! caller - adapter - network - [hop] - [network - guards] - service
//! ```

use crate::store_server::Engine;

pub const BINARY: &str = env!("CARGO_BIN_EXE_stormless");

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Adapter {
    Proxy,
    Send,
    Hyper,
    Reqwest,
    /// reqwest with its own defaults, which include retries.
    UsersReqwest,
    Closure,
}

/// How the adapter speaks to what is behind it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Wire {
    Http1,
    Http2,
    Http2OverTls,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Hop {
    Nginx,
    Haproxy,
}

#[derive(Clone, Debug)]
pub struct Arm {
    pub name: &'static str,
    /// Its part of the writes, beside the other arms' shares.
    pub share: u64,
    pub adapter: Adapter,
    pub wire: Wire,
    /// The worker threads of the callers and of each sidecar.
    pub threads: usize,
    pub hop: Option<Hop>,
    /// Whether the hop resends requests by itself. It is then declared, and all writes are keyed.
    pub hop_retries: bool,
    /// How many guards share the store.
    pub guards: usize,
    /// Whether the sidecars are killed and frozen now and then.
    pub has_crashes: bool,
    /// Whether the only faults are GOAWAYs, one every few requests. Their races need speed.
    pub only_go_aways: bool,
    /// The store that the guards share and how many faults it gets, unless it is a sound SQLite file.
    pub faulty_store: Option<(Engine, u64)>,
    pub proxy_binary: String,
    pub guard_binary: String,
}

impl Arm {
    fn new(name: &'static str, adapter: Adapter, wire: Wire, threads: usize) -> Self {
        Self {
            name,
            // `send` starts a process for each write.
            share: if adapter == Adapter::Send { 1 } else { 10 },
            adapter,
            wire,
            threads,
            hop: None,
            hop_retries: false,
            guards: 0,
            has_crashes: false,
            only_go_aways: false,
            faulty_store: None,
            proxy_binary: BINARY.into(),
            guard_binary: BINARY.into(),
        }
    }

    fn through(self, hop: Hop) -> Self {
        Self { hop: Some(hop), ..self }
    }

    fn guarded(self) -> Self {
        Self { guards: 1, has_crashes: true, ..self }
    }

    fn retried_by(self, hop: Hop) -> Self {
        Self { hop_retries: true, guards: 2, ..self.through(hop).guarded() }
    }

    fn crashing(self) -> Self {
        Self { has_crashes: true, ..self }
    }

    fn go_aways(self) -> Self {
        Self { only_go_aways: true, has_crashes: false, share: 20, ..self }
    }

    /// Whether the service may act on a request's head alone. reqwest's proof after a GOAWAY assumes
    /// that it does not, for a body that is held in memory.
    pub fn allows_acting_on_head(&self) -> bool {
        !matches!(self.adapter, Adapter::Reqwest | Adapter::UsersReqwest)
            || self.wire == Wire::Http1
    }
}

pub fn all() -> Vec<Arm> {
    use Adapter::{Closure, Hyper, Proxy, Reqwest, Send, UsersReqwest};
    use Hop::{Haproxy, Nginx};
    use Wire::{Http1, Http2, Http2OverTls};

    vec![
        Arm::new("proxy, HTTP/1.1", Proxy, Http1, 1).crashing(),
        Arm::new("proxy, HTTP/2", Proxy, Http2, 4),
        Arm::new("proxy, HTTP/2 over TLS", Proxy, Http2OverTls, 2).crashing(),
        Arm::new("proxy, GOAWAYs", Proxy, Http2, 4).go_aways(),
        Arm::new("proxy, guard, GOAWAYs", Proxy, Http2, 4).guarded().go_aways(),
        Arm::new("proxy, guard, HTTP/2", Proxy, Http2, 2).guarded(),
        Arm::new("proxy, nginx", Proxy, Http2OverTls, 1).through(Nginx),
        Arm::new("proxy, nginx, guard", Proxy, Http1, 2).through(Nginx).guarded(),
        Arm::new("proxy, retrying nginx, guards", Proxy, Http1, 1).retried_by(Nginx),
        Arm::new("proxy, retrying HAProxy, guards", Proxy, Http2, 2).retried_by(Haproxy),
        Arm::new("hyper, GOAWAYs", Hyper, Http2, 4).go_aways(),
        Arm::new("hyper, HTTP/2 over TLS", Hyper, Http2OverTls, 2),
        Arm::new("hyper, HAProxy, guard", Hyper, Http1, 1).through(Haproxy).guarded(),
        Arm::new("reqwest, GOAWAYs", Reqwest, Http2, 4).go_aways(),
        Arm::new("reqwest, HTTP/1.1", Reqwest, Http1, 1),
        Arm::new("reqwest, retrying nginx, guards", Reqwest, Http2OverTls, 2).retried_by(Nginx),
        Arm::new("user's reqwest, GOAWAYs", UsersReqwest, Http2, 4).go_aways(),
        Arm::new("closure, guard", Closure, Http1, 2).guarded(),
        Arm::new("send, HTTP/2 over TLS", Send, Http2OverTls, 1),
        Arm::new("send, nginx, guard", Send, Http1, 1).through(Nginx).guarded(),
    ]
}

/// The guards stay up, so that each must recover by itself.
pub fn with_store_faults(count: u64) -> Vec<Arm> {
    let arm = |name, engine| Arm {
        guards: 2,
        faulty_store: Some((engine, count)),
        ..Arm::new(name, Adapter::Proxy, Wire::Http1, 1).through(Hop::Haproxy)
    };
    vec![
        arm("faults of SQLite", Engine::Sqlite),
        arm("faults of PostgreSQL", Engine::Postgres),
        arm("faults of Redis", Engine::Redis),
    ]
}

/// What meets during a rollout. The released sidecars get none of the faults that they are known to
/// misjudge: GOAWAYs, and for the proxy a hop that rewrites paths.
pub fn with_release(binary: &str) -> Vec<Arm> {
    let guarded = |name| Arm::new(name, Adapter::Proxy, Wire::Http1, 2).guarded();
    vec![
        Arm { proxy_binary: binary.into(), ..guarded("released proxy, new guard") },
        Arm { guard_binary: binary.into(), ..guarded("new proxy, released guard") },
        Arm {
            guard_binary: binary.into(),
            ..guarded("new proxy, nginx, released guard").through(Hop::Nginx)
        },
    ]
}
