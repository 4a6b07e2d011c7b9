//! What the proxy and the guard share: their serving flags, the admin port and the shutdown.

use std::{net::SocketAddr, num::NonZero, time::Duration};

use metrics_exporter_prometheus::{PrometheusBuilder, PrometheusHandle};
use metrics_util::MetricKindMask;
use stormless_core::config::file::values::{Count, Limit, Listen, Wait};
use stormless_sidecar::{
    admin::Admin,
    server::{Limits, Port, Server},
    signals::Signals,
};

use crate::exit::{Exit, Usage};

/// More workers than this seldom help a sidecar, and each costs memory.
const DEFAULT_MAX_THREADS: usize = 4;
const TASKS: &str = "stormless_tasks";
const BUCKETS: [f64; 15] =
    [0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0, 120.0];

#[derive(clap::Args)]
#[command(next_help_heading = "Serving")]
pub struct ServingArgs {
    /// Serve /healthz, /readyz and /metrics here
    #[arg(long, value_name = "ADDR")]
    admin: Option<Listen>,
    /// Worker threads [default: one for each core, up to 4]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..=1024))]
    threads: Option<u16>,
    /// How long running requests get to finish after SIGTERM
    #[arg(long, value_name = "DURATION", default_value = "30s")]
    drain_timeout: Wait,
    /// How long a caller may take to send a request's head
    #[arg(long, value_name = "DURATION", default_value = "10s")]
    header_timeout: Limit,
    /// How long a caller may stay idle between requests, or leave a response unread
    #[arg(long, value_name = "DURATION", default_value = "120s")]
    caller_idle_timeout: Limit,
    /// Open connections on each port; one more is closed at once
    #[arg(long, value_name = "N", default_value = "16384")]
    max_connections: Count,
}

/// An admin port that is bound, with its recorder installed.
pub struct AdminPort(Port, PrometheusHandle);

/// An admin port that is being served.
pub struct Served {
    admin: Admin,
    _server: Server,
}

impl ServingArgs {
    pub fn threads(&self) -> usize {
        let cores = || std::thread::available_parallelism().map_or(1, NonZero::get);
        self.threads.map_or_else(|| cores().min(DEFAULT_MAX_THREADS), usize::from)
    }

    /// Also raises the process's limit on open files.
    pub fn limits(&self) -> Limits {
        // Callers that took every file would leave none with which to serve them.
        let seats = usize::try_from(raise_file_limit() / 4 * 3).unwrap_or(usize::MAX);
        Limits {
            header_timeout: self.header_timeout.0,
            idle_timeout: self.caller_idle_timeout.0,
            max_connections: seats.min(self.max_connections.0 as usize),
        }
    }

    /// Binds the admin port and installs the recorder, if they are asked for. Call it before
    /// anything records a metric. A gauge that is not set for `gauge_life` is dropped.
    pub fn open_admin(&self, gauge_life: Option<Duration>) -> Result<Option<AdminPort>, Usage> {
        let Some(Listen(addr)) = self.admin else { return Ok(None) };
        let port = bind(addr)?;
        let handle = PrometheusBuilder::new()
            .set_buckets(&BUCKETS)?
            .idle_timeout(MetricKindMask::GAUGE, gauge_life)
            .install_recorder()?;
        let recorder = handle.clone();
        // Samples pile up until they are put in their buckets, and nobody may be scraping.
        tokio::spawn(async move {
            loop {
                tokio::time::sleep(Duration::from_secs(1)).await;
                recorder.run_upkeep();
            }
        });
        Ok(Some(AdminPort(port, handle)))
    }

    /// Serves the admin port. `refresh` runs before each scrape, and `readiness` for `/readyz`.
    pub fn serve_admin<F: Future<Output = Result<(), String>> + Send + 'static>(
        &self,
        AdminPort(port, recorder): AdminPort,
        refresh: impl Fn() + Send + Sync + 'static,
        readiness: impl Fn() -> F + Send + Sync + 'static,
    ) -> Served {
        metrics::describe_gauge!(TASKS, "Tasks that are alive");
        let runtime = tokio::runtime::Handle::current();
        let render = move || {
            refresh();
            metrics::gauge!(TASKS).set(runtime.metrics().num_alive_tasks() as f64);
            recorder.render()
        };
        let admin = Admin::new(render, readiness);
        tracing::info!(admin = %port.addr(), "serving /healthz, /readyz and /metrics on http://{}", port.addr());
        Served { _server: port.serve(admin.clone(), self.limits()), admin }
    }

    /// Waits for `drained`, unless the drain's time runs out or another signal comes.
    pub async fn shut_down(
        &self,
        admin: Option<Served>,
        mut signals: Signals,
        drained: impl Future<Output = ()>,
    ) -> Exit {
        admin.as_ref().inspect(|served| served.admin.set_draining());
        tracing::info!("draining");
        tokio::select! {
            biased;
            () = drained => tracing::info!("drained"),
            () = tokio::time::sleep(self.drain_timeout.0) => tracing::warn!("--drain-timeout has passed; cutting off what is still running"),
            () = signals.stop() => tracing::warn!("told again to stop; cutting off what is still running"),
        }
        Exit::Success
    }
}

/// Gives how many files the process may then open. The usual soft limit is 1,024, for the sake of
/// `select`, which nothing here uses.
#[cfg(unix)]
fn raise_file_limit() -> u64 {
    use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

    let limit = getrlimit(Resource::Nofile);
    // macOS has no hard limit, yet some versions refuse a soft one above 10,240.
    let wanted = [limit.maximum.unwrap_or(1 << 20), 10_240];
    let current = limit.current.unwrap_or(u64::MAX);
    let raise = |files: &u64| {
        *files > current
            && setrlimit(Resource::Nofile, Rlimit { current: Some(*files), ..limit }).is_ok()
    };
    wanted.into_iter().find(raise).unwrap_or(current)
}

#[cfg(not(unix))]
fn raise_file_limit() -> u64 {
    u64::MAX
}

pub fn bind(addr: SocketAddr) -> Result<Port, Usage> {
    Port::bind(addr).map_err(|error| Usage::new(format!("cannot listen on {addr}: {error}")))
}
