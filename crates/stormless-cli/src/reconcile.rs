//! `stormless reconcile`: finds out whether a write was applied, after its call ended as `unknown`.

use std::{io, io::Write, time::SystemTime};

use http::Method;
use stormless::{Found, Key, Outcome, Overrides, Report, StatusCheck, StopReason, UnknownWrite};
use stormless_sidecar::client::Client;
use tower::Layer;

use crate::{
    args::{ConfigArgs, NetworkArgs, PolicyArgs, parse_first_sent},
    exit::{Exit, Usage},
    log,
    log::LogArgs,
    send::{KeyArgs, Payload, RedirectStep, RequestArgs, engine_for_one_call},
};

const HELP: &str = "\
Give the write's own method, URL and credentials, and its body if the status check needs a value
from it. The URL may be that of the proxy, if the configuration has its `listen` address. The write
is never sent.

Examples:
  stormless reconcile --key order-17 --first-sent 2026-03-01T12:00:00Z \\
      --cancel -H @credentials https://orders.example/v1/orders
  stormless reconcile --first-sent 2026-03-01T12:00:00Z -d @refund.json \\
      https://orders.example/v1/refunds

Exit codes:
  0  applied
  1  not applied
  2  bad usage or configuration
  3  still unknown";

#[derive(clap::Args)]
#[command(after_help = HELP)]
pub struct Args {
    #[command(flatten)]
    request: RequestArgs,
    /// The key that the write was sent with
    #[arg(long, visible_alias = "idempotency-key", allow_hyphen_values = true)]
    key: Option<String>,
    /// When the write was first sent, such as 2026-03-01T12:00:00Z
    #[arg(long, value_name = "TIME", value_parser = parse_first_sent)]
    first_sent: SystemTime,
    /// Have the guard cancel the key if it has not seen it, so that the write can never run
    #[arg(long)]
    cancel: bool,
    #[command(flatten)]
    keys: KeyArgs,
    #[command(flatten)]
    config: ConfigArgs,
    #[command(flatten)]
    policy: PolicyArgs,
    #[command(flatten)]
    network: NetworkArgs,
    #[command(flatten)]
    log: LogArgs,
}

pub fn run(mut args: Args) -> Result<Exit, Usage> {
    args.log.start_for_command();
    let policy = args.policy.layer()?;
    let hop = RedirectStep::from_args(&args.request, Method::POST)?;
    let config = args.config.load()?;
    let engine = engine_for_one_call(&config)?;
    let mut hop = hop.bypass_proxy(&config, stormless::__private::routes(&engine))?;
    let route = hop.route(stormless::__private::routes(&engine));
    let is_guarded = match route.status_check {
        _ if args.keys.guard => true,
        Some(check) if route.safety.is_write() => *check == StatusCheck::guard(),
        _ => {
            return Err(Usage::new(format!(
                "this {} has no status_check in the configuration, so there is no way to find out; if the stormless guard covers it, say so with --guard",
                hop.method
            )));
        }
    };
    if args.cancel && !is_guarded {
        tracing::warn!("only the guard can cancel a key, so the write is only looked up");
    }
    let mut write = UnknownWrite::new(args.first_sent).cancel(args.cancel);
    if let Some(text) = &args.key {
        write = write.key(text.parse::<Key>().map_err(|error| Usage::of("--key", error))?);
    }
    if let Some(data) = args.request.body() {
        hop.payload = Payload::open(data, route.contract.policy.with(&policy).replay_limit)?;
    }
    let network = args.network.over(hop.network(&config, stormless::__private::routes(&engine)));
    let mut request = hop.request();
    request.extensions_mut().insert(args.keys.over(Overrides::new().policy(policy)));

    crate::block_on(1, async {
        let client = engine.layer().layer(Client::new(&hop.origin, &network)?);
        let report = client.reconcile(request, write).await;
        if let Some(refusal) = report.why_unfit() {
            return Err(Usage::new(format!("{refusal}; give the write's --key and body")));
        }
        let (exit, word) = match report.outcome() {
            Outcome::Applied => (Exit::Success, "applied"),
            Outcome::Failed => (Exit::Failure, "not applied"),
            Outcome::Answered | Outcome::Unknown => {
                log::say(format_args!("stormless: {}", next_step(&report, is_guarded)));
                (Exit::Unknown, "unknown")
            }
        };
        // The exit code carries the result, so a failure to print this line does not change it.
        Exit::after_output(writeln!(io::stdout(), "{word}"));
        Ok(exit)
    })
}

/// Tells the user why the write is still unknown, and what to do next.
fn next_step(report: &Report, is_guarded: bool) -> &'static str {
    match report.checks().last().map(|check| check.found()) {
        _ if report.stop_reason() == Some(StopReason::KeyExpired) => {
            "past the key's retention, absence proves nothing; look in the service, or state a longer --key-retention if keys really last longer"
        }
        Some(Found::Absent) if is_guarded => {
            "the guard has not seen the key, but a delayed request could still run; add --cancel to rule that out"
        }
        Some(Found::Absent) => {
            "the write is absent, but could still land; try again with a --deadline that is longer than `settle`"
        }
        Some(Found::Running) => "the write is still under way; try again later",
        Some(Found::Unknown) if is_guarded => {
            "the request was interrupted at the service, or its stored response (such as a 5xx or a redirect) does not say whether it was applied; whoever runs the guard can look it up with `stormless keys`"
        }
        Some(Found::Unknown) => {
            "a hop could rewrite the value in the status check's path, so no check was made; look in the service"
        }
        _ => {
            "the status check was inconclusive; check that the method, URL and credentials are the write's own, and try again"
        }
    }
}
