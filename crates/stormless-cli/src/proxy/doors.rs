//! The proxy's open ports, which a reload changes all together or not at all.

use std::sync::Arc;

use stormless::Engine;
use stormless_sidecar::server::{Limits, Server};

use super::{
    layout::Door,
    service::{Forwarder, Proxy},
};
use crate::{exit::Usage, sidecar::bind};

pub struct Doors {
    limits: Limits,
    open: Vec<Open>,
    /// Ports that a reload has closed, whose calls may still be running.
    closing: Vec<Server>,
}

struct Open {
    door: Door,
    service: Proxy,
    server: Server,
}

impl Doors {
    pub fn new(limits: Limits) -> Self {
        Self { limits, open: Vec::new(), closing: Vec::new() }
    }

    /// Serves exactly `doors`, with `engine`. A port that stays keeps its connections, and a call
    /// that is running keeps the engine that it started with.
    pub fn set(&mut self, engine: &Engine, doors: Vec<Door>) -> Result<(), Usage> {
        // All that can fail comes first.
        let mut ready = Vec::new();
        for door in doors {
            let forwarder = Arc::new(Forwarder::new(engine, &door)?);
            let is_open = self.open.iter().any(|open| open.door.has_port_of(&door));
            let port = (!is_open).then(|| bind(door.listen)).transpose()?;
            ready.push((door, forwarder, port));
        }

        let mut old = std::mem::take(&mut self.open);
        for (door, forwarder, port) in ready {
            let kept = old
                .iter()
                .position(|open| open.door.has_port_of(&door))
                .map(|at| old.swap_remove(at));
            let open = match (kept, port) {
                (Some(kept), _) => {
                    kept.service.replace(forwarder);
                    Open { door, ..kept }
                }
                (None, Some(port)) => {
                    let service = Proxy::new(forwarder);
                    Open { door, server: port.serve(service.clone(), self.limits), service }
                }
                (None, None) => continue,
            };
            let (addr, Door { upstream, url, .. }) = (open.server.addr(), &open.door);
            tracing::info!(listen = %addr, upstream, "forwarding http://{addr} to {url}");
            if !addr.ip().is_loopback() {
                tracing::warn!(
                    "{addr} is not loopback: whoever can reach it can call the upstream"
                );
            }
            self.open.push(open);
        }
        self.close(old);
        Ok(())
    }

    fn close(&mut self, doors: Vec<Open>) {
        self.closing.retain(|server| !server.is_drained());
        for Open { server, .. } in doors {
            server.start_drain();
            self.closing.push(server);
        }
    }

    /// Closes every port, and waits for the last connection.
    pub async fn drain(mut self) {
        let open = std::mem::take(&mut self.open);
        self.close(open);
        for server in &self.closing {
            server.drained().await;
        }
    }
}
