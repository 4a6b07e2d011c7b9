//! Finds the contract that a request falls under.

mod guard_route;
pub mod path;
mod templates;
mod upstream;

use std::{
    borrow::Cow,
    cmp::{Ordering, Reverse},
    collections::BTreeSet,
    net::{IpAddr, SocketAddr},
    sync::Arc,
};

use http::{Method, Uri, uri::Scheme};

pub use self::{
    guard_route::GuardRoute,
    templates::{Reading, Templates},
    upstream::{Contract, ResolvedUpstream},
};
use crate::{
    Config, ConfigError, Endpoint, Safety, StatusCheck, Upstream,
    config::{
        policy::StatusSet,
        rule::Rules,
        url::{BaseUrl, default_port},
    },
};

/// What logs and metrics call an upstream or an endpoint that the configuration does not list.
pub const UNLISTED: &str = "unlisted";

/// A configuration, checked and made ready for matching.
#[derive(Debug)]
pub struct Routes {
    upstreams: Vec<Arc<ResolvedUpstream>>,
    unlisted: Arc<ResolvedUpstream>,
    /// Whether loosening changes no base path or template, so that a plain path has one reading.
    are_all_plain: bool,
}

/// Where a request goes.
#[derive(Clone, Copy, Debug)]
pub struct Target<'a> {
    /// Absent where the connection, not the request, decides the host.
    pub origin: Option<Origin<'a>>,
    /// The place of the upstream that the request was meant for, if that is known. It supplies a
    /// missing origin, and wins over another upstream with the same URL.
    pub home: Option<usize>,
    /// The whole path, with the upstream's base path.
    pub path: &'a str,
}

/// A scheme, host and port.
#[derive(Clone, Copy, Debug, Hash)]
#[allow(missing_docs)]
pub struct Origin<'a> {
    pub tls: bool,
    pub host: &'a str,
    pub port: u16,
}

/// What applies to one request.
#[derive(Clone, Copy, Debug)]
pub struct Route<'a> {
    /// Its upstream.
    pub upstream: &'a Arc<ResolvedUpstream>,
    /// Its endpoint.
    pub contract: &'a Arc<Contract>,
    /// Its safety, which is stricter than the contract's where the path is ambiguous.
    pub safety: Safety,
    /// The statuses that prove that nothing changed.
    pub not_applied: StatusSet,
    /// Whether the claims of its response rules count. They do not where the path is ambiguous.
    pub trusts_rules: bool,
    /// Where a doubtful write can be looked up, unless the path is ambiguous.
    pub status_check: Option<&'a StatusCheck>,
}

impl Routes {
    /// Checks `config` and resolves its layers.
    ///
    /// # Errors
    ///
    /// A bad URL or path, two upstreams with one name, or endpoints that clash.
    pub fn new(config: &Config) -> Result<Self, ConfigError> {
        let mut upstreams: Vec<ResolvedUpstream> = Vec::new();
        let mut names = BTreeSet::new();
        for (index, stated) in config.upstreams.iter().enumerate() {
            if !names.insert(&stated.name) {
                let message =
                    format!("two upstreams are named `{}`; give each its own `name`", stated.name);
                return Err(ConfigError::new(message).at(stated.span.clone()));
            }
            upstreams.push(ResolvedUpstream::new(Some(index), stated, config)?);
        }
        // Two upstreams with one URL are reached through the same hops.
        let behind_hops: Vec<BaseUrl> = upstreams
            .iter()
            .filter(|upstream| upstream.retrying_hop)
            .filter_map(|upstream| upstream.url.clone())
            .collect();
        for upstream in &mut upstreams {
            upstream.retrying_hop |=
                upstream.url.as_ref().is_some_and(|url| behind_hops.contains(url));
        }
        let are_all_plain = upstreams.iter().all(|upstream| upstream.is_plain);
        let defaults = Upstream::named(UNLISTED);
        let unlisted = config.unlisted.as_deref().unwrap_or(&defaults);
        Ok(Self {
            are_all_plain,
            upstreams: upstreams.into_iter().map(Arc::new).collect(),
            unlisted: Arc::new(ResolvedUpstream::new(None, unlisted, config)?),
        })
    }

    /// The listed upstreams, in their order.
    pub fn upstreams(&self) -> &[Arc<ResolvedUpstream>] {
        &self.upstreams
    }

    /// The upstream that stands for every origin that is not listed.
    pub fn unlisted(&self) -> &Arc<ResolvedUpstream> {
        &self.unlisted
    }

    /// The upstream called `name`, or else the one that stands for all others.
    #[inline]
    pub fn upstream_named(&self, name: &str) -> &Arc<ResolvedUpstream> {
        self.upstreams.iter().find(|upstream| *upstream.name == *name).unwrap_or(&self.unlisted)
    }

    /// The upstream called `name`.
    ///
    /// # Errors
    ///
    /// If there is none.
    pub fn listed_upstream(&self, name: &str) -> Result<&Arc<ResolvedUpstream>, ConfigError> {
        Some(self.upstream_named(name)).filter(|upstream| upstream.index.is_some()).ok_or_else(
            || ConfigError::new(format!("the configuration has no upstream named `{name}`")),
        )
    }

    /// What applies to a request. With neither origin nor home, it is taken to be meant for the
    /// only upstream, if there is just one.
    pub fn route(&self, method: &Method, target: Target<'_>) -> Route<'_> {
        let home = target.home.or((self.upstreams.len() == 1).then_some(0));
        let origin =
            target.origin.or_else(|| Some(Origin::of(self.upstreams.get(home?)?.url.as_ref()?)));
        let read = |reading, path: &str| {
            let reached = self.upstreams.iter().filter(|upstream| match origin {
                _ if target.origin.is_none() && upstream.index == home => true,
                Some(origin) => upstream.has_origin(origin),
                None => false,
            });
            let below = reached.filter_map(|upstream| {
                Some((upstream, path::below(path, upstream.base(reading))?))
            });
            let rank = |upstream: &ResolvedUpstream| {
                (Reverse(upstream.base(reading).len()), upstream.index != home)
            };
            let found = below.map(|(upstream, rest)| upstream.lookup(reading, method, rest));
            let best =
                found.reduce(|best, other| match rank(other.upstream).cmp(&rank(best.upstream)) {
                    Ordering::Less => other,
                    Ordering::Greater => best,
                    Ordering::Equal => best.or_same_url(other),
                });
            best.unwrap_or_else(|| self.unlisted.method_route(method))
        };
        if (self.are_all_plain && path::is_plain(target.path)) || self.upstreams.is_empty() {
            return read(Reading::Exact, target.path);
        }
        Route::strictest(target.path, read)
    }
}

/// For each of one upstream's `endpoints`, why it cannot stand beside those before it, if it cannot.
/// Each reason is a phrase that follows the endpoint's name.
pub fn refusals(endpoints: &[Endpoint]) -> Vec<Option<String>> {
    let upstream = ResolvedUpstream::new(None, &Upstream::named(UNLISTED), &Config::new());
    upstream
        .map(|mut upstream| endpoints.iter().map(|endpoint| upstream.add(endpoint).err()).collect())
        .unwrap_or_default()
}

impl<'a> Origin<'a> {
    /// The origin of `url`.
    pub fn of(url: &'a BaseUrl) -> Self {
        Self { tls: url.is_tls(), host: url.host(), port: url.port() }
    }

    /// The origin of `uri`, if it has a host.
    pub fn of_uri(uri: &'a Uri) -> Option<Self> {
        let tls = uri.scheme() == Some(&Scheme::HTTPS);
        let authority = uri.authority()?;
        // Most have only a host, which spares the slow search for the other parts.
        if !authority
            .as_str()
            .bytes()
            .fold(false, |found, byte| found | matches!(byte, b':' | b'@'))
        {
            return Some(Self { tls, host: authority.as_str(), port: default_port(tls) });
        }
        Some(Self {
            tls,
            host: authority.host(),
            port: authority.port_u16().unwrap_or(default_port(tls)),
        })
    }

    /// Whether `other` is the same origin, in any spelling of its host.
    #[inline]
    pub fn is(self, other: Origin<'_>) -> bool {
        let is_same_host = || {
            self.host == other.host
                || self
                    .host
                    .trim_end_matches('.')
                    .eq_ignore_ascii_case(other.host.trim_end_matches('.'))
        };
        self.tls == other.tls && self.port == other.port && is_same_host()
    }

    /// Whether it names a sidecar on this machine that listens on `address`.
    pub fn is_at(self, address: SocketAddr) -> bool {
        let ip = address.ip().to_canonical();
        let is_host = match self.host.trim_matches(['[', ']']).parse::<IpAddr>() {
            Ok(named) => named == ip || (named.is_loopback() && ip.is_unspecified()),
            Err(_) => {
                self.host.eq_ignore_ascii_case("localhost")
                    && (ip.is_loopback() || ip.is_unspecified())
            }
        };
        is_host && !self.tls && self.port == address.port()
    }
}

impl<'a> Route<'a> {
    /// Its response rules.
    pub fn rules(self) -> Rules<'a> {
        Rules { list: &self.contract.rules, are_trusted: self.trusts_rules }
    }

    /// What holds for `path` in every way that a server may `read` it.
    fn strictest(path: &str, read: impl Fn(Reading, &str) -> Self) -> Self {
        let (exact, loosened) = (read(Reading::Exact, path), path::loosen(path));
        let both = exact.or_stricter(read(Reading::Loose, &loosened));
        if matches!(loosened, Cow::Borrowed(_)) {
            return both;
        }
        path::half_loosened(path)
            .iter()
            .fold(both, |route, path| route.or_stricter(read(Reading::Loose, path)))
    }

    /// Two upstreams with one URL speak of one server, so what either says of an endpoint counts.
    fn or_same_url(self, other: Self) -> Self {
        match (&self.contract.name, &other.contract.name) {
            (_, None) => self,
            (None, _) => other,
            _ => self.or_stricter(other),
        }
    }

    /// Only the server knows which of two readings of a path it follows. Where they reach
    /// different contracts, keep only what both promise.
    fn or_stricter(self, other: Self) -> Self {
        if Arc::ptr_eq(self.contract, other.contract) {
            return self;
        }
        let safety = match (self.safety, other.safety) {
            (Safety::Read, Safety::Read) => Safety::Read,
            (Safety::Read | Safety::Idempotent, Safety::Read | Safety::Idempotent) => {
                Safety::Idempotent
            }
            _ => Safety::Never,
        };
        let listed = if self.contract.name.is_some() || other.upstream.index.is_none() {
            self
        } else {
            other
        };
        Self {
            safety,
            not_applied: StatusSet::default(),
            trusts_rules: false,
            status_check: None,
            ..listed
        }
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use http::StatusCode;

    use super::*;
    use crate::{KeyTerms, Policy};

    fn routes() -> Routes {
        let secs = |secs| Policy::new().deadline(Duration::from_secs(secs));
        let orders = Upstream::new("orders", "https://shop.example/v1/")
            .policy(secs(8))
            .not_applied([429])
            .endpoint(Endpoint::new(Method::POST, "/orders").safety(Safety::Key).policy(secs(3)))
            .endpoint(Endpoint::new(Method::GET, "pay/{id}").safety(Safety::Never).not_applied([]))
            .endpoint(Endpoint::new(Method::POST, "/search/{*rest}").safety(Safety::Read));
        let shop = Upstream::new("shop", "https://shop.example");
        Routes::new(&Config::new().policy(secs(9)).upstream(shop).upstream(orders)).unwrap()
    }

    fn at<'a>(routes: &'a Routes, method: Method, host: &str, path: &str) -> Route<'a> {
        routes.route(
            &method,
            Target { origin: Some(Origin { tls: true, host, port: 443 }), home: None, path },
        )
    }

    #[test]
    fn a_request_gets_the_nearest_layer_of_the_longest_base() {
        let routes = routes();
        for (host, path, upstream, safety, deadline) in [
            ("Shop.example", "/v1/orders", "orders", Safety::Key, 3),
            ("shop.example", "/v1/other", "orders", Safety::Never, 8),
            ("shop.example", "/v1x/orders", "shop", Safety::Never, 9),
            ("else.example", "/v1/orders", UNLISTED, Safety::Never, 9),
            ("shop.example", "/v1/search/A%20b", "orders", Safety::Read, 8),
        ] {
            let route = at(&routes, Method::POST, host, path);
            let found =
                (&*route.upstream.name, route.safety, route.contract.policy.deadline.as_secs());
            assert_eq!(found, (upstream, safety, deadline), "{host}{path}");
        }
    }

    #[test]
    fn a_request_without_a_host_has_its_homes_origin() {
        let twin = |name| Upstream::new(name, "https://shop.example");
        let deeper = Upstream::new("deeper", "https://shop.example/v1");
        let config =
            Config::new().upstream(twin("first")).upstream(twin("second")).upstream(deeper);
        let routes = Routes::new(&config).unwrap();
        let upstream = |home, path| {
            &*routes.route(&Method::GET, Target { origin: None, home, path }).upstream.name
        };
        assert_eq!(
            [upstream(Some(1), "/a"), upstream(Some(1), "/v1/a"), upstream(None, "/a")],
            ["second", "deeper", UNLISTED]
        );
    }

    #[test]
    fn of_two_upstreams_with_one_url_neither_hides_the_others_endpoints() {
        let twin = |name| Upstream::new(name, "https://shop.example");
        let post = |safety| Endpoint::new(Method::POST, "/p").safety(safety);
        let pop = Endpoint::new(Method::GET, "/pop").safety(Safety::Never);
        let second = twin("b").endpoint(post(Safety::Never)).endpoint(pop);
        let config =
            Config::new().upstream(twin("a").endpoint(post(Safety::Idempotent))).upstream(second);
        let routes = Routes::new(&config).unwrap();
        for (method, path) in [(Method::POST, "/p"), (Method::GET, "/pop")] {
            assert_eq!(at(&routes, method, "shop.example", path).safety, Safety::Never);
        }
    }

    #[test]
    fn another_spelling_never_gets_a_laxer_safety() {
        let routes = routes();
        for (method, path) in [
            (Method::GET, "/v1/pay/1"),
            (Method::HEAD, "/v1/pay/1"),
            (Method::GET, "/v1/pay/1/"),
            (Method::GET, "/v1//%70ay/1"),
            (Method::GET, "/V1/Pay/1"),
            (Method::GET, "/v1/pay/a%2Fb/"),
            (Method::GET, "/v1/x/../Pay/a%5Cb"),
            (Method::GET, "/v1//pay/.."),
            (Method::GET, "/v1/Pay/;a"),
            (Method::GET, "/x/../v1/pay/1"),
            (Method::POST, "/v1/search/../refunds"),
            (Method::POST, "/v1/search/..%2F..%2Frefunds"),
            (Method::POST, "/v1/orders/"),
        ] {
            let route = at(&routes, method, "shop.example", path);
            assert_eq!(route.safety, Safety::Never, "{path}");
            assert!(!route.not_applied.contains(StatusCode::TOO_MANY_REQUESTS), "{path}");
        }
    }

    #[test]
    fn a_key_cannot_travel_in_a_header_that_changes_on_the_way() {
        for header in ["stormless-attempt-id", "connection", "grpc-timeout", "host"] {
            let endpoint = Endpoint::new(Method::POST, "/")
                .key(KeyTerms::new().header(header.parse().unwrap()));
            assert!(
                Routes::new(&Config::new().upstream(Upstream::named("a").endpoint(endpoint)))
                    .is_err()
            );
        }
    }

    #[test]
    fn endpoints_that_clash_or_cannot_match_are_refused() {
        let refusal = |second| {
            let upstream = Upstream::named("a")
                .endpoint(Endpoint::new(Method::GET, "/a/{id}"))
                .endpoint(Endpoint::new(Method::GET, second));
            Routes::new(&Config::new().upstream(upstream)).unwrap_err().to_string()
        };
        assert!(refusal("/a/{name}").contains("clashes with `/a/{id}`"));
        assert!(refusal("/a/{id}/").contains("clashes"));
        assert!(refusal("/b/{id").contains("bad template"));
        assert!(refusal("/b/:id").contains("{name}"));
        assert!(!refusal("/b?token=hunter2").contains("hunter2"));
    }
}
