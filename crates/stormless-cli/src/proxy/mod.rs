//! `stormless proxy`: the engine as a sidecar.

mod answer;
mod doors;
mod layout;
mod service;

use std::{num::NonZero, sync::Arc};

use arc_swap::ArcSwap;
use stormless::Engine;
use stormless_core::file::values::{Count, Limit, Listen, Wait};
use stormless_net::{
    admin::Admin,
    server::Limits,
    signals::{Asked, Signals},
};

use self::{doors::Doors, layout::Layout};
use crate::{
    args::{ConfigArgs, NetworkArgs, PolicyArgs},
    exit::{Exit, Usage},
    log::LogArgs,
};

/// More workers than this seldom help a sidecar, and each costs memory.
const DEFAULT_MAX_THREADS: usize = 4;
const RELOADS: &str = "stormless_config_reloads_total";

#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  stormless proxy --upstream https://orders.example/v1
  curl http://127.0.0.1:7400/orders/17

  stormless proxy --config stormless.toml    # every upstream that has `listen`

SIGHUP reloads the configuration and the certificates. SIGTERM drains.")]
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
    /// Serve /healthz and /metrics here
    #[arg(long, value_name = "ADDR")]
    admin: Option<Listen>,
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

pub fn run(mut args: Args) -> Result<Exit, Usage> {
    let _log = args.log.start_for_sidecar();
    crate::block_on(args.serving.threads(), async {
        let mut signals = Signals::listen()?;
        let layout = Layout::new(&mut args)?;
        let admin_port =
            args.serving.admin.as_ref().map(|listen| doors::bind(listen.0)).transpose()?;
        let recorder = admin_port.as_ref().map(|_| crate::metrics::install()).transpose()?;
        let engine = Engine::builder(layout.config).metrics(recorder.is_some()).build()?;
        let mut doors = Doors::new(args.serving.limits());
        doors.set(&engine, layout.doors)?;

        let engine = Arc::new(ArcSwap::from_pointee(engine));
        let admin = admin_port.zip(recorder).map(|(port, recorder)| {
            metrics::describe_counter!(RELOADS, "Reloads of the configuration");
            metrics::counter!(RELOADS, "result" => "refused").increment(0);
            let engine = engine.clone();
            let admin = Admin::new(move || {
                engine.load().record_state();
                recorder.render()
            });
            tracing::info!(admin = %port.addr(), "serving /healthz and /metrics on http://{}", port.addr());
            (port.serve(admin.clone(), args.serving.limits()), admin)
        });

        while signals.next().await == Asked::HangUp {
            let result = reload(&mut args, &engine, &mut doors);
            metrics::counter!(RELOADS, "result" => if result.is_ok() { "applied" } else { "refused" }).increment(1);
            match result {
                Ok(()) => tracing::info!("reloaded"),
                Err(why) => tracing::error!("the old configuration stays in force: {why}"),
            }
        }

        admin.as_ref().inspect(|(_, admin)| admin.set_draining());
        tracing::info!("draining");
        tokio::select! {
            biased;
            () = doors.drain() => tracing::info!("drained"),
            () = tokio::time::sleep(args.serving.drain_timeout.0) => {
                tracing::warn!("--drain-timeout has passed; closing the remaining connections");
            }
            () = signals.stop() => tracing::warn!("told again to stop; closing the remaining connections"),
        }
        Ok(Exit::Success)
    })
}

fn reload(args: &mut Args, engine: &ArcSwap<Engine>, doors: &mut Doors) -> Result<(), Usage> {
    let layout = Layout::new(args)?;
    let renewed = engine.load().reconfigured(layout.config)?;
    doors.set(&renewed, layout.doors)?;
    engine.store(Arc::new(renewed));
    Ok(())
}
