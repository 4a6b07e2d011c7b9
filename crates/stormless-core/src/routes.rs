//! Finds the contract that a request falls under.

use std::{cmp::Reverse, sync::Arc};

use http::{HeaderName, Method, header};
use matchit::{InsertError, Router};
use percent_encoding::{AsciiSet, CONTROLS, utf8_percent_encode};

use crate::{
    Config, ConfigError, Endpoint, KeyTerms, Safety, Upstream, path,
    policy::{Limits, StatusSet},
    storm,
    upstream::BaseUrl,
    wire,
};

const CREDENTIAL_HEADERS: [HeaderName; 5] = [
    header::AUTHORIZATION,
    header::COOKIE,
    HeaderName::from_static("x-api-key"),
    HeaderName::from_static("api-key"),
    HeaderName::from_static("x-goog-api-key"),
];

/// What logs and metrics call an upstream or an endpoint that the configuration does not list.
pub const UNLISTED: &str = "unlisted";

/// A configuration, checked and made ready for matching.
#[derive(Debug)]
pub struct Routes {
    sites: Vec<Site>,
    unlisted: Site,
}

/// One upstream's contracts.
#[derive(Debug)]
pub struct Site {
    /// Its place in the configuration. The site for all other origins has none.
    pub index: Option<usize>,
    /// Its name in logs and metrics.
    pub name: Arc<str>,
    /// Its storm control.
    pub storm: storm::Settings,
    /// The request headers that tell its callers apart.
    pub credential_headers: Vec<HeaderName>,
    /// Its URL, if it has one.
    pub url: Option<BaseUrl>,
    loose_base: String,
    methods: Vec<MethodRoutes>,
    contracts: Vec<Contract>,
    fallback: Contract,
}

#[derive(Debug)]
struct MethodRoutes {
    method: Method,
    exact: Router<usize>,
    loose: Router<usize>,
}

/// An endpoint with every layer applied.
#[derive(Debug)]
pub struct Contract {
    /// The method and the path's template, unless the endpoint is not listed.
    pub name: Option<Arc<str>>,
    /// How it takes keys.
    pub key: KeyTerms,
    /// Its policy.
    pub limits: Limits,
    /// What a person should do about an `unknown`.
    pub on_unknown: Option<Arc<str>>,
    safety: Option<Safety>,
    not_applied: StatusSet,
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
    pub site: &'a Site,
    /// Its endpoint.
    pub contract: &'a Contract,
    /// Its safety, which is stricter than the contract's where the path is ambiguous.
    pub safety: Safety,
    /// The statuses that prove that nothing changed.
    pub not_applied: StatusSet,
}

#[derive(Clone, Copy, PartialEq)]
enum Reading {
    Exact,
    Loose,
}

impl Routes {
    /// Checks `config` and resolves its layers.
    ///
    /// # Errors
    ///
    /// A bad URL or path, two upstreams with one name, or endpoints that clash.
    pub fn new(config: &Config) -> Result<Self, ConfigError> {
        let limits = config.policies.iter().fold(Limits::default(), |under, over| under.with(over));
        let mut sites: Vec<Site> = Vec::new();
        for (index, upstream) in config.upstreams.iter().enumerate() {
            if sites.iter().any(|site| *site.name == upstream.name) {
                let message = format!(
                    "two upstreams are named `{}`; give each its own `name`",
                    upstream.name
                );
                return Err(ConfigError::new(message).at(upstream.span.clone()));
            }
            sites.push(Site::new(Some(index), upstream, &limits)?);
        }
        Ok(Self { sites, unlisted: Site::new(None, &Upstream::named(UNLISTED), &limits)? })
    }

    /// The listed upstreams, in their order.
    pub fn sites(&self) -> &[Site] {
        &self.sites
    }

    /// The upstream called `name`, or else the one that stands for all others.
    pub fn site_named(&self, name: &str) -> &Site {
        self.sites.iter().find(|site| *site.name == *name).unwrap_or(&self.unlisted)
    }

    /// The upstream called `name`.
    ///
    /// # Errors
    ///
    /// If there is none.
    pub fn listed_site(&self, name: &str) -> Result<&Site, ConfigError> {
        Some(self.site_named(name)).filter(|site| site.index.is_some()).ok_or_else(|| {
            ConfigError::new(format!("the configuration has no upstream named `{name}`"))
        })
    }

    /// What applies to a request. With neither origin nor home, it is taken to be meant for the
    /// only upstream, if there is just one.
    pub fn route(&self, method: &Method, target: Target<'_>) -> Route<'_> {
        let home = target.home.or((self.sites.len() == 1).then_some(0));
        let origin =
            target.origin.or_else(|| Some(Origin::of(self.sites.get(home?)?.url.as_ref()?)));
        let read = |reading, path: &str| {
            let reached = self.sites.iter().filter(|site| match origin {
                _ if target.origin.is_none() && site.index == home => true,
                Some(origin) => site.has_origin(origin),
                None => false,
            });
            let below =
                reached.filter_map(|site| Some((site, path::below(path, site.base(reading))?)));
            match below
                .min_by_key(|(site, _)| (Reverse(site.base(reading).len()), site.index != home))
            {
                Some((site, rest)) => site.lookup(reading, method, rest),
                None => self.unlisted.unlisted_route(Safety::of_method(method)),
            }
        };
        if self.sites.is_empty() {
            return read(Reading::Exact, target.path);
        }
        read(Reading::Exact, target.path)
            .or_stricter(read(Reading::Loose, &path::loosen(target.path)))
    }
}

/// For each of one upstream's `endpoints`, why it cannot stand beside those before it, if it cannot.
/// Each reason is a phrase that follows the endpoint's name.
pub fn refusals(endpoints: &[Endpoint]) -> Vec<Option<String>> {
    let site = Site::new(None, &Upstream::named(UNLISTED), &Limits::default());
    site.map(|mut site| endpoints.iter().map(|endpoint| site.add(endpoint).err()).collect())
        .unwrap_or_default()
}

impl<'a> Origin<'a> {
    /// The origin of `url`.
    pub fn of(url: &'a BaseUrl) -> Self {
        Self { tls: url.is_tls(), host: url.authority().host(), port: url.port() }
    }
}

impl Route<'_> {
    /// Only the server knows which of two readings of a path it follows. Where they reach
    /// different contracts, keep only what both promise.
    fn or_stricter(self, other: Self) -> Self {
        if std::ptr::eq(self.contract, other.contract) {
            return self;
        }
        let safety = match (self.safety, other.safety) {
            (Safety::Read, Safety::Read) => Safety::Read,
            (Safety::Read | Safety::Idempotent, Safety::Read | Safety::Idempotent) => {
                Safety::Idempotent
            }
            _ => Safety::Never,
        };
        let listed =
            if self.contract.name.is_some() || other.site.index.is_none() { self } else { other };
        Self { safety, not_applied: StatusSet::default(), ..listed }
    }
}

impl Site {
    fn new(
        index: Option<usize>,
        upstream: &Upstream,
        limits: &Limits,
    ) -> Result<Self, ConfigError> {
        let url = upstream.url.clone().transpose().map_err(|error| {
            ConfigError::new(format!("upstream `{}`: {}", upstream.name, error.message))
        })?;
        if upstream.storm.breaker.is_some_and(|breaker| !breaker.is_valid()) {
            let message = format!(
                "upstream `{}`: a breaker's failure_rate must be above 0 and at most 1",
                upstream.name
            );
            return Err(ConfigError::new(message).at(upstream.span.clone()));
        }
        let base = url.as_ref().map_or("", BaseUrl::path);
        let mut site = Self {
            index,
            name: upstream.name.as_str().into(),
            storm: upstream.storm,
            credential_headers: [&CREDENTIAL_HEADERS[..], &upstream.credential_headers].concat(),
            loose_base: path::loosen(base).trim_end_matches('/').to_owned(),
            url,
            methods: Vec::new(),
            contracts: Vec::new(),
            fallback: Contract {
                name: None,
                key: KeyTerms::new(),
                limits: upstream.policies.iter().fold(*limits, |under, over| under.with(over)),
                on_unknown: None,
                safety: None,
                not_applied: upstream.not_applied,
            },
        };
        for endpoint in &upstream.endpoints {
            site.add(endpoint).map_err(|problem| {
                // The path is left out where it has a query, which may be a secret.
                let path = endpoint.path.split(['?', '#']).next().unwrap_or_default();
                let message = format!("endpoint `{} {path}` {problem}", endpoint.method);
                ConfigError::new(message).at(endpoint.span.clone())
            })?;
        }
        Ok(site)
    }

    fn add(&mut self, endpoint: &Endpoint) -> Result<(), String> {
        const UNWRITABLE: &AsciiSet = &CONTROLS.add(b' ');
        let path = endpoint.path.trim();
        if path.contains(['?', '#']) || path.contains("://") {
            return Err("must have only a path, below the upstream's URL, with no query".into());
        }
        if path.split('/').any(|part| part == "*" || part.starts_with(':')) {
            return Err(
                "must write a parameter as {name}, and the rest of a path as {*rest}".into()
            );
        }
        if !wire::can_carry_key(&endpoint.key.header) {
            return Err(format!(
                "cannot take its key in `{}`, which is changed or dropped on the way",
                endpoint.key.header
            ));
        }
        let path = format!("/{}", path.trim_start_matches('/'));
        let found = self.methods.iter().position(|routes| routes.method == endpoint.method);
        let position = found.unwrap_or_else(|| {
            let method = endpoint.method.clone();
            self.methods.push(MethodRoutes { method, exact: Router::new(), loose: Router::new() });
            self.methods.len() - 1
        });
        let (routes, index) = (&mut self.methods[position], self.contracts.len());
        routes
            .exact
            .insert(utf8_percent_encode(&path, UNWRITABLE).to_string(), index)
            .and_then(|()| routes.loose.insert(path::loosen(&path), index))
            .map_err(|error| match error {
                InsertError::Conflict { with } => {
                    format!("clashes with `{with}`: one request could match both")
                }
                _ => "has a bad template: use at most one {name} in a segment, and {*rest} only at the end".into(),
            })?;
        self.contracts.push(Contract {
            name: Some(format!("{} {path}", endpoint.method).into()),
            key: endpoint.key.clone(),
            limits: self.fallback.limits.with(&endpoint.policy),
            on_unknown: endpoint.on_unknown.as_deref().map(Into::into),
            safety: endpoint.safety,
            not_applied: endpoint.not_applied.unwrap_or(self.fallback.not_applied),
        });
        Ok(())
    }

    /// What applies to a request for `path`, which is below the upstream's URL.
    pub fn route(&self, method: &Method, path: &str) -> Route<'_> {
        self.lookup(Reading::Exact, method, path).or_stricter(self.lookup(
            Reading::Loose,
            method,
            &path::loosen(path),
        ))
    }

    /// What applies to an operation with no contract of its own.
    pub fn unlisted_route(&self, safety: Safety) -> Route<'_> {
        Route {
            site: self,
            contract: &self.fallback,
            safety,
            not_applied: self.fallback.not_applied,
        }
    }

    fn lookup(&self, reading: Reading, method: &Method, path: &str) -> Route<'_> {
        let find = |method: &Method| {
            let routes = self.methods.iter().find(|routes| routes.method == method)?;
            let router = if reading == Reading::Exact { &routes.exact } else { &routes.loose };
            self.contracts.get(*router.at(path).ok()?.value)
        };
        // Servers run the GET handler for HEAD, side effects included.
        let contract = find(method)
            .or_else(|| (method == Method::HEAD).then(|| find(&Method::GET))?)
            .unwrap_or(&self.fallback);
        let safety = contract.safety.unwrap_or_else(|| Safety::of_method(method));
        Route { site: self, contract, safety, not_applied: contract.not_applied }
    }

    fn base(&self, reading: Reading) -> &str {
        match reading {
            Reading::Exact => self.url.as_ref().map_or("", BaseUrl::path),
            Reading::Loose => &self.loose_base,
        }
    }

    fn has_origin(&self, origin: Origin<'_>) -> bool {
        self.url.as_ref().is_some_and(|url| {
            url.is_tls() == origin.tls
                && url.port() == origin.port
                && url
                    .authority()
                    .host()
                    .trim_end_matches('.')
                    .eq_ignore_ascii_case(origin.host.trim_end_matches('.'))
        })
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use http::StatusCode;

    use super::*;
    use crate::Policy;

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
        for (host, path, site, safety, deadline) in [
            ("Shop.example", "/v1/orders", "orders", Safety::Key, 3),
            ("shop.example", "/v1/other", "orders", Safety::Never, 8),
            ("shop.example", "/v1x/orders", "shop", Safety::Never, 9),
            ("else.example", "/v1/orders", UNLISTED, Safety::Never, 9),
            ("shop.example", "/v1/search/A%20b", "orders", Safety::Read, 8),
        ] {
            let route = at(&routes, Method::POST, host, path);
            let found = (&*route.site.name, route.safety, route.contract.limits.deadline.as_secs());
            assert_eq!(found, (site, safety, deadline), "{host}{path}");
        }
    }

    #[test]
    fn a_request_without_a_host_has_its_homes_origin() {
        let twin = |name| Upstream::new(name, "https://shop.example");
        let deeper = Upstream::new("deeper", "https://shop.example/v1");
        let config =
            Config::new().upstream(twin("first")).upstream(twin("second")).upstream(deeper);
        let routes = Routes::new(&config).unwrap();
        let site = |home, path| {
            &*routes.route(&Method::GET, Target { origin: None, home, path }).site.name
        };
        assert_eq!(
            [site(Some(1), "/a"), site(Some(1), "/v1/a"), site(None, "/a")],
            ["second", "deeper", UNLISTED]
        );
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
