//! `stormless guard`: its flags, and the settings that they stand for.

use std::io::Write;

use http::{HeaderName, HeaderValue, request::Parts};
use stormless_core::{
    config::{
        file::values::{Count, Header, Limit, Listen, MethodName, Size, Wait, Whole},
        network::Network,
    },
    http::wire,
};
use stormless_guard::{
    Guard, GuardBuilder, RetryingHop, scope,
    scope::Scope,
    store::{PostgresStore, Store},
};
use stormless_sidecar::guard::{GuardedService, Options, StoreName};
use url::Url;

use crate::{
    args::NetworkArgs,
    exit::{Exit, Usage},
    log::LogArgs,
    serving::ServingArgs,
};

#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  stormless guard --upstream http://127.0.0.1:8080
  curl -H 'Authorization: Bearer t' -H 'Idempotency-Key: order-17' -d sku=A1 \\
      http://127.0.0.1:7500/orders

  STORMLESS_STORE=postgres://guard@db.example/keys \\
      stormless guard --upstream http://127.0.0.1:8080 \\
      --listen 0.0.0.0:7500 --scope-header X-Account-Id")]
pub struct Args {
    /// The service to guard
    #[arg(long, value_name = "URL", required_unless_present = "print_schema")]
    upstream: Option<String>,
    /// Where to serve it
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:7500")]
    listen: Listen,
    /// sqlite:PATH, postgres://..., redis://... or memory [default, on loopback only:
    /// sqlite:stormless-keys.db]
    #[arg(long, value_name = "STORE", env = "STORMLESS_STORE", hide_env_values = true)]
    store: Option<String>,
    /// How long to keep trying a store that is down at start, before exiting [default: no limit]
    #[arg(long, value_name = "DURATION")]
    store_wait: Option<Wait>,
    /// With off, each keyed write gets a new connection, so that a graceful restart of the service
    /// does not leave its key unknown
    #[arg(long, value_name = "SWITCH", default_value = "on")]
    service_keepalive: Switch,
    /// Print the SQL that makes the PostgreSQL tables, and exit
    #[arg(long)]
    print_schema: bool,
    #[command(flatten)]
    scope: ScopeArgs,
    #[command(flatten)]
    contract: ContractArgs,
    #[command(flatten)]
    network: NetworkArgs,
    #[command(flatten)]
    serving: ServingArgs,
    #[command(flatten)]
    log: LogArgs,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Who owns a key")]
struct ScopeArgs {
    /// The header with the caller's stable identity, which a trusted gateway sets
    #[arg(long, value_name = "NAME", conflicts_with_all = ["credential_headers", "credential_cookie", "anonymous"])]
    scope_header: Option<Header>,
    /// Without --scope-header, a key is bound to the values of these headers
    #[arg(
        long,
        value_name = "NAMES",
        value_delimiter = ',',
        default_value = "Authorization,Cookie,X-Api-Key"
    )]
    credential_headers: Vec<Header>,
    /// Of a request's cookies, bind a key only to the one with this name
    #[arg(long, value_name = "NAME", value_parser = parse_cookie_name)]
    credential_cookie: Option<String>,
    /// Accept keys from callers with no credentials, who then share one scope
    #[arg(long)]
    anonymous: bool,
}

/// The defaults are the library's.
#[derive(clap::Args)]
#[command(next_help_heading = "Keys and runs")]
struct ContractArgs {
    /// Return 400 if a request with one of --methods has no key
    #[arg(long)]
    require_key: bool,
    /// The methods whose keys are honoured [default: POST,PATCH]
    #[arg(long, value_name = "METHODS", value_delimiter = ',')]
    methods: Option<Vec<MethodName>>,
    /// The header that carries the key [default: Idempotency-Key]
    #[arg(long, value_name = "NAME")]
    key_header: Option<Header>,
    /// The statuses that the service sends only before doing anything; with no value, none
    /// [default: 401,403,429]
    #[arg(
        long,
        value_name = "STATUSES",
        value_delimiter = ',',
        num_args = 0..=1,
        value_parser = parse_releasing_status
    )]
    release_on: Option<Vec<u16>>,
    /// A balancer or mesh on this side of the guard may send a request more than once, so one copy's
    /// refusal proves nothing; with no value, both
    #[arg(long, value_name = "SIDE", num_args = 0..=1, default_missing_value = "both")]
    retrying_hop: Option<Side>,
    /// How long a response is replayed [default: 24h]
    #[arg(long, value_name = "DURATION")]
    retention: Option<Limit>,
    /// How long a key stays running after its guard dies, before it becomes unknown [default: 30s]
    #[arg(long, value_name = "DURATION")]
    lease: Option<Limit>,
    /// How long the service may take; then the key is unknown [default: 5m]
    #[arg(long, value_name = "DURATION")]
    run_timeout: Option<Limit>,
    /// How long a keyed request's body may take to arrive [default: 60s]
    #[arg(long, value_name = "DURATION")]
    upload_timeout: Option<Limit>,
    /// The largest body of a keyed request [default: 10MiB]
    #[arg(long, value_name = "SIZE")]
    max_body: Option<Size>,
    /// The largest body of a response that is stored [default: 1MiB]
    #[arg(long, value_name = "SIZE")]
    max_stored_body: Option<Size>,
    /// The bytes of keyed requests and their responses that may be held at once [default: 256MiB]
    #[arg(long, value_name = "SIZE")]
    max_buffered: Option<Size>,
    /// Run at most this many requests at once, keyed or not [default: no limit]
    #[arg(long, value_name = "N")]
    max_in_flight: Option<Count>,
    /// How many more may wait in the queue [default: 1024]
    #[arg(long, value_name = "N", requires = "max_in_flight")]
    max_queued: Option<Whole>,
    /// Let pages of this origin read the guard's own responses and headers; repeat it for more
    #[arg(long, value_name = "ORIGIN", value_parser = parse_origin)]
    cors_origin: Vec<HeaderValue>,
    /// Pass a keyed request's Accept-Encoding on unchanged, for a service that checks a signature
    #[arg(long)]
    keep_accept_encoding: bool,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Switch {
    On,
    Off,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Side {
    /// Between the callers and the guard
    Front,
    /// Between the guard and the service
    Behind,
    /// On both sides
    Both,
}

impl Side {
    fn hop(&self) -> RetryingHop {
        match self {
            Self::Front => RetryingHop::Front,
            Self::Behind => RetryingHop::Behind,
            Self::Both => RetryingHop::Both,
        }
    }
}

fn parse_releasing_status(text: &str) -> Result<u16, &'static str> {
    let status = text.trim().parse().ok().filter(|status| matches!(status, 307 | 308 | 400..600));
    status.ok_or("expected an HTTP status from 400 to 599, 307 or 308")
}

fn parse_cookie_name(text: &str) -> Result<String, &'static str> {
    // A cookie's name is a token, as a header's is, but its letter case counts.
    match text.trim().parse::<HeaderName>() {
        Ok(_) => Ok(text.trim().to_owned()),
        Err(_) => Err("expected a cookie's name, without `=` or its value"),
    }
}

/// The origin as a browser writes it, or `*`.
fn parse_origin(text: &str) -> Result<HeaderValue, &'static str> {
    let origin = match text.trim() {
        "*" => Some("*".to_owned()),
        text => Url::parse(text).ok().and_then(|url| {
            let origin = url.origin().ascii_serialization();
            (url.as_str() == format!("{origin}/") && !origin.contains('*')).then_some(origin)
        }),
    };
    origin
        .and_then(|origin| origin.try_into().ok())
        .ok_or("expected an origin such as https://shop.example, with no path or wildcard, or *")
}

impl ScopeArgs {
    fn builder(&self, store: impl Store) -> GuardBuilder {
        if let Some(Header(name)) = &self.scope_header {
            let advice =
                format!("a keyed request needs one `{name}` header, which --scope-header names");
            return Guard::builder(store, scope::header(name.clone())).scope_advice(advice);
        }
        let names: Vec<HeaderName> =
            self.credential_headers.iter().map(|name| name.0.clone()).collect();
        let mut needed: Vec<_> = names.iter().map(HeaderName::to_string).collect();
        if let Some(cookie) = &self.credential_cookie {
            needed.retain(|name| name != "cookie");
            needed.push(format!("cookie with `{cookie}`"));
        }
        let advice = format!(
            "a keyed request needs one of these headers: {}; or start the guard with --scope-header, --credential-headers or --anonymous",
            needed.join(", ")
        );
        let builder = match self.credential_cookie.clone() {
            Some(cookie) => self.or_anonymous(store, scope::credentials_with_cookie(names, cookie)),
            None => self.or_anonymous(store, scope::credentials(names)),
        };
        builder.scope_advice(advice)
    }

    fn or_anonymous(
        &self,
        store: impl Store,
        credentials: impl Fn(&Parts) -> Option<Scope> + Send + Sync + 'static,
    ) -> GuardBuilder {
        let anonymous = self.anonymous.then(Scope::anonymous);
        Guard::builder(store, move |head: &Parts| credentials(head).or_else(|| anonymous.clone()))
    }
}

impl ContractArgs {
    fn check(&self) -> Result<(), Usage> {
        match &self.key_header {
            Some(Header(name)) if !wire::can_carry_key(name) => {
                Err(Usage::of("--key-header", "this header is changed or dropped on the way"))
            }
            _ => Ok(()),
        }
    }

    fn apply(&self, mut guard: GuardBuilder) -> GuardBuilder {
        // Each flag has the name of the builder's setter.
        macro_rules! copy_flags {
            ($($flag:ident),* => $convert:expr) => {$(
                if let Some(value) = &self.$flag {
                    guard = guard.$flag($convert(value));
                }
            )*};
        }
        copy_flags!(retention, lease, run_timeout, upload_timeout => |limit: &Limit| limit.0);
        copy_flags!(max_body, max_stored_body, max_buffered => |size: &Size| size.0);
        copy_flags!(max_in_flight => |count: &Count| count.0);
        copy_flags!(max_queued => |count: &Whole| count.0);
        copy_flags!(key_header => |name: &Header| name.0.clone());
        copy_flags!(methods => |methods: &[MethodName]| methods.iter().map(|method| method.0.clone()).collect::<Vec<_>>());
        copy_flags!(release_on => <[u16]>::to_vec);
        copy_flags!(retrying_hop => Side::hop);
        let guard = self.cors_origin.iter().cloned().fold(guard, GuardBuilder::cors_origin);
        guard.require_key(self.require_key).keep_accept_encoding(self.keep_accept_encoding)
    }
}

pub fn run(args: Args) -> Result<Exit, Usage> {
    let (Some(url), false) = (&args.upstream, args.print_schema) else {
        return Ok(Exit::after_output(
            std::io::stdout().write_all(PostgresStore::SCHEMA.as_bytes()),
        ));
    };
    let key_header =
        args.contract.key_header.as_ref().map_or(wire::IDEMPOTENCY_KEY, |name| name.0.clone());
    let options = Options {
        listen: args.listen.0,
        service: GuardedService {
            url: url.parse().map_err(|error| Usage::of("--upstream", error))?,
            network: args.network.over(Network::default()),
            has_retrying_hop: matches!(args.contract.retrying_hop, Some(Side::Behind | Side::Both)),
            new_connection_for: (args.service_keepalive == Switch::Off).then_some(key_header),
        },
        store: StoreName::new(args.store.as_deref(), args.listen.0)
            .map_err(|problem| Usage::of("--store", problem))?,
        store_wait: args.store_wait.as_ref().map(|wait| wait.0),
    };
    args.contract.check()?;
    let _log = args.log.start_for_sidecar();
    crate::block_on(args.serving.threads(), async {
        let build = |store| args.contract.apply(args.scope.builder(store)).build();
        stormless_sidecar::guard::run(args.serving.serving(), options, build).await?;
        Ok(Exit::Success)
    })
}
