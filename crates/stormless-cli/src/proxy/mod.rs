//! `stormless proxy`: the engine as a sidecar.

mod answer;
mod layout;
mod service;

use std::num::NonZero;

use stormless_core::file::values::{Count, Limit, Listen, Wait};
use stormless_net::{
    server::{Limits, Port, Server},
    signals::Stop,
};

use self::layout::Layout;
use crate::{
    args::{ConfigArgs, NetworkArgs, PolicyArgs},
    exit::{Exit, Usage},
    log::LogArgs,
};

/// More workers than this seldom help a sidecar, and each costs memory.
const DEFAULT_MAX_THREADS: usize = 4;

#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  stormless proxy --upstream https://orders.example/v1
  curl http://127.0.0.1:7400/orders/17

  stormless proxy --config stormless.toml    # every upstream that has `listen`")]
pub struct Args {
    /// The one service to forward to. Without it, every upstream in the configuration that has
    /// `listen` is served
    #[arg(long, value_name = "URL")]
    upstream: Option<String>,
    /// Where to serve it [default: 127.0.0.1:7400]
    #[arg(long, value_name = "ADDR")]
    listen: Option<Listen>,
    #[command(flatten)]
    config: ConfigArgs,
    #[command(flatten)]
    policy: PolicyArgs,
    #[command(flatten)]
    network: NetworkArgs,
    #[command(flatten)]
    serving: ServingArgs,
    #[command(flatten)]
    log: LogArgs,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Serving")]
struct ServingArgs {
    /// Worker threads [default: one for each core, up to 4]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..=1024))]
    threads: Option<u16>,
    /// How long running calls get to finish after SIGTERM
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

impl ServingArgs {
    fn threads(&self) -> usize {
        let cores = || std::thread::available_parallelism().map_or(1, NonZero::get);
        self.threads.map_or_else(|| cores().min(DEFAULT_MAX_THREADS), usize::from)
    }

    fn limits(&self) -> Limits {
        Limits {
            header_timeout: self.header_timeout.0,
            idle_timeout: self.caller_idle_timeout.0,
            max_connections: self.max_connections.0 as usize,
        }
    }
}

pub fn run(args: Args) -> Result<Exit, Usage> {
    let _log = args.log.start_for_sidecar();
    crate::block_on(args.serving.threads(), async {
        let mut stop = Stop::listen()?;
        let servers = start(&args)?;
        stop.asked().await;

        tracing::info!("draining");
        servers.iter().for_each(Server::start_drain);
        let drained = async {
            for server in &servers {
                server.drained().await;
            }
        };
        tokio::select! {
            biased;
            () = drained => tracing::info!("drained"),
            () = tokio::time::sleep(args.serving.drain_timeout.0) => tracing::warn!("--drain-timeout has passed; closing the remaining connections"),
            () = stop.asked() => tracing::warn!("told again to stop; closing the remaining connections"),
        }
        Ok(Exit::Success)
    })
}

/// Serves nothing unless all of it can be served.
fn start(args: &Args) -> Result<Vec<Server>, Usage> {
    let Layout { config, doors } = Layout::new(args)?;
    let engine = stormless::Engine::new(config)?;
    let mut ready = Vec::new();
    for door in doors {
        let service = service::Proxy::new(&engine, &door)?;
        let port = Port::bind(door.listen)
            .map_err(|error| Usage::new(format!("cannot listen on {}: {error}", door.listen)))?;
        ready.push((door, port, service));
    }
    let serve = |(door, port, service): (layout::Door, Port, _)| {
        tracing::info!(listen = %port.addr(), upstream = door.upstream, "forwarding http://{} to {}", port.addr(), door.url);
        if !port.addr().ip().is_loopback() {
            tracing::warn!(
                "{} is not loopback: whoever can reach it can call the upstream",
                port.addr()
            );
        }
        port.serve(service, args.serving.limits())
    };
    Ok(ready.into_iter().map(serve).collect())
}
