//! `stormless faults`: a proxy that injects faults, for users' own tests.

mod words;

use std::{
    hash::{BuildHasher, RandomState},
    io,
    sync::Arc,
};

use bytes::Bytes;
use http::Request;
use http_body_util::{Either, Full};
use stormless_core::{
    TransportError,
    config::{
        file::values::{Listen, MethodName},
        network::Network,
        url::BaseUrl,
    },
    routing::path,
};
use stormless_faults::{Proxy, ProxyBuilder};
use stormless_sidecar::{client::Client, forward, forward::Gateway, signals::Signals};
use tower::ServiceExt;

use crate::{
    args::NetworkArgs,
    exit::{Exit, Usage},
    log::LogArgs,
};

#[derive(clap::Args)]
#[command(after_help = "\
Faults:
  503                       that status; the service does not get the request
  503:after                 the service runs, and then that status
  429:retry-after=2s        with Retry-After in seconds; retry-after-date=2s gives a date
  refuse:2s                 connections are refused for 2s
  stall, stall:2s           the service runs; its response never comes, or is held for 2s
  drop, reset               the service runs; the connection is closed, or reset
  cut                       the service runs; its response is cut in the middle of the body
  delay:2s                  the service gets the request 2s late, even if the client has left
  pass                      no fault
  stall:before, drop:before and reset:before keep the request from the service.

Examples:
  stormless faults --upstream http://127.0.0.1:8080 --script 2x503,drop
  stormless faults --upstream http://127.0.0.1:8080 \\
      --random 10%=503:after,5%=reset --seed 7")]
#[command(group = clap::ArgGroup::new("faults").required(true).multiple(true))]
pub struct Args {
    /// The service to forward to
    #[arg(long, value_name = "URL")]
    upstream: String,
    /// Where to serve it
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:7600")]
    listen: Listen,
    /// One fault for each request, in order; 3x503 is three of them. Later requests pass
    #[arg(long, value_name = "FAULTS", value_delimiter = ',', group = "faults")]
    script: Vec<String>,
    /// Start the script again after its last fault
    #[arg(long, requires = "script", conflicts_with = "random")]
    repeat: bool,
    /// After the script, faults by chance, as in 10%=503,5%=drop. The rest pass
    #[arg(long, value_name = "CHANCES", value_delimiter = ',', group = "faults")]
    random: Vec<String>,
    /// Makes the order of --random repeatable [default: a new one, which is logged]
    #[arg(long, value_name = "N", requires = "random")]
    seed: Option<u64>,
    /// Give faults only to requests with these methods
    #[arg(long, value_name = "METHODS", value_delimiter = ',')]
    methods: Vec<MethodName>,
    /// Give faults only to requests for this path, or one below it
    #[arg(long, value_name = "PATH")]
    path: Option<String>,
    #[command(flatten)]
    network: NetworkArgs,
    #[command(flatten)]
    log: LogArgs,
}

pub fn run(args: Args) -> Result<Exit, Usage> {
    let url: BaseUrl = args.upstream.parse().map_err(|error| Usage::of("--upstream", error))?;
    let seed = args.seed.unwrap_or_else(|| RandomState::new().hash_one(()) % 1_000_000);
    let builder = builder(&args, seed)?;
    let _log = args.log.start_for_sidecar();
    crate::block_on(1, async {
        let mut signals = Signals::listen()?;
        let gateway = Arc::new(Gateway::new(&url)?);
        let client = Client::new(&url, &args.network.over(Network::default()))?;
        let started = builder.start_with(move |request: Request<Bytes>| {
            let (ready, client) = (gateway.request(request.map(Full::new)), client.clone());
            async move {
                let request = match ready {
                    Ok((request, _)) => request,
                    Err(problem) => {
                        return Ok(problem.into_response().map(Full::new).map(Either::Right));
                    }
                };
                let response = client.oneshot(request).await;
                let response = response.inspect_err(|error| {
                    tracing::warn!("the service sent no response: {error}");
                })?;
                Ok::<_, TransportError>(forward::response(response, None).map(Either::Left))
            }
        });
        let proxy = started.map_err(|error| match error.kind() {
            io::ErrorKind::InvalidInput if error.raw_os_error().is_none() => {
                Usage::of("--random", error)
            }
            _ => Usage::new(format!("cannot listen on {}: {error}", args.listen.0)),
        })?;
        if !args.random.is_empty() {
            tracing::info!(seed, "--seed {seed} repeats this order of faults");
        }
        tracing::info!(listen = %proxy.addr(), "forwarding {} to {url}, with faults", proxy.url(""));

        signals.stop().await;
        let (requests, delivered) = (proxy.request_count(), proxy.delivery_count());
        tracing::info!(requests, delivered, "stopped");
        Ok(Exit::Success)
    })
}

fn builder(args: &Args, seed: u64) -> Result<ProxyBuilder, Usage> {
    let base = args.path.as_deref().unwrap_or("/");
    if !base.starts_with('/') || base.contains(['?', '#']) {
        return Err(Usage::of("--path", "expected a path with no query, such as /orders"));
    }
    let (base, methods) = (base.trim_end_matches('/').to_owned(), args.methods.clone());
    let builder = Proxy::builder()
        .listen(args.listen.0)
        .script(words::script(&args.script).map_err(Usage::new)?)
        .random(seed, words::chances(&args.random).map_err(Usage::new)?)
        .only(move |request| {
            (methods.is_empty() || methods.iter().any(|method| method.0 == request.method()))
                && path::below(request.uri().path(), &base).is_some()
        })
        // The path is not logged, since it may hold a key or a token.
        .on_request(|request, fault| tracing::info!(method = %request.method(), %fault, "request"));
    Ok(if args.repeat { builder.repeat() } else { builder })
}
