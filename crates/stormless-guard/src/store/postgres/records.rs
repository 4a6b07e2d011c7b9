//! The statements on `stormless_keys`. Each is atomic by itself.

use std::time::Duration;

use sqlx::{AssertSqlSafe, PgConnection, Row};

use crate::store::{Claim, KeyId, Page, Record, StoreError, Token, row, row::millis};

/// The records whose response starts with the status 307, 308, 408, 429, or any from 500. The schema's
/// index has the same condition.
pub(super) const IS_DOUBTFUL: &str = r"(substr(answer, 1, 2) >= '\x01f4' OR substr(answer, 1, 2) IN ('\x0133', '\x0134', '\x0198', '\x01ad'))";

type Statement<'q> = sqlx::query::Query<'q, sqlx::Postgres, sqlx::postgres::PgArguments>;

/// The advisory lock that stands for a key while a transaction holds it.
pub(crate) fn lock_number(id: &KeyId) -> i64 {
    i64::from_be_bytes(std::array::from_fn(|at| id.as_bytes()[at]))
}

// `now()` stands still within a transaction, so these use `clock_timestamp()`.

/// What a claim does when its id has a record: it replaces one that has expired.
macro_rules! on_conflict {
    () => {
        "ON CONFLICT (id) DO UPDATE SET token = $2, state = $3, request = $4, answer = NULL,
             claimed_at = excluded.claimed_at, ends_at = excluded.ends_at
         WHERE old.state <> 'running' AND old.ends_at <= clock_timestamp()"
    };
}

pub(crate) async fn claim(db: &mut PgConnection, claim: &Claim) -> Result<bool, StoreError> {
    let insert = sqlx::query(concat!(
        "INSERT INTO stormless_keys AS old (id, token, state, request, claimed_at, ends_at)
         VALUES ($1, $2, $3, $4, clock_timestamp(), clock_timestamp() + $5 * interval '1 ms') ",
        on_conflict!()
    ));
    Ok(bind_claim(insert, claim).execute(db).await?.rows_affected() == 1)
}

/// As [`claim`], but fails if the tables are not those of the store with `store_id`. They can be
/// replaced under an open connection, as when a pooler is pointed at another database.
pub(super) async fn claim_in_store(
    db: &mut PgConnection,
    claim: &Claim,
    store_id: &str,
) -> Result<bool, StoreError> {
    let insert = sqlx::query(concat!(
        "WITH store AS (SELECT FROM stormless_history WHERE store_id = $6), claimed AS (
             INSERT INTO stormless_keys AS old (id, token, state, request, claimed_at, ends_at)
             SELECT $1, $2, $3, $4, clock_timestamp(), clock_timestamp() + $5 * interval '1 ms' FROM store ",
        on_conflict!(),
        " RETURNING 1) SELECT EXISTS (SELECT FROM claimed) FROM store"
    ));
    let row = bind_claim(insert, claim).bind(store_id).fetch_optional(db).await?;
    Ok(row.ok_or_else(StoreError::replaced)?.try_get(0)?)
}

pub(crate) async fn replace(
    db: &mut PgConnection,
    token: &Token,
    claim: &Claim,
) -> Result<bool, StoreError> {
    let update = sqlx::query(
        "UPDATE stormless_keys SET token = $2, state = $3, request = $4, answer = NULL,
             claimed_at = clock_timestamp(), ends_at = clock_timestamp() + $5 * interval '1 ms'
         WHERE id = $1 AND token = $6 AND state = 'done' AND ends_at > clock_timestamp()",
    );
    Ok(bind_claim(update, claim).bind(token.as_bytes()).execute(db).await?.rows_affected() == 1)
}

/// Binds `$1` to `$5`.
fn bind_claim<'q>(query: Statement<'q>, claim: &Claim) -> Statement<'q> {
    query
        .bind(claim.id.as_bytes())
        .bind(claim.token.as_bytes())
        .bind(claim.state())
        .bind(&claim.request)
        .bind(millis(claim.lasts))
}

pub(crate) async fn get(db: &mut PgConnection, id: &KeyId) -> Result<Option<Record>, StoreError> {
    let select = sqlx::query_as(
        "SELECT token, request, (extract(epoch FROM claimed_at) * 1000)::bigint, state, answer,
             (extract(epoch FROM ends_at) * 1000)::bigint, ends_at <= clock_timestamp()
         FROM stormless_keys WHERE id = $1",
    );
    row::record(select.bind(id.as_bytes()).fetch_optional(db).await?)
}

pub(crate) async fn finish(
    db: &mut PgConnection,
    id: &KeyId,
    token: &Token,
    answer: &[u8],
    retention: Duration,
) -> Result<bool, StoreError> {
    let update = sqlx::query(
        "UPDATE stormless_keys SET state = 'done', answer = $3, ends_at = clock_timestamp() + $4 * interval '1 ms'
         WHERE id = $1 AND token = $2 AND state = 'running'",
    );
    Ok(update
        .bind(id.as_bytes())
        .bind(token.as_bytes())
        .bind(answer)
        .bind(millis(retention))
        .execute(db)
        .await?
        .rows_affected()
        == 1)
}

pub(super) async fn renew(
    db: &mut PgConnection,
    id: &KeyId,
    token: &Token,
    lease: Duration,
) -> Result<bool, StoreError> {
    let update = sqlx::query(
        "UPDATE stormless_keys SET ends_at = clock_timestamp() + $3 * interval '1 ms'
         WHERE id = $1 AND token = $2 AND state = 'running'",
    );
    let update = update.bind(id.as_bytes()).bind(token.as_bytes()).bind(millis(lease));
    Ok(update.execute(db).await?.rows_affected() == 1)
}

pub(super) async fn release(
    db: &mut PgConnection,
    id: &KeyId,
    token: &Token,
) -> Result<bool, StoreError> {
    let delete = sqlx::query(
        "DELETE FROM stormless_keys WHERE id = $1 AND token = $2 AND state = 'running'",
    );
    Ok(delete.bind(id.as_bytes()).bind(token.as_bytes()).execute(db).await?.rows_affected() == 1)
}

/// A page of the ids whose records meet `condition`.
pub(super) async fn list(
    db: &mut PgConnection,
    condition: &str,
    cursor: Option<&str>,
) -> Result<Page, StoreError> {
    let select = sqlx::query_scalar(AssertSqlSafe(format!(
        "SELECT id FROM stormless_keys WHERE {condition} AND id > $1 ORDER BY id LIMIT $2"
    )));
    row::page(select.bind(row::after(cursor)?).bind(row::PAGE_SIZE).fetch_all(db).await?)
}

pub(super) async fn purge(db: &mut PgConnection, limit: u32) -> Result<u32, StoreError> {
    // Locking a row checks it again, so one that has just been claimed anew is spared.
    let delete = sqlx::query(
        "DELETE FROM stormless_keys WHERE id = ANY (ARRAY(
             SELECT id FROM stormless_keys WHERE state <> 'running' AND ends_at <= now()
             ORDER BY ends_at LIMIT $1 FOR UPDATE SKIP LOCKED))",
    );
    Ok(delete.bind(i64::from(limit)).execute(db).await?.rows_affected() as u32)
}
