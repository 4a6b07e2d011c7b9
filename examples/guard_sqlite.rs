//! An order service that honours `Idempotency-Key`, with its keys in SQLite.
//!
//! ```sh
//! cargo run -p stormless-examples --bin orders-on-sqlite -- 127.0.0.1:8080
//! curl -i -H 'X-Account-Id: ann' -H 'Idempotency-Key: k1' -d A1 http://127.0.0.1:8080/orders
//! ```
//!
//! Send that twice, and there is one order. `X-Account-Id` stands in for real authentication.

use std::sync::{Arc, Mutex};

use axum::{
    Extension, Router,
    extract::State,
    http::StatusCode,
    response::{IntoResponse, Response},
    routing::post,
};
use stormless_guard::{Guard, NotApplied, scope, store::SqliteStore};

type Orders = Arc<Mutex<Vec<String>>>;

async fn create(State(orders): State<Orders>, sku: String) -> Response {
    if sku.is_empty() {
        // Nothing has changed, so the caller may mend the request and keep its key.
        return (StatusCode::BAD_REQUEST, Extension(NotApplied), "name a SKU\n").into_response();
    }
    let mut orders = orders.lock().unwrap();
    orders.push(sku);
    (StatusCode::CREATED, format!("order {}\n", orders.len())).into_response()
}

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let store = SqliteStore::open("order-keys.db").await?;
    let guard =
        Guard::builder(store, scope::header("x-account-id".parse()?)).require_key(true).build();
    let app = Router::new()
        .route("/orders", post(create))
        .with_state(Orders::default())
        .layer(guard.clone());

    let listener =
        tokio::net::TcpListener::bind(std::env::args().nth(1).unwrap_or("127.0.0.1:8080".into()))
            .await?;
    println!("listening on http://{}", listener.local_addr()?);
    axum::serve(listener, app)
        .with_graceful_shutdown(async { tokio::signal::ctrl_c().await.unwrap_or_default() })
        .await?;
    // A run whose caller has hung up is no longer the server's to wait for.
    guard.drained().await;
    Ok(())
}
