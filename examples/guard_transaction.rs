//! An order service whose rows and stored responses commit together, in PostgreSQL. Whenever it
//! crashes, a caller that repeats its key ends up with exactly one order.
//!
//! ```sh
//! DATABASE_URL=postgres://... cargo run -p stormless-examples --bin orders-in-transaction -- 127.0.0.1:8080
//! curl -i -H 'X-Account-Id: ann' -H 'Idempotency-Key: k1' -d A1 http://127.0.0.1:8080/orders
//! ```
//!
//! `X-Account-Id` stands in for real authentication.

use axum::{Extension, Router, http::StatusCode, routing::post};
use stormless_guard::{Guard, Transaction, scope, store::PostgresStore};

/// A 5xx rolls the row back and frees the key.
fn roll_back(_: impl std::error::Error) -> StatusCode {
    StatusCode::SERVICE_UNAVAILABLE
}

async fn create(
    Extension(transaction): Extension<Transaction>,
    sku: String,
) -> Result<(StatusCode, String), StatusCode> {
    let mut connection = transaction.lock().await.map_err(roll_back)?;
    let insert =
        sqlx::query_scalar("INSERT INTO example_orders (sku) VALUES ($1) RETURNING id").bind(sku);
    let id: i64 = insert.fetch_one(&mut *connection).await.map_err(roll_back)?;
    Ok((StatusCode::CREATED, format!("order {id}\n")))
}

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let store =
        PostgresStore::connect(&std::env::var("DATABASE_URL").map_err(|_| "set DATABASE_URL")?)
            .await?;
    sqlx::query(
        "CREATE TABLE IF NOT EXISTS example_orders (id bigserial PRIMARY KEY, sku text NOT NULL)",
    )
    .execute(store.pool())
    .await?;
    let guard = Guard::in_transaction(store, scope::header("x-account-id".parse()?))
        .require_key(true)
        .build();
    let app = Router::new().route("/orders", post(create)).layer(guard.clone());

    let listener =
        tokio::net::TcpListener::bind(std::env::args().nth(1).unwrap_or("127.0.0.1:8080".into()))
            .await?;
    println!("listening on http://{}", listener.local_addr()?);
    axum::serve(listener, app)
        .with_graceful_shutdown(async { tokio::signal::ctrl_c().await.unwrap_or_default() })
        .await?;
    guard.drained().await;
    Ok(())
}
