//! `stormless proxy`: its flags, and what they mean together with the configuration file.

mod child;

use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use http::Method;
use stormless::{Preset, Upstream};
use stormless_core::{
    __private::{ConfigInternals, UpstreamInternals},
    config::{
        file::values::{Listen, Size},
        network::{ListenAddress, Network},
        url::BaseUrl,
    },
    routing::{Origin, Routes, Target, UNLISTED},
};
use stormless_sidecar::proxy::{ByUrl, Layout, Listener};

use crate::{
    args::{ConfigArgs, NetworkArgs, PolicyArgs},
    exit::{Exit, Usage},
    journal::args::{JournalLimits, JournalUrl},
    log::LogArgs,
    serving::ServingArgs,
};

const DEFAULT_LISTEN: SocketAddr = SocketAddr::new(IpAddr::V4(Ipv4Addr::LOCALHOST), 7400);

#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  stormless proxy --upstream https://orders.example/v1
  curl http://127.0.0.1:7400/orders/17

  stormless proxy --config stormless.toml    # every upstream that has `listen`
  stormless proxy --upstream https://orders.example --journal sqlite:writes.db

  stormless proxy --by-url 7400              # every upstream, on one port
  http_proxy=http://127.0.0.1:7400 curl http://orders.internal/orders/17

SIGHUP reloads the configuration and the certificates. SIGTERM drains.")]
pub struct Args {
    /// The one service to forward to. Without it, every upstream in the configuration that has
    /// `listen` is served
    #[arg(long, value_name = "URL")]
    upstream: Option<String>,
    /// Where to serve it [default: 127.0.0.1:7400]
    #[arg(long, value_name = "ADDR")]
    listen: Option<Listen>,
    /// Serve every upstream on this one port or unix:PATH, and pick by the URL on the request line
    #[arg(long, value_name = "ADDR", conflicts_with_all = ["listen", "rewrite_urls"])]
    by_url: Option<ListenAddress>,
    /// Also serve the URLs that no upstream covers. It needs a unix socket, and makes that owner-only
    #[arg(long, requires = "by_url", conflicts_with = "addresses")]
    any_origin: bool,
    /// The preset for those URLs
    #[arg(long, value_name = "NAME", requires = "any_origin")]
    preset: Option<Preset>,
    /// Retry at once, without backoff or Retry-After. This is for tests only
    #[arg(long)]
    no_pauses: bool,
    /// Run as the child of the Python or Node package
    #[arg(long, hide = true, requires = "any_origin")]
    child: bool,
    /// The bytes of bodies that all calls together may hold; past it, a body is sent once
    #[arg(long, value_name = "SIZE", default_value = "256MiB")]
    max_buffered: Size,
    /// Refuse calls for a while when an upstream fails, or after three timeouts in a row
    #[arg(long)]
    breaker: bool,
    /// Map the upstream's URLs in Location, Content-Location and Link back to the proxy
    #[arg(long)]
    rewrite_urls: bool,
    #[command(flatten)]
    config: ConfigArgs,
    #[command(flatten, next_help_heading = "Journal")]
    journal: JournalUrl,
    #[command(flatten)]
    journal_limits: JournalLimits,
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
    let _folder = match &args.by_url {
        Some(ListenAddress::Unix(socket)) if args.child => Some(child::Folder::of(socket)),
        _ => None,
    };
    if args.no_pauses {
        tracing::warn!("pauses are off, so retries can overload a service; use this only in tests");
    }
    crate::block_on(args.serving.threads(), async {
        let (serving, max_buffered) = (args.serving.serving(), args.max_buffered.0);
        let mut config = std::mem::take(&mut args.config);
        let journal = |layout: &Layout| {
            let builder = args.journal.builder(&layout.config, &args.journal_limits)?;
            if builder.is_none() && layout.config.has_delivery() {
                tracing::warn!("`deliver_for` and `notify` do nothing, since there is no journal");
            }
            Ok(builder)
        };
        stormless_sidecar::proxy::run(
            serving,
            max_buffered,
            || layout(&args, &mut config),
            journal,
            async {
                if args.child {
                    child::until_parent_ends().await
                } else {
                    std::future::pending().await
                }
            },
        )
        .await?;
        Ok(Exit::Success)
    })
}

/// Works out, from the flags and the file, which port leads to which upstream. The flags' policy
/// overrides each upstream's.
fn layout(args: &Args, config: &mut ConfigArgs) -> Result<Layout, Usage> {
    let flags = args.policy.layer()?;
    let url = match args.upstream.as_deref() {
        Some(text) => {
            Some((text, text.parse::<BaseUrl>().map_err(|error| Usage::of("--upstream", error))?))
        }
        None => None,
    };
    let config = config.load()?;
    let mut upstreams = config.upstreams().to_vec();
    let listen = args.listen.as_ref().map(|listen| listen.0);
    let listener = |upstream: &Upstream, url: &BaseUrl| Listener {
        listen: listen.or(upstream.network().listen).unwrap_or(DEFAULT_LISTEN),
        upstream: upstream.name().to_owned(),
        url: url.clone(),
        network: Network {
            rewrite_urls: args.rewrite_urls || upstream.network().rewrite_urls,
            ..args.network.over(upstream.network().clone())
        },
    };

    let mut chosen = None;
    if let Some((text, url)) = url {
        // The file's contracts hold for this URL too, wherever the file has one that covers it.
        let target = Target { origin: Some(Origin::of(&url)), home: None, path: url.path() };
        let listed = Routes::new(&config)?.route(&Method::GET, target).upstream.index;
        let index = listed.unwrap_or_else(|| {
            let name = url.authority().to_string();
            let is_taken = upstreams.iter().any(|upstream| upstream.name() == name);
            upstreams.push(Upstream::new(if is_taken { url.to_string() } else { name }, text));
            upstreams.len() - 1
        });
        chosen = Some(listener(&upstreams[index], &url));
    }
    let by_url = args.by_url.as_ref().map(|listen| by_url(args, listen, &upstreams)).transpose()?;
    let listeners = match (&by_url, chosen) {
        (Some(_), _) => Vec::new(),
        (None, Some(chosen)) => vec![chosen],
        (None, None) => {
            let served = upstreams
                .iter()
                .filter(|upstream| listen.is_some() || upstream.network().listen.is_some());
            served.filter_map(|upstream| Some(listener(upstream, upstream.base_url()?))).collect()
        }
    };
    let count = by_url.as_ref().map_or(listeners.len(), |by_url| by_url.networks.len());
    if count == 0 && !args.any_origin {
        return Err(Usage::new(if by_url.is_some() {
            "there is nothing to serve: give a configuration with an upstream, or --any-origin"
        } else {
            "there is nothing to serve: give --upstream URL, or a configuration in which an upstream has `listen`"
        }));
    }
    if listen.is_some() && count > 1 {
        return Err(Usage::of(
            "--listen",
            "the configuration has several upstreams; choose one with --upstream",
        ));
    }
    if args.network.overrides("addresses") && count > 1 {
        return Err(Usage::of(
            "--addresses",
            "the configuration has several upstreams; give each its own `addresses`",
        ));
    }
    let with_flags = |upstream: Upstream| {
        if args.breaker { upstream.with_breaker_on() } else { upstream }.policy(flags.clone())
    };
    let mut config = config.with_upstreams(upstreams.into_iter().map(with_flags).collect());
    if args.any_origin {
        let unlisted = args.preset.into_iter().fold(Upstream::named(UNLISTED), Upstream::preset);
        config = config.with_unlisted(with_flags(unlisted));
    }
    if args.no_pauses {
        config = config.without_pauses();
    }
    Ok(Layout { config, listeners, by_url })
}

fn by_url(args: &Args, listen: &ListenAddress, upstreams: &[Upstream]) -> Result<ByUrl, Usage> {
    if args.any_origin && matches!(listen, ListenAddress::Tcp(_)) {
        return Err(Usage::of(
            "--any-origin",
            "on a port, anyone on this machine could reach any host through the proxy; use --by-url unix:PATH",
        ));
    }
    Ok(ByUrl {
        listen: listen.clone(),
        networks: upstreams.iter().map(|it| args.network.over(it.network().clone())).collect(),
        any_origin: args.any_origin.then(|| args.network.over(Network::default())),
    })
}
