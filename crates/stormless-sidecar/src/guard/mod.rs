//! The guard as a sidecar, in front of a service in any language.

mod lazy_store;
mod service;
mod store_name;

use std::{fmt, net::SocketAddr, sync::Arc, time::Duration};

use stormless_core::config::{network::Network, url::BaseUrl};
use stormless_guard::{Guard, GuardBuilder, Receipts, Route, store::Store};
use tower::Layer;

pub use self::store_name::StoreName;
use self::{lazy_store::LazyStore, service::ServiceClient};
use crate::{
    StartError,
    server::{HttpService, Limits, Port, Server},
    serving::{Serving, bind, describe_reloads, report_reload},
    signals::{Signal, Signals},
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
    /// If not, each write gets an HTTP/1.1 connection of its own.
    pub writes_share_connections: bool,
}

impl GuardedService {
    /// What to serve: this service, behind `guard`. Call it within a tokio runtime.
    ///
    /// # Errors
    ///
    /// If a certificate file cannot be used.
    pub fn behind(&self, guard: &Guard) -> Result<impl HttpService + use<>, StartError> {
        Ok(guard.layer(ServiceClient::new(self)?))
    }
}

/// What a guard serves, and where it keeps its keys.
pub struct Options<'a> {
    /// Where it listens.
    pub listen: SocketAddr,
    /// The service behind it.
    pub service: GuardedService,
    /// Its key store.
    pub store: StoreName<'a>,
    /// How long a store that is down at the start is tried for, unless there is no limit.
    pub store_wait: Option<Duration>,
    /// The URL of the service's database, for receipts.
    pub receipts: Option<&'a str>,
    /// Its routes at the start.
    pub routes: Vec<Route>,
}

/// Leaves out the URL of the receipts, which may hold a password.
impl fmt::Debug for Options<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Options").field("listen", &self.listen).finish_non_exhaustive()
    }
}

/// Runs a guard as a process's main job: it serves until SIGTERM, and then drains. `build` starts
/// the layer over the store that it is given. `reload` reads the routes at each SIGHUP, if there is a
/// file of them.
///
/// # Errors
///
/// If the guard cannot start, or gives up on a store that it has never reached.
pub async fn run<E: fmt::Display>(
    serving: Serving,
    options: Options<'_>,
    build: impl FnOnce(Arc<dyn Store>) -> GuardBuilder,
    mut reload: Option<impl FnMut() -> Result<Vec<Route>, E>>,
) -> Result<(), StartError> {
    let Options { listen, service, store: name, store_wait, receipts, routes } = options;
    let mut signals = Signals::listen().map_err(StartError::Signals)?;
    let client = ServiceClient::new(&service)?;
    let store = Arc::new(LazyStore::open(&name, store_wait).await?);
    let mut builder = build(store.clone());
    if let Some(url) = receipts {
        builder = builder.receipts(Receipts::connect(url).await?);
    }
    let builder = builder.routes(routes)?;
    // The recorder must be installed before the guard describes its metrics.
    let (port, admin) = (
        bind(listen)?.preserving_case(service.network.preserve_header_case),
        serving.open_admin(None)?,
    );
    let guard = builder.build();
    if reload.is_some() {
        describe_reloads();
    }
    let admin = admin.map(|port| {
        let (guard, clients) =
            (guard.clone(), vec![(service.url.authority().to_string(), client.client.clone())]);
        serving.serve_admin(port, || (), move || readiness(guard.clone()), move || clients.clone())
    });
    let (addr, url) = (port.addr(), &service.url);
    let url = stormless_core::config::url::without_path(&url.to_string());
    tracing::info!(listen = %addr, "forwarding http://{addr} to {url}, with keys in {name}");
    let server = serve(port, &guard, client, serving.limits);

    let until_stopped = async {
        while signals.next().await == Signal::HangUp {
            let Some(reload) = &mut reload else { continue };
            let routes = reload().map_err(|error| error.to_string());
            let count = routes.as_ref().map_or(0, Vec::len);
            report_reload(
                routes.and_then(|routes| guard.set_routes(routes).map_err(|it| it.to_string())),
                &format!(
                    "reloaded the routes, {count} in all; other settings change only at a restart"
                ),
            );
        }
    };
    let result = tokio::select! {
        () = until_stopped => Ok(()),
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
