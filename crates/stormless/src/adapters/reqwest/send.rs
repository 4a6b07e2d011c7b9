//! One attempt through the rest of a middleware stack.

use std::{
    borrow::Cow,
    task::{Context, Poll},
};

use ::reqwest::{Body, Request, ResponseBuilderExt, Url};
use http::{Extensions, Response, Uri};
use http_body::Body as _;
use reqwest_middleware::{Error, Next};
use stormless_core::__private::{ProbeInternals, TransportErrorInternals};

use super::setup::{ATTEMPT, CurrentAttempt};
use crate::{
    BoxError, Fault, RequestBody, TransportError,
    http::{
        client::{CheckRequest, Client, OutgoingParts},
        hyper_error::{Diagnosis, diagnose},
        send_error::SendError,
    },
};

pub(super) struct NextMiddleware<'a> {
    /// Without its headers and its body.
    pub request: &'a Request,
    pub has_body: bool,
    pub extensions: &'a mut Extensions,
    pub next: Next<'a>,
    pub may_redirect_writes: bool,
}

impl NextMiddleware<'_> {
    fn url(&self, check: Option<&CheckRequest>) -> Cow<'_, Url> {
        let mut url = Cow::Borrowed(self.request.url());
        if let Some(CheckRequest { target, .. }) = check {
            url.to_mut().set_path(target.path());
            url.to_mut().set_query(target.query());
        }
        url
    }

    /// Bytes stay bytes, so that later middleware can read them.
    ///
    /// The empty body of a write that must not be repeated goes as a stream. Its head is then not
    /// the whole request, a GOAWAY can be judged, and reqwest's own retries cannot copy it.
    fn body_to_send(&self, body: RequestBody, is_repeatable: bool) -> Option<Body> {
        if !is_repeatable && body.awaits_poll() && body.size_hint().exact() == Some(0) {
            return Some(Body::wrap(body));
        }
        if !self.has_body {
            return None;
        }
        Some(body.into_whole().map_or_else(Body::wrap, Body::from))
    }
}

impl Client for NextMiddleware<'_> {
    type Body = Body;

    fn uri_and_extensions(
        &self,
        check: Option<&CheckRequest>,
    ) -> Result<(Uri, Extensions), BoxError> {
        Ok((self.url(check).as_str().parse()?, self.extensions.clone()))
    }

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), BoxError>> {
        Poll::Ready(Ok(()))
    }

    async fn send(&mut self, parts: OutgoingParts<'_>) -> Result<Response<Body>, SendError> {
        let OutgoingParts { check, headers, body, probe, is_repeatable, connect_timeout, until } =
            parts;
        let mut request = self.request.try_clone().ok_or(TransportError::new(Fault::Request))?;
        *request.headers_mut() = headers.clone();
        if let Some(CheckRequest { method, .. }) = check {
            (*request.method_mut(), *request.url_mut()) =
                (method.clone(), self.url(check).into_owned());
        } else {
            probe.watch_body();
            let body = body.reader().reporting_to(probe, request.method());
            *request.body_mut() = self.body_to_send(body, is_repeatable);
        }
        // Polling of reqwest's own bytes cannot be seen. But a head that is sent without them is
        // not a whole request.
        let has_bytes =
            request.body().and_then(Body::as_bytes).is_some_and(|bytes| !bytes.is_empty());

        let current = CurrentAttempt {
            method: request.method().clone(),
            may_follow: !probe.is_write() && check.is_none(),
            connect_timeout,
            until,
        };
        let sent =
            ATTEMPT.scope(current, async { self.next.clone().run(request, self.extensions).await });
        match sent.await {
            Ok(response) => {
                let without_fragment =
                    |url: &Url| url.as_str().split('#').next().map(str::to_owned);
                if self.may_redirect_writes
                    && (probe.is_write() || check.is_some())
                    && without_fragment(response.url()) != without_fragment(&self.url(check))
                {
                    probe.note_redirect();
                }
                Ok(into_http(response))
            }
            Err(Error::Middleware(error)) => {
                // A middleware's error may be about any request, so it proves nothing.
                let cause = match error.downcast::<::reqwest::Error>() {
                    Ok(error) => error.without_url().into(),
                    Err(error) => error.into(),
                };
                Err(SendError::of_client(cause))
            }
            Err(Error::Reqwest(error)) => {
                let Diagnosis { error: described, is_unprocessed } =
                    explain(&error, has_bytes || probe.was_body_polled());
                // So may a reqwest error that a middleware met with a request of its own.
                if is_unprocessed
                    && !self.may_redirect_writes
                    && error.url() == Some(&self.url(check))
                {
                    probe.hold();
                }
                Err(SendError { error: described, cause: Some(error.without_url().into()) })
            }
        }
    }
}

/// The response as an `http` one that remembers its URL.
fn into_http(response: ::reqwest::Response) -> Response<Body> {
    let mut noting = Response::builder().url(response.url().clone());
    let mut response = Response::from(response);
    let noted = noting.extensions_mut().map(std::mem::take).unwrap_or_default();
    response.extensions_mut().extend(noted);
    response
}

fn explain(error: &::reqwest::Error, trusts_go_away: bool) -> Diagnosis {
    let from_client = std::error::Error::source(error).and_then(|source| source.downcast_ref());
    if error.is_builder() {
        Diagnosis::unprocessed(
            TransportError::new(Fault::Request).detail("reqwest does not take its URL"),
        )
    } else if error.is_redirect() {
        Diagnosis::in_doubt(
            TransportError::new(Fault::Other)
                .detail("its redirects could not be followed")
                .permanent(),
        )
    } else if error.is_timeout() && !error.is_connect() {
        Diagnosis::in_doubt(TransportError::new(Fault::Timeout))
    } else if let Some(from_client) = from_client {
        diagnose(from_client, trusts_go_away)
    } else {
        Diagnosis::in_doubt(TransportError::caused_by(Fault::ConnectionLost, error))
    }
}
