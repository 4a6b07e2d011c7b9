//! The proxy: the engine as a sidecar, for a caller in any language.

mod by_url;
mod grpc;
mod journaled;
mod layout;
mod links;
mod listeners;
mod response;
mod service;

use std::{fmt, net::SocketAddr, sync::Arc, time::Duration};

use arc_swap::ArcSwap;
use stormless::Engine;
use stormless_core::__private::ConfigInternals;
use stormless_core::{
    config::url::BaseUrl,
    routing::{Origin, ResolvedUpstream},
};
use stormless_journal::{
    __private::{Role, with_role},
    Journal, JournalBuilder,
};

use self::{by_url::ByUrlPort, listeners::Listeners};
pub use self::{
    layout::{ByUrl, Layout, Listener},
    service::BUFFERED_RESPONSE,
};
use crate::{
    StartError,
    journal::Clients,
    server::Limits,
    serving::{AdminPort, AdminServer, Serving, describe_reloads, report_reload},
    signals::{Signal, Signals},
};

/// Each scrape sets the gauges anew, so only those of an upstream that a reload has removed get
/// this old.
const GAUGE_LIFETIME: Duration = Duration::from_secs(1);
const BUFFERED: &str = "stormless_buffered_bytes";

/// Runs a proxy as a process's main job: it serves until SIGTERM, and then drains. `load` reads the
/// layout, at the start and at each SIGHUP. `journal` gives the journal for the first layout, if it has one.
/// `stop` is polled once the proxy serves, and its end counts as a SIGTERM.
///
/// # Errors
///
/// If the proxy cannot start. A reload that fails is only logged.
pub async fn run<E: From<StartError> + fmt::Display>(
    serving: Serving,
    max_buffered: u64,
    mut load: impl FnMut() -> Result<Layout, E>,
    journal: impl FnOnce(&Layout) -> Result<Option<JournalBuilder>, E>,
    stop: impl Future<Output = ()>,
) -> Result<(), E> {
    let mut signals = Signals::listen().map_err(StartError::Signals)?;
    let layout = load()?;
    let journal = journal(&layout)?;
    let journal_of = |layout: &Layout| layout.config.journal().ok().flatten().map(str::to_owned);
    let first_journal = journal_of(&layout);
    let admin = serving.open_admin(Some(GAUGE_LIFETIME))?;
    let engine = Engine::builder(layout.config).max_buffered(max_buffered).metrics(admin.is_some());
    let engine = engine.build().map_err(StartError::Config)?;
    // The journal works on no upstream until the ports are open, and their clients are there.
    let mut proxy = Proxy::start(engine.clone(), Vec::new(), serving.limits)?;
    if let Some(builder) = journal {
        let opening = with_role(builder, &Role::Proxy).open(engine.clone(), proxy.clients.clone());
        proxy.journal = Some(opening.await.map_err(StartError::Journal)?);
    }
    proxy.serve(engine, layout.listeners, layout.by_url)?;
    let admin = admin.map(|port| proxy.serve_admin(&serving, port));

    let reloads = async {
        while signals.next().await == Signal::HangUp {
            let layout = load().inspect(|layout| {
                if journal_of(layout) != first_journal {
                    tracing::warn!(
                        "the file's `journal` has changed, which takes effect only after a restart"
                    );
                }
            });
            report_reload(layout.and_then(|layout| Ok(proxy.reload(layout)?)), "reloaded");
        }
    };
    tokio::select! {
        () = reloads => {}
        () = stop => {}
    }
    serving.shut_down(admin, signals, proxy.drain()).await;
    Ok(())
}

/// A proxy that is serving its ports.
pub struct Proxy {
    engine: Arc<ArcSwap<Engine>>,
    listeners: Listeners,
    by_url: ByUrlPort,
    clients: Clients,
    journal: Option<Journal>,
}

/// The upstreams that a request may turn out to be for.
fn reachable(
    engine: &Engine,
    listeners: &[Listener],
    by_url: Option<&ByUrl>,
) -> Vec<Arc<ResolvedUpstream>> {
    let is_served = |url: &BaseUrl| {
        by_url.is_some() || listeners.iter().any(|it| Origin::of(&it.url).is(Origin::of(url)))
    };
    let routes = stormless::__private::routes(engine);
    let listed = routes.upstreams().iter().filter(|it| it.url.as_ref().is_some_and(is_served));
    let mut reachable: Vec<_> = listed.cloned().collect();
    if by_url.is_some_and(|by_url| by_url.any_origin.is_some()) {
        reachable.push(routes.unlisted().clone());
    }
    reachable
}

impl Proxy {
    /// Opens the ports of `listeners`, whose upstreams `engine` must know. Call it within a tokio runtime.
    ///
    /// # Errors
    ///
    /// If a port cannot be bound, or an upstream's client cannot be set up.
    pub fn start(
        engine: Engine,
        listeners: Vec<Listener>,
        limits: Limits,
    ) -> Result<Self, StartError> {
        let mut proxy = Self {
            engine: Arc::new(ArcSwap::from_pointee(engine.clone())),
            listeners: Listeners::new(limits),
            by_url: ByUrlPort::new(limits),
            clients: Clients::default(),
            journal: None,
        };
        proxy.serve(engine, listeners, None)?;
        Ok(proxy)
    }

    fn serve(
        &mut self,
        engine: Engine,
        listeners: Vec<Listener>,
        by_url: Option<ByUrl>,
    ) -> Result<(), StartError> {
        let journal = self.journal.as_ref();
        let upstreams = reachable(&engine, &listeners, by_url.as_ref());
        let any_origin = by_url.as_ref().and_then(|by_url| by_url.any_origin.clone());
        let listed = match by_url {
            Some(by_url) => self.by_url.set(&engine, by_url, journal)?,
            None => self.listeners.set(&engine, listeners, journal)?,
        };
        self.clients.set(listed, any_origin.unwrap_or_default());
        if let Some(journal) = &self.journal {
            stormless_journal::__private::reload(journal, engine.clone(), &upstreams);
        }
        self.engine.store(Arc::new(engine));
        Ok(())
    }

    /// The address of each port, in the layout's order.
    pub fn addrs(&self) -> Vec<SocketAddr> {
        self.listeners.addrs()
    }

    /// Serves `layout` from now on. Calls that are running finish under the old one.
    ///
    /// # Errors
    ///
    /// If any part of it cannot be used. Nothing has changed then.
    pub fn reload(&mut self, layout: Layout) -> Result<(), StartError> {
        let engine = self.engine.load().reconfigured(layout.config)?;
        self.serve(engine, layout.listeners, layout.by_url)
    }

    /// Closes every port, and waits for the last connection, and for the journal's attempts in flight.
    pub async fn drain(self) {
        self.listeners.drain().await;
        self.by_url.drain().await;
        if let Some(journal) = &self.journal {
            journal.close().await;
        }
    }

    fn serve_admin(&self, serving: &Serving, port: AdminPort) -> AdminServer {
        describe_reloads();
        metrics::describe_gauge!(BUFFERED, "Bytes that count against --max-buffered");
        let (engine, journal) = (self.engine.clone(), self.journal.clone());
        let clients = self.clients.clone();
        let refresh = move || {
            if let Some(journal) = &journal {
                journal.record_state();
            }
            engine.load().record_state();
            metrics::gauge!(BUFFERED).set(engine.load().buffered() as f64);
        };
        serving.serve_admin(port, refresh, || async { Ok(()) }, move || clients.named())
    }
}

impl fmt::Debug for Proxy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Proxy").field(&self.addrs()).finish()
    }
}
