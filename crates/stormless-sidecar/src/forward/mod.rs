//! Rewrites messages as a gateway must, on their way to one upstream and back.

mod hop;
mod tunnel;

use std::{borrow::Cow, fmt};

use http::{HeaderMap, HeaderValue, Method, Request, Response, StatusCode, Uri, Version, header};
use http_body::Body;
use stormless_core::{
    config::url::BaseUrl,
    http::wire,
    routing::{Origin, path},
};

pub use self::{hop::Relayed, tunnel::Tunnel};
use crate::{
    Problem,
    client::{SetupError, basic_auth, host_header},
    server::AbsoluteForm,
};

/// A request that has passed this many sidecars is going round in a circle.
const MAX_HOPS: usize = 8;

/// Rewrites requests for one upstream.
pub struct Gateway {
    url: BaseUrl,
    host: HeaderValue,
    keeps_host: bool,
    credentials: Option<HeaderValue>,
}

impl Gateway {
    /// A gateway to `url`.
    ///
    /// # Errors
    ///
    /// If the URL's host cannot stand in a header.
    pub fn new(url: &BaseUrl) -> Result<Self, SetupError> {
        Ok(Self {
            url: url.clone(),
            host: host_header(url)?,
            keeps_host: false,
            credentials: basic_auth(url),
        })
    }

    /// Passes the caller's `Host` on, for a service that the caller takes this sidecar to be.
    #[must_use]
    pub fn keeping_host(self) -> Self {
        Self { keeps_host: true, ..self }
    }

    /// The request that the upstream is to get. Its URI has only a path and a query: no host that
    /// the caller named decides where it goes.
    ///
    /// # Errors
    ///
    /// The response to a request that cannot be forwarded.
    pub fn request<B: Body>(
        &self,
        mut request: Request<B>,
    ) -> Result<(Request<Relayed<B>>, Option<Tunnel>), Problem> {
        check(&request)?;
        let tunnel = Tunnel::asked_for(&mut request);
        let (mut head, body) = request.into_parts();
        let host = if self.keeps_host { callers_host(&head.uri, &head.headers) } else { None };
        // The guard stands for its service under any name, so it has no URL to check.
        let base = match head.extensions.get::<AbsoluteForm>() {
            Some(form) if !self.keeps_host => self.base_for_url(&head.uri, *form)?,
            _ => self.url.path(),
        };
        head.uri = Self::target(base, head.uri)?;
        head.extensions.clear();
        let headers = &mut head.headers;
        let takes_trailers = wire::has_member(headers, &header::TE, "trailers");
        let body = hop::relay(headers, head.version, body);
        // The server answers `100 Continue` itself, when the body is first read.
        wire::take(headers, &header::EXPECT);
        headers.insert(header::HOST, host.unwrap_or_else(|| self.host.clone()));
        if takes_trailers {
            headers.insert(header::TE, HeaderValue::from_static("trailers"));
        }
        if tunnel.is_some() {
            tunnel::announce(headers);
        }
        if head.version == Version::HTTP_2 {
            join_cookies(headers);
        }
        if let Some(credentials) = &self.credentials {
            headers.entry(header::AUTHORIZATION).or_insert_with(|| credentials.clone());
        }
        Ok((Request::from_parts(head, body), tunnel))
    }

    /// Where it leads.
    pub fn url(&self) -> &BaseUrl {
        &self.url
    }

    /// Whether `request` has a URL of the upstream's own origin on its request line.
    pub fn has_real_url<B>(&self, request: &Request<B>) -> bool {
        Origin::of_uri(request.uri()).is_some_and(|origin| origin.is(Origin::of(&self.url)))
            && request.extensions().get::<AbsoluteForm>().is_some()
    }

    /// The path that the upstream gets for `request`.
    pub fn path_of<'a, B>(&self, request: &'a Request<B>) -> Cow<'a, str> {
        let uri = request.uri();
        match self.url.path() {
            base if base.is_empty() || self.has_real_url(request) => uri.path().into(),
            base => [base, uri.path()].concat().into(),
        }
    }

    /// The whole URL of a [`request`](Self::request) that has `target`.
    ///
    /// # Errors
    ///
    /// The response to a request whose target is no path.
    pub fn absolute(&self, target: &Uri) -> Result<Uri, Problem> {
        let mut parts = target.clone().into_parts();
        (parts.scheme, parts.authority) =
            (Some(self.url.scheme().clone()), Some(self.url.authority().clone()));
        Uri::from_parts(parts).map_err(|_| {
            Problem::bad_request(StatusCode::BAD_REQUEST, "the request's target must be a path")
        })
    }

    /// The base path to put before the path of `url`, which was on the request line.
    ///
    /// A client whose `HTTP_PROXY` names this proxy sends it the requests for every service. One for
    /// another service must not reach this upstream, least of all with its credentials.
    fn base_for_url(&self, url: &Uri, form: AbsoluteForm) -> Result<&str, Problem> {
        let origin = Origin::of_uri(url);
        let base = self.url.path();
        if origin.is_some_and(|origin| origin.is(Origin::of(&self.url))) {
            if path::below(url.path(), base).is_some_and(|rest| !path::climbs_out(rest)) {
                return Ok("");
            }
        } else if let (Some(origin), Some(local)) = (origin, form.local)
            && origin.is_at(local)
        {
            return Ok(base);
        }
        let title = "The URL is not one that this proxy serves";
        let detail = "this port serves one upstream, and is no forward proxy; use its address as your base URL, or run the proxy with --by-url";
        Err(Problem::new(StatusCode::MISDIRECTED_REQUEST, "misdirected", title)
            .with("detail", detail))
    }

    fn target(base: &str, uri: Uri) -> Result<Uri, Problem> {
        let refuse = |detail| Problem::bad_request(StatusCode::BAD_REQUEST, detail);
        let path = uri.path();
        if !path.starts_with('/') {
            return Err(refuse("the request's target must be a path"));
        }
        if base.is_empty() && uri.authority().is_none() {
            return Ok(uri);
        }
        if !base.is_empty() && path::climbs_out(path) {
            return Err(refuse("the path leads out of the upstream's base path"));
        }
        let joined = match uri.query() {
            Some(query) => [base, path, "?", query].concat(),
            None => [base, path].concat(),
        };
        let joined = http::uri::PathAndQuery::try_from(joined);
        joined
            .map(Uri::from)
            .map_err(|_| Problem::bad_request(StatusCode::URI_TOO_LONG, "the path is too long"))
    }
}

impl fmt::Debug for Gateway {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Gateway").field(&self.url).finish()
    }
}

/// HTTP/2, and a request line with a whole URL, name the host in the URI.
pub(crate) fn callers_host(uri: &Uri, headers: &HeaderMap) -> Option<HeaderValue> {
    let in_uri = uri
        .authority()
        .and_then(|authority| authority.as_str().rsplit('@').next()?.try_into().ok());
    in_uri.or_else(|| headers.get(header::HOST).cloned())
}

fn check<B>(request: &Request<B>) -> Result<(), Problem> {
    let headers = request.headers();
    if request.method() == Method::CONNECT {
        let detail = "this is no forward proxy; use its address as your base URL";
        Err(Problem::bad_request(StatusCode::METHOD_NOT_ALLOWED, detail))
    } else if wire::members(headers, &header::TRANSFER_ENCODING)
        .any(|coding| !coding.eq_ignore_ascii_case(b"chunked"))
    {
        Err(Problem::bad_request(
            StatusCode::BAD_REQUEST,
            "the only transfer coding that is taken is chunked",
        ))
    } else if hop::count(headers) >= MAX_HOPS {
        Err(Problem::new(
            StatusCode::LOOP_DETECTED,
            "loop",
            "The upstream leads back to this sidecar",
        ))
    } else {
        Ok(())
    }
}

/// HTTP/2 may split `Cookie`, and HTTP/1.1 may not (RFC 9113 section 8.2.3).
fn join_cookies(headers: &mut HeaderMap) {
    let crumbs: Vec<_> =
        headers.get_all(header::COOKIE).iter().map(HeaderValue::as_bytes).collect();
    if crumbs.len() > 1
        && let Ok(joined) = HeaderValue::from_bytes(&crumbs.join(&b"; "[..]))
    {
        headers.insert(header::COOKIE, joined);
    }
}

/// The response that the caller is to get. If it grants the upgrade, the tunnel opens.
pub fn response<B: Body>(response: Response<B>, tunnel: Option<Tunnel>) -> Response<Relayed<B>> {
    let (mut head, body) = response.into_parts();
    let version = std::mem::replace(&mut head.version, Version::HTTP_11);
    let body = hop::relay(&mut head.headers, version, body);
    let mut response = Response::from_parts(head, body);
    if response.status() == StatusCode::SWITCHING_PROTOCOLS
        && let Some(tunnel) = tunnel
    {
        tunnel.open(&mut response);
    }
    response
}
