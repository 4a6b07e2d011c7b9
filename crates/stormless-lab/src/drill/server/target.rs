//! The server under a drill, and single requests to it.

use std::{
    convert::Infallible,
    fmt,
    sync::Arc,
    time::{Duration, Instant},
};

use bytes::Bytes;
use http::{HeaderMap, HeaderName, Method, Request, Response, Uri, header};
use http_body_util::{BodyExt, Full, Limited, combinators::BoxBody};
use serde_json::Value;
use stormless_core::{
    __private::ProbeInternals,
    Probe,
    config::{network::Network, url::BaseUrl},
};
use stormless_report::duration;
use stormless_sidecar::client::Client;
use tokio::{sync::Notify, time::timeout};
use tower::ServiceExt;

use super::identity::ResponseIdentity;
use crate::drill::Error;

const MAX_RESPONSE: usize = 16 << 20;
const HUNG_UP: &str = "the drill hung up";

type Body = BoxBody<Bytes, Infallible>;

/// The write that a server is drilled with. `Debug` and `Display` show only where it goes.
pub struct Target {
    /// The scheme, host and port.
    pub origin: BaseUrl,
    /// How to connect.
    pub network: Network,
    /// The write's method.
    pub method: Method,
    /// Its path and query.
    pub path: Uri,
    /// Its headers, without the key.
    pub headers: HeaderMap,
    /// Its body. `{key}` in it stands for the key.
    pub body: Bytes,
    /// A body that means something else. Without one, a field is added to the first.
    pub other_body: Option<Bytes>,
    /// The header for the key.
    pub key_header: HeaderName,
    /// Whether the key goes in double quotes.
    pub quotes_key: bool,
    /// A path and query that respond with the number of writes, or with a JSON list of them.
    pub count: Option<Uri>,
    /// How long a response may take, and a key may stay busy.
    pub deadline: Duration,
}

/// Sends requests to a target.
pub(super) struct TargetClient {
    pub target: Target,
    http: Client,
}

/// One request and its result.
pub(super) struct Exchange {
    pub started: Instant,
    pub ended: Instant,
    pub result: Result<(u16, ResponseIdentity), RequestError>,
}

pub(super) struct RequestError {
    pub text: String,
    pub is_unsent: bool,
}

impl TargetClient {
    pub fn new(target: Target) -> Result<Self, Error> {
        let http = Client::new(&target.origin, &target.network).map_err(Error::unusable)?;
        Ok(Self { target, http })
    }

    pub async fn send(&self, key: &str, body: &Bytes) -> Exchange {
        self.send_and_hang_up(key, body, None).await
    }

    /// Hangs up if there is no response `hang_up_after` after the body was sent.
    pub async fn send_and_hang_up(
        &self,
        key: &str,
        body: &Bytes,
        hang_up_after: Option<Duration>,
    ) -> Exchange {
        let body =
            str::from_utf8(body).map_or(body.clone(), |text| text.replace("{key}", key).into());
        let mut headers = self.target.headers.clone();
        let value = if self.target.quotes_key { format!("\"{key}\"") } else { key.to_owned() };
        headers.extend(value.try_into().ok().map(|value| (self.target.key_header.clone(), value)));
        headers.insert(header::CONTENT_LENGTH, body.len().into());
        let body_sent = Arc::new(Notify::new());
        let notifier = body_sent.clone();
        let body = Full::new(body).map_frame(move |frame| {
            notifier.notify_one();
            frame
        });
        let hang_up = async {
            body_sent.notified().await;
            tokio::time::sleep(hang_up_after?).await;
            Some(RequestError { text: HUNG_UP.into(), is_unsent: false })
        };

        let started = Instant::now();
        let result = tokio::select! {
            result = self.exchange(&self.target.method, &self.target.path, headers, body.boxed()) => result,
            Some(error) = hang_up => Err(error),
        };
        let read = |response: Response<Bytes>| {
            (
                response.status().as_u16(),
                ResponseIdentity::new(response.headers(), response.body(), key),
            )
        };
        Exchange { started, ended: Instant::now(), result: result.map(read) }
    }

    /// The number of writes so far, if the target tells.
    pub async fn count(&self) -> Result<Option<usize>, Error> {
        let Some(path) = &self.target.count else { return Ok(None) };
        let mut headers = self.target.headers.clone();
        headers.remove(header::CONTENT_TYPE);
        headers.insert(header::CACHE_CONTROL, header::HeaderValue::from_static("no-cache"));
        let refuse = |problem: &dyn fmt::Display| Error::Unusable(format!("--count: {problem}"));
        let asked = self.exchange(&Method::GET, path, headers, Body::default()).await;
        let response = asked.map_err(|error| refuse(&error.text))?;
        if !response.status().is_success() {
            return Err(refuse(&format_args!("the response is a {}", response.status().as_u16())));
        }
        let count = match serde_json::from_slice(response.body()) {
            Ok(Value::Array(writes)) => Some(writes.len()),
            Ok(number) => number.as_u64().and_then(|count| count.try_into().ok()),
            Err(_) => None,
        };
        count.map(Some).ok_or_else(|| refuse(&"the response must be a whole number or a JSON list"))
    }

    async fn exchange(
        &self,
        method: &Method,
        path: &Uri,
        headers: HeaderMap,
        body: Body,
    ) -> Result<Response<Bytes>, RequestError> {
        let (mut request, probe) = (Request::new(body), Probe::unwatched());
        (*request.method_mut(), *request.uri_mut()) = (method.clone(), path.clone());
        *request.headers_mut() = headers;
        request.extensions_mut().insert(probe.clone());
        let answered = timeout(self.target.deadline, async {
            let response = self.http.clone().oneshot(request).await;
            let (head, body) = response.map_err(|error| error.to_string())?.into_parts();
            let body = Limited::new(body, MAX_RESPONSE).collect().await;
            let body = body.map_err(|_| "the response was cut, or is over 16 MiB")?;
            Ok(Response::from_parts(head, body.to_bytes()))
        });
        let late = |_| Err(format!("no response came in {}", duration(self.target.deadline)));
        answered
            .await
            .unwrap_or_else(late)
            .map_err(|text| RequestError { text, is_unsent: probe.revoke() })
    }
}

impl Exchange {
    pub fn status(&self) -> Option<u16> {
        self.result.as_ref().ok().map(|(status, _)| *status)
    }

    pub fn success(&self) -> Option<&ResponseIdentity> {
        self.result.as_ref().ok().filter(|(status, _)| *status < 400).map(|(_, identity)| identity)
    }

    pub fn is_abandoned(&self) -> bool {
        self.result.as_ref().is_err_and(|error| error.text == HUNG_UP)
    }

    /// As in "the request got a 409".
    pub fn describe_result(&self) -> String {
        match &self.result {
            Ok((status, _)) => format!("got a {status}"),
            Err(error) => format!("got no response ({})", error.text),
        }
    }
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}{}", self.method, self.origin, self.path.path())
    }
}

impl fmt::Debug for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
