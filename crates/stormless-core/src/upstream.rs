//! A service that calls go to.

use std::{fmt, net::SocketAddr, ops::Range, path::PathBuf, str::FromStr, time::Duration};

use http::{
    HeaderName, Uri,
    uri::{Authority, Scheme},
};

use crate::{
    Breaker, Budget, ConfigError, Endpoint, InFlightLimit, KeyTerms, Policy, SharedPause,
    config_error::one_of, dialect::Dialect, policy::StatusSet, storm,
};

/// A service that calls go to: its endpoints' contracts, and the storm control that they share.
#[derive(Clone, Debug)]
#[must_use]
pub struct Upstream {
    pub(crate) name: String,
    pub(crate) url: Option<Result<BaseUrl, ConfigError>>,
    /// Layers, the lowest first.
    pub(crate) policies: Vec<Policy>,
    /// What it says counts wherever this upstream says nothing.
    pub(crate) preset: Option<Box<Upstream>>,
    pub(crate) not_applied: Option<StatusSet>,
    pub(crate) retrying_hop: bool,
    pub(crate) key: KeyTerms,
    pub(crate) dialect: Dialect,
    pub(crate) shared_pause: Option<SharedPause>,
    /// But for its shared pause.
    pub(crate) storm: storm::Settings,
    pub(crate) credential_headers: Vec<HeaderName>,
    pub(crate) endpoints: Vec<Endpoint>,
    pub(crate) network: Network,
    /// Where the file declares it.
    pub(crate) span: Option<Range<usize>>,
}

impl Upstream {
    /// The service at `url`, which may have a base path. `name` stands for it in logs and metrics.
    /// A bad URL is reported when the engine is built.
    pub fn new(name: impl Into<String>, url: &str) -> Self {
        Self { url: Some(url.parse()), ..Self::named(name) }
    }

    /// A service with no URL, for calls that are not made over HTTP by stormless itself.
    pub fn named(name: impl Into<String>) -> Self {
        Self {
            name: name.into(),
            url: None,
            policies: Vec::new(),
            preset: None,
            not_applied: None,
            retrying_hop: false,
            key: KeyTerms::new(),
            dialect: Dialect::default(),
            shared_pause: None,
            storm: storm::Settings::default(),
            credential_headers: Vec::new(),
            endpoints: Vec::new(),
            network: Network::default(),
            span: None,
        }
    }

    /// Adds an endpoint. Requests that match none get their safety from their method.
    pub fn endpoint(mut self, endpoint: Endpoint) -> Self {
        self.endpoints.push(endpoint);
        self
    }

    /// Adds a layer over the configuration's policy. Layers stack: a second call keeps what the first
    /// stated, unless it states that too. [`Endpoint::policy`] differs in this.
    pub fn policy(mut self, policy: Policy) -> Self {
        self.policies.push(policy);
        self
    }

    /// The statuses, 400 to 599, that all its endpoints send only before doing anything.
    pub fn not_applied(self, statuses: impl IntoIterator<Item = u16>) -> Self {
        Self { not_applied: Some(statuses.into_iter().collect()), ..self }
    }

    /// Declares that a balancer, gateway or service mesh on the way may send one request more than
    /// once. Default: none does.
    ///
    /// A response is then that of one copy, and another copy may have been applied. So no refusal
    /// of a write counts as proof: not `Stormless-Not-Applied`, [`not_applied`](Self::not_applied),
    /// a 4xx or a redirect. A success, a replay, a status check and a failure to connect still do.
    pub fn retrying_hop(self, may_resend: bool) -> Self {
        Self { retrying_hop: may_resend, ..self }
    }

    /// How its endpoints take keys, wherever their own terms say nothing. This makes none of them
    /// safe to repeat.
    pub fn key(self, key: KeyTerms) -> Self {
        Self { key, ..self }
    }

    /// A header of its own that means what `X-Should-Retry` does. The proxy sets it too.
    pub fn should_retry_header(mut self, name: HeaderName) -> Self {
        self.dialect.should_retry_header = Some(name);
        self
    }

    /// The statuses that stand for a 429 when they come with a hint, and only then.
    pub fn throttled_on(mut self, statuses: impl IntoIterator<Item = u16>) -> Self {
        self.dialect.throttled_on = Some(statuses.into_iter().collect());
        self
    }

    /// The wait that a 429 with no hint asks for. Default: none but the backoff.
    pub fn throttle_wait(mut self, wait: Duration) -> Self {
        self.dialect.throttle_wait = Some(wait);
        self
    }

    /// Replaces the default retry budget.
    pub fn budget(mut self, budget: Budget) -> Self {
        self.storm.budget = budget;
        self
    }

    /// Says which other calls the hint on a 429 holds back. Default: [`SharedPause::Endpoint`].
    pub fn shared_pause(mut self, sharing: SharedPause) -> Self {
        self.shared_pause = Some(sharing);
        self
    }

    /// Turns a circuit breaker on.
    pub fn breaker(mut self, breaker: Breaker) -> Self {
        self.storm.breaker = Some(breaker);
        self
    }

    /// Turns a limit on the attempts in flight on.
    pub fn in_flight_limit(mut self, limit: InFlightLimit) -> Self {
        self.storm.in_flight = Some(limit);
        self
    }

    /// Names one more request header that tells callers apart, beside `Authorization`, `Cookie`,
    /// `X-Api-Key`, `Api-Key` and `X-Goog-Api-Key`.
    pub fn credential_header(mut self, name: HeaderName) -> Self {
        self.credential_headers.push(name);
        self
    }

    #[doc(hidden)]
    pub fn name(&self) -> &str {
        &self.name
    }

    #[doc(hidden)]
    pub fn base_url(&self) -> Option<&BaseUrl> {
        self.url.as_ref()?.as_ref().ok()
    }

    /// The method and the path of each endpoint.
    #[doc(hidden)]
    pub fn operations(&self) -> impl Iterator<Item = (&http::Method, &str)> {
        self.endpoints.iter().map(|endpoint| (&endpoint.method, endpoint.path.as_str()))
    }

    #[doc(hidden)]
    pub fn network(&self) -> &Network {
        &self.network
    }
}

/// What only the `stormless` command needs to know about an upstream, as it makes the connections.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Network {
    /// Where the proxy serves it.
    pub listen: Option<SocketAddr>,
    /// The HTTP version to speak to it.
    pub protocol: Option<Protocol>,
    /// The certificates to trust in place of the system's.
    pub ca_file: Option<PathBuf>,
    /// The certificate chain to present.
    pub client_cert: Option<PathBuf>,
    /// That certificate's key, if it is not in the same file.
    pub client_key: Option<PathBuf>,
}

/// The HTTP version to speak to an upstream.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Protocol {
    /// HTTP/2 if the TLS handshake offers it, and otherwise HTTP/1.1.
    #[default]
    Auto,
    /// Always HTTP/1.1.
    Http1,
    /// Always HTTP/2, in cleartext too.
    Http2,
}

impl FromStr for Protocol {
    type Err = ConfigError;

    fn from_str(text: &str) -> Result<Self, ConfigError> {
        one_of(text, &[Self::Auto, Self::Http1, Self::Http2], |protocol| match protocol {
            Self::Auto => "auto",
            Self::Http1 => "http1",
            Self::Http2 => "http2",
        })
    }
}

/// Reads an address to listen on. A bare port, `:port` and `localhost:port` mean loopback.
///
/// # Errors
///
/// If the text is none of those, nor an IP address with a port.
pub fn parse_listen(text: &str) -> Result<SocketAddr, ConfigError> {
    let text = text.trim();
    let port = text.trim_start_matches("localhost").trim_start_matches(':');
    port.parse()
        .map(|port| SocketAddr::from(([127, 0, 0, 1], port)))
        .or_else(|_| text.parse())
        .map_err(|_| ConfigError::new("expected an address and a port, as in \"127.0.0.1:7400\""))
}

/// An upstream's URL. `Display` and `Debug` leave out the user and password.
#[derive(Clone, PartialEq, Eq)]
pub struct BaseUrl {
    scheme: Scheme,
    authority: Authority,
    /// Parts of `authority`, which would parse itself again for each request.
    host: Box<str>,
    port: u16,
    path: String,
    userinfo: Option<String>,
}

impl BaseUrl {
    /// `http` or `https`.
    pub fn scheme(&self) -> &Scheme {
        &self.scheme
    }

    /// Whether the scheme is `https`.
    pub fn is_tls(&self) -> bool {
        self.scheme == Scheme::HTTPS
    }

    /// The host, and the port unless it is the scheme's default.
    pub fn authority(&self) -> &Authority {
        &self.authority
    }

    /// The port, given or implied.
    pub fn port(&self) -> u16 {
        self.port
    }

    /// The host alone.
    pub fn host(&self) -> &str {
        &self.host
    }

    /// The base path: empty, or with a slash at its start and none at its end.
    pub fn path(&self) -> &str {
        &self.path
    }

    /// The `user:password` part, still percent-encoded.
    pub fn userinfo(&self) -> Option<&str> {
        self.userinfo.as_deref()
    }
}

/// The port that a URL means when it names none.
pub const fn default_port(tls: bool) -> u16 {
    if tls { 443 } else { 80 }
}

impl FromStr for BaseUrl {
    type Err = ConfigError;

    fn from_str(text: &str) -> Result<Self, ConfigError> {
        let invalid = || {
            ConfigError::new(
                "the URL is not valid; expected one like \"https://orders.example/v1\"",
            )
        };
        let text = text.trim();
        let scheme = match text
            .split_once("://")
            .map(|(scheme, _)| scheme.to_ascii_lowercase())
            .as_deref()
        {
            Some("http") => Scheme::HTTP,
            Some("https") => Scheme::HTTPS,
            _ => return Err(ConfigError::new("the URL must start with http:// or https://")),
        };
        if text.contains(['?', '#']) {
            return Err(ConfigError::new("an upstream's URL cannot have a query or a fragment"));
        }
        let uri: Uri = text.parse().map_err(|_| invalid())?;
        let whole = uri.authority().ok_or_else(invalid)?;
        let (userinfo, address) = match whole.as_str().rsplit_once('@') {
            Some((userinfo, address)) => (Some(userinfo.to_owned()), address),
            None => (None, whole.as_str()),
        };
        let host = whole.host().to_ascii_lowercase();
        let port = match address.get(host.len()..).ok_or_else(invalid)? {
            "" => None,
            port => Some(
                port.strip_prefix(':')
                    .and_then(|digits| digits.parse::<u16>().ok())
                    .filter(|port| *port > 0)
                    .ok_or_else(|| ConfigError::new("the URL's port must be from 1 to 65535"))?,
            ),
        };
        if host.is_empty() {
            return Err(invalid());
        }
        let authority = match port.filter(|port| *port != default_port(scheme == Scheme::HTTPS)) {
            Some(port) => format!("{host}:{port}"),
            None => host.clone(),
        };
        Ok(Self {
            host: host.into(),
            port: port.unwrap_or(default_port(scheme == Scheme::HTTPS)),
            scheme,
            authority: authority.parse().map_err(|_| invalid())?,
            path: uri.path().trim_end_matches('/').to_owned(),
            userinfo,
        })
    }
}

impl fmt::Display for BaseUrl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}://{}{}", self.scheme, self.authority, self.path)
    }
}

impl fmt::Debug for BaseUrl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn urls_are_read_in_one_spelling_and_shown_without_credentials() {
        for (text, shown) in [
            (" HTTPS://Orders.Example:443/v1// ", "https://orders.example/v1"),
            ("http://ann:hunter2@[::1]:8080/", "http://[::1]:8080"),
        ] {
            assert_eq!(format!("{:?}", text.parse::<BaseUrl>().unwrap()), shown);
        }
    }

    #[test]
    fn bad_urls_are_refused_without_being_repeated() {
        for text in [
            "hunter2.example",
            "ftp://hunter2.example",
            "http://",
            "http://:80",
            "http://a:hunter2",
            "http://a:99999/hunter2",
            "http://a/?hunter2",
            "http://a b/hunter2",
        ] {
            let error = text.parse::<BaseUrl>().unwrap_err();
            assert!(!format!("{error} {error:?}").contains("hunter2"), "{text}");
        }
    }

    #[test]
    fn a_port_alone_means_loopback() {
        for text in ["7400", ":7400", "localhost:7400", "127.0.0.1:7400"] {
            assert_eq!(parse_listen(text).unwrap().to_string(), "127.0.0.1:7400");
        }
        assert!(parse_listen("orders.example:7400").is_err());
    }
}
