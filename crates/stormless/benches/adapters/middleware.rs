//! The reqwest middleware, beside reqwest-retry.

use http::Extensions;
use reqwest::{Client, Request, Response, Url};
use reqwest_middleware::{ClientBuilder, Middleware, Next};
use reqwest_retry::{RetryTransientMiddleware, policies::ExponentialBackoff};

use crate::{Arm, HEADERS, URL, engine, finish};

struct Answers;

#[async_trait::async_trait]
impl Middleware for Answers {
    async fn handle(
        &self,
        request: Request,
        _: &mut Extensions,
        _: Next<'_>,
    ) -> reqwest_middleware::Result<Response> {
        drop(std::hint::black_box(request));
        Ok(http::Response::new("").into())
    }
}

fn arm(name: &'static str, with: impl FnOnce(ClientBuilder) -> ClientBuilder) -> Arm {
    let client = with(ClientBuilder::new(Client::builder().no_proxy().build().unwrap()))
        .with(Answers)
        .build();
    let url = Url::parse(URL).unwrap();
    let call = move || {
        finish(
            HEADERS
                .iter()
                .fold(client.get(url.clone()), |request, (name, value)| {
                    request.header(*name, *value)
                })
                .send(),
        );
    };
    (name, Box::new(call))
}

pub fn arms() -> Vec<Arm> {
    let policy = ExponentialBackoff::builder().build_with_max_retries(3);
    let ours = |sends_own_headers| engine(1, sends_own_headers).middleware().assume_no_redirects();
    vec![
        arm("the client alone", |client| client),
        arm("reqwest-retry", |client| {
            client.with(RetryTransientMiddleware::new_with_policy(policy))
        }),
        arm("stormless, without its own headers", |client| client.with(ours(false))),
        arm("stormless, defaults", |client| client.with(ours(true))),
    ]
}
