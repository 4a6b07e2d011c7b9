//! The proxy's open ports, which a reload changes all together or not at all.

use std::{net::SocketAddr, sync::Arc};

use stormless::Engine;
use stormless_core::config::url::without_path;
use stormless_journal::Journal;

use super::{
    layout::Listener,
    service::{Forwarder, ProxyService},
};
use crate::{
    StartError,
    journal::Listed,
    server::{Limits, Server},
    serving::bind,
};

pub(super) struct Listeners {
    limits: Limits,
    open: Vec<Open>,
    /// Ports that a reload has closed, whose calls may still be running.
    closing: Vec<Server>,
}

struct Open {
    listener: Listener,
    service: ProxyService,
    server: Server,
}

impl Listeners {
    pub(super) fn new(limits: Limits) -> Self {
        Self { limits, open: Vec::new(), closing: Vec::new() }
    }

    /// Serves exactly `listeners`, with `engine`. A port that stays keeps its connections, and a call
    /// that is running keeps the engine that it started with. Returns each port's client.
    pub(super) fn set(
        &mut self,
        engine: &Engine,
        listeners: Vec<Listener>,
        journal: Option<&Journal>,
    ) -> Result<Vec<Listed>, StartError> {
        // Everything that can fail comes first, so that an error leaves the ports as they were.
        let (mut ready, mut clients) = (Vec::new(), Vec::new());
        for listener in listeners {
            let forwarder = Arc::new(Forwarder::for_port(engine, &listener, journal)?);
            let (name, url) = (listener.upstream.clone(), listener.url.clone());
            clients.push(Listed { name, url, client: forwarder.client.clone() });
            let is_open = self.open.iter().any(|open| open.listener.has_port_of(&listener));
            let port = if is_open { None } else { Some(bind(listener.listen)?) };
            ready.push((listener, forwarder, port));
        }

        let mut old = std::mem::take(&mut self.open);
        for (listener, forwarder, port) in ready {
            let kept = old
                .iter()
                .position(|open| open.listener.has_port_of(&listener))
                .map(|at| old.swap_remove(at));
            let preserves_case = listener.network.preserve_header_case;
            let open = match (kept, port) {
                (Some(kept), _) => {
                    kept.service.replace(forwarder);
                    kept.server.preserve_case(preserves_case);
                    Open { listener, ..kept }
                }
                (None, Some(port)) => {
                    let service = ProxyService::new(forwarder);
                    Open {
                        listener,
                        server: port
                            .preserving_case(preserves_case)
                            .serve(service.clone(), self.limits),
                        service,
                    }
                }
                (None, None) => continue,
            };
            let (addr, Listener { upstream, url, .. }) = (open.server.addr(), &open.listener);
            let url = without_path(&url.to_string());
            tracing::info!(listen = %addr, upstream, "forwarding http://{addr} to {url}");
            if !addr.ip().is_loopback() {
                tracing::warn!(
                    "{addr} is not loopback: whoever can reach it can call the upstream"
                );
            }
            self.open.push(open);
        }
        self.close(old);
        Ok(clients)
    }

    pub(super) fn addrs(&self) -> Vec<SocketAddr> {
        self.open.iter().map(|open| open.server.addr()).collect()
    }

    fn close(&mut self, listeners: Vec<Open>) {
        self.closing.retain(|server| !server.is_drained());
        for Open { server, .. } in listeners {
            server.start_drain();
            self.closing.push(server);
        }
    }

    /// Closes every port, and waits for the last connection.
    pub(super) async fn drain(mut self) {
        let open = std::mem::take(&mut self.open);
        self.close(open);
        for server in &self.closing {
            server.drained().await;
        }
    }
}
