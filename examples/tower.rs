//! A hyper client that waits out a 429, and signs each attempt afresh.
//!
//! ```sh
//! cargo run -p stormless-examples --bin with-tower
//! ```

use bytes::Bytes;
use http::{Method, Request};
use http_body_util::{BodyExt, Full};
use hyper_util::{client::legacy::Client, rt::TokioExecutor};
use stormless::{Config, Endpoint, Engine, Upstream, hyper::HyperClient};
use stormless_faults::{Server, Step};
use tower::{BoxError, ServiceBuilder, ServiceExt};

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let service = Server::start([
        Step::status(429).header("retry-after", "0.2"),
        Step::status(201).body("order 17"),
    ])?;

    // This endpoint throttles before it does anything, so even a plain POST may be sent again.
    let orders = Upstream::new("orders", &service.url(""))
        .endpoint(Endpoint::new(Method::POST, "/orders").not_applied([429]));
    let engine = Engine::builder(Config::new().upstream(orders))
        .before_attempt(|mut request| async move {
            let signature = format!("signed-for-attempt-{}", request.number()).parse()?;
            request.headers_mut().insert("x-signature", signature);
            Ok(request)
        })
        .build()?;
    let hyper = Client::builder(TokioExecutor::new()).build_http();
    let client = ServiceBuilder::new().layer(engine.layer()).service(HyperClient::new(hyper));

    let request = Request::post(service.url("/orders")).body(Full::new(Bytes::from("sku=A1")))?;
    let body = client.oneshot(request).await?.into_body().collect().await?.to_bytes();
    println!("{}", String::from_utf8_lossy(&body));
    for request in service.requests() {
        println!("the service got {}", request.header("x-signature").unwrap_or("no signature"));
    }
    Ok(())
}
