//! A user's new crate, which `.ci/install` builds from the packages. It runs the README's client,
//! with the README's configuration, against the README's server, and loses the first answer.

use std::sync::atomic::{AtomicU32, Ordering};

use axum::{Router, routing::post};
use stormless_faults::{Fault, Proxy};
use stormless_guard::{Guard, scope, store::SqliteStore};

static ORDERS: AtomicU32 = AtomicU32::new(0);

async fn create() -> String {
    format!("order {}", ORDERS.fetch_add(1, Ordering::SeqCst) + 1)
}

async fn call_with_no_configuration(
    url: String,
    order: &'static str,
) -> Result<reqwest::Response, Box<dyn std::error::Error>> {
    include!("first.rs")
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let app: Router = include!("server.rs");
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await?;
    let service = format!("http://{}", listener.local_addr()?);
    tokio::spawn(axum::serve(listener, app).into_future());

    let proxy = Proxy::start(&service, [Fault::drop_answer()])?;
    let config = include_str!("stormless.toml");
    std::fs::write("stormless.toml", config.replace("https://orders.example/v1", &proxy.url("")))?;

    let (url, account, order) = (proxy.url("/orders"), "ann", "sku=A1");
    let response = include!("client.rs");
    assert_eq!(response.text().await?, "order 1");
    assert_eq!((proxy.delivery_count(), ORDERS.load(Ordering::SeqCst)), (2, 1));

    let proxy = Proxy::start(&service, [Fault::drop_answer()])?;
    let error = call_with_no_configuration(proxy.url("/orders"), order).await.err();
    assert!(error.is_some_and(|error| error.to_string().contains("unknown")));
    assert_eq!(proxy.delivery_count(), 1);
    println!("the README's snippets repeated only the write that had a key");
    Ok(())
}
