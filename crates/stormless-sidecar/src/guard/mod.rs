//! The guard as a sidecar, in front of a service in any language.

mod lazy_store;
mod service;
mod store_name;

use std::{net::SocketAddr, sync::Arc, time::Duration};

use http::HeaderName;
use stormless_core::config::{network::Network, url::BaseUrl};
use stormless_guard::{Guard, store::Store};
use tower::Layer;

pub use self::store_name::StoreName;
use self::{lazy_store::LazyStore, service::ServiceClient};
use crate::{
    StartError,
    server::{HttpService, Limits, Port, Server},
    serving::{Serving, bind},
    signals::Signals,
};

/// The service that a guard stands in front of.
#[derive(Debug)]
pub struct GuardedService {
    /// Where requests are sent.
    pub url: BaseUrl,
    /// How connections to it are made.
    pub network: Network,
    /// Whether a hop between the guard and the service may send a request more than once.
    pub has_retrying_hop: bool,
    /// A write with this header gets an HTTP/1.1 connection of its own.
    pub new_connection_for: Option<HeaderName>,
}

impl GuardedService {
    /// What to serve: this service, behind `guard`. Call it within a tokio runtime.
    ///
    /// # Errors
    ///
    /// If a certificate file cannot be used.
    pub fn behind(&self, guard: &Guard) -> Result<impl HttpService + use<>, StartError> {
        Ok(guard.layer(self.client()?))
    }

    fn client(&self) -> Result<ServiceClient, StartError> {
        let mut client = ServiceClient::new(&self.url, &self.network, self.has_retrying_hop)?;
        if let Some(header) = &self.new_connection_for {
            client.use_new_connections_for(header.clone());
        }
        Ok(client)
    }
}

/// What a guard serves, and where it keeps its keys.
#[derive(Debug)]
pub struct Options<'a> {
    /// Where it listens.
    pub listen: SocketAddr,
    /// The service behind it.
    pub service: GuardedService,
    /// Its key store.
    pub store: StoreName<'a>,
    /// How long a store that is down at the start is tried for, unless there is no limit.
    pub store_wait: Option<Duration>,
}

/// Runs a guard as a process's main job: it serves until SIGTERM, and then drains. `build` makes
/// the layer over the store that it is given.
///
/// # Errors
///
/// If the guard cannot start, or gives up on a store that it has never reached.
pub async fn run(
    serving: Serving,
    options: Options<'_>,
    build: impl FnOnce(Arc<dyn Store>) -> Guard,
) -> Result<(), StartError> {
    let Options { listen, service, store: name, store_wait } = options;
    let client = service.client()?;
    let store = Arc::new(LazyStore::open(&name, store_wait).await?);
    // The recorder must be installed before the guard describes its metrics.
    let (port, admin) = (bind(listen)?, serving.open_admin(None)?);
    let guard = build(store.clone());
    let mut signals = Signals::listen().map_err(StartError::Signals)?;
    let admin = admin.map(|port| {
        let guard = guard.clone();
        serving.serve_admin(port, || (), move || readiness(guard.clone()))
    });
    let (addr, url) = (port.addr(), &service.url);
    tracing::info!(listen = %addr, "forwarding http://{addr} to {url}, with keys in {name}");
    let server = serve(port, &guard, client, serving.limits);

    let result = tokio::select! {
        () = signals.stop() => Ok(()),
        Err(error) = store.keep_trying(&name) => Err(error.into()),
    };
    server.start_drain();
    let drained = async {
        server.drained().await;
        // A run goes on after its caller has hung up, and must still be recorded.
        guard.drained().await;
    };
    serving.shut_down(admin, signals, drained).await;
    result
}

/// [`run`] is compiled in the crate that calls it. This is not, so the request's path gets this
/// crate's optimisation.
#[inline(never)]
fn serve(port: Port, guard: &Guard, client: ServiceClient, limits: Limits) -> Server {
    port.serve(guard.layer(client), limits)
}

/// The cause is left to the log, as the admin port asks for no credentials.
async fn readiness(guard: Guard) -> Result<(), String> {
    guard.check_store().await.map_err(|_| "the key store does not take writes".into())
}
