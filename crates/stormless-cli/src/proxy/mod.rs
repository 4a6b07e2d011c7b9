//! `stormless proxy`: the engine as a sidecar.

mod answer;
mod doors;
mod layout;
mod service;

use std::{sync::Arc, time::Duration};

use arc_swap::ArcSwap;
use stormless::Engine;
use stormless_core::config::file::values::{Listen, Size};
use stormless_sidecar::signals::{Asked, Signals};

use self::{doors::Doors, layout::Layout};
use crate::{
    args::{ConfigArgs, NetworkArgs, PolicyArgs},
    exit::{Exit, Usage},
    log::LogArgs,
    sidecar::ServingArgs,
};

/// Each scrape sets the gauges anew, so only those whose upstream a reload has changed get this old.
const GAUGE_LIFE: Duration = Duration::from_secs(1);
const BUFFERED: &str = "stormless_buffered_bytes";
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
    /// The bytes of bodies that all calls together may hold; past it, a body is sent once
    #[arg(long, value_name = "SIZE", default_value = "256MiB")]
    max_buffered: Size,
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

pub fn run(mut args: Args) -> Result<Exit, Usage> {
    let _log = args.log.start_for_sidecar();
    crate::block_on(args.serving.threads(), async {
        let mut signals = Signals::listen()?;
        let layout = Layout::new(&mut args)?;
        let admin = args.serving.open_admin(Some(GAUGE_LIFE))?;
        let engine = Engine::builder(layout.config)
            .max_buffered(args.max_buffered.0)
            .metrics(admin.is_some())
            .build()?;
        let mut doors = Doors::new(args.serving.limits());
        doors.set(&engine, layout.doors)?;

        let engine = Arc::new(ArcSwap::from_pointee(engine));
        let admin = admin.map(|port| {
            metrics::describe_counter!(RELOADS, "Reloads of the configuration");
            metrics::counter!(RELOADS, "result" => "refused").increment(0);
            metrics::describe_gauge!(BUFFERED, "Bytes that count against --max-buffered");
            let engine = engine.clone();
            let refresh = move || {
                engine.load().record_state();
                metrics::gauge!(BUFFERED).set(engine.load().buffered() as f64);
            };
            args.serving.serve_admin(port, refresh, || async { Ok(()) })
        });

        while signals.next().await == Asked::HangUp {
            let result = reload(&mut args, &engine, &mut doors);
            metrics::counter!(RELOADS, "result" => if result.is_ok() { "applied" } else { "refused" }).increment(1);
            match result {
                Ok(()) => tracing::info!("reloaded"),
                Err(why) => tracing::error!("the old configuration stays in force: {why}"),
            }
        }

        Ok(args.serving.shut_down(admin, signals, doors.drain()).await)
    })
}

fn reload(args: &mut Args, engine: &ArcSwap<Engine>, doors: &mut Doors) -> Result<(), Usage> {
    let layout = Layout::new(args)?;
    let renewed = engine.load().reconfigured(layout.config)?;
    doors.set(&renewed, layout.doors)?;
    engine.store(Arc::new(renewed));
    Ok(())
}
