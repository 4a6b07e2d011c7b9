//! One attempt through the rest of a middleware stack.

use std::{
    borrow::Cow,
    task::{Context, Poll},
};

use ::reqwest::{Body, Request, ResponseBuilderExt, Url};
use http::{Extensions, Response, Uri};
use reqwest_middleware::{Error, Next};

use super::setup::{ATTEMPT, Current};
use crate::{
    BoxError, Fault, TransportError,
    exchange::{Aside, Client, Failure, Sendable, failure::hyper::describe},
};

pub(super) struct Rest<'a> {
    /// Without its headers and its body.
    pub request: &'a Request,
    pub has_body: bool,
    pub extensions: &'a mut Extensions,
    pub next: Next<'a>,
    pub may_redirect_writes: bool,
}

impl Rest<'_> {
    fn url(&self, aside: Option<&Aside>) -> Cow<'_, Url> {
        let mut url = Cow::Borrowed(self.request.url());
        if let Some(Aside { target, .. }) = aside {
            url.to_mut().set_path(target.path());
            url.to_mut().set_query(target.query());
        }
        url
    }
}

impl Client for Rest<'_> {
    type Body = Body;

    fn show(&self, aside: Option<&Aside>) -> Result<(Uri, Extensions), BoxError> {
        Ok((self.url(aside).as_str().parse()?, self.extensions.clone()))
    }

    fn may_redirect_writes(&self) -> bool {
        self.may_redirect_writes
    }

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), BoxError>> {
        Poll::Ready(Ok(()))
    }

    async fn send(&mut self, sendable: Sendable<'_>) -> Result<Response<Body>, Failure> {
        let Sendable { aside, headers, body, probe, connect_timeout, until } = sendable;
        let mut request = self.request.try_clone().ok_or(TransportError::new(Fault::Request))?;
        std::mem::swap(request.headers_mut(), headers);
        match aside {
            Some(Aside { method, .. }) => {
                (*request.method_mut(), *request.url_mut()) =
                    (method.clone(), self.url(aside).into_owned());
            }
            None if self.has_body => {
                *request.body_mut() =
                    Some(body.reader().into_whole().map_or_else(Body::wrap, Body::from))
            }
            None => {}
        }

        let current = Current {
            method: request.method().clone(),
            may_follow: !probe.is_write() && aside.is_none(),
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
                    && (probe.is_write() || aside.is_some())
                    && without_fragment(response.url()) != without_fragment(&self.url(aside))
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
                Err(Failure::of_client(cause))
            }
            Err(Error::Reqwest(error)) => {
                let (described, is_unprocessed) = explain(&error);
                // So may a reqwest error that a middleware met with a request of its own.
                if is_unprocessed
                    && !self.may_redirect_writes
                    && error.url() == Some(&self.url(aside))
                {
                    probe.hold();
                }
                Err(Failure { error: described, cause: Some(error.without_url().into()) })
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

fn explain(error: &::reqwest::Error) -> (TransportError, bool) {
    if error.is_builder() {
        (TransportError::new(Fault::Request).detail("reqwest does not take its URL"), true)
    } else if error.is_redirect() {
        (
            TransportError::new(Fault::Other)
                .detail("its redirects could not be followed")
                .permanent(),
            false,
        )
    } else if error.is_timeout() && !error.is_connect() {
        (TransportError::new(Fault::Timeout), false)
    } else {
        describe(error, error.is_connect())
    }
}
