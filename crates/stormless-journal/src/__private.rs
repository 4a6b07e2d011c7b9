//! What only the other stormless crates may use. Nothing here is public API, and any release may
//! change it.

use std::{sync::Arc, time::SystemTime};

use http::Request;
use stormless::Engine;
use stormless_core::{config::url::without_path, routing::ResolvedUpstream};

use crate::{Body, EntryId, Journal, JournalBuilder, entry::NOTICE_LANE, observe::TARGET};
pub use crate::{
    background::deliver::Home,
    caller::{Called, Refusal, Reply},
    intake::Options,
    lane::Lane,
    operator::{Operator, Order},
    status::RESULTS_PATH,
    store::POSTGRES_SCHEMA,
};

/// What a process does with its journal.
#[derive(Debug)]
pub enum Role {
    /// It makes one call, and does no background work.
    Send,
    /// It works on the entries of the upstreams that [`reload`] gives it.
    Proxy,
    /// It works on the entries of every upstream in its configuration, and on those of unlisted ones.
    Run,
}

/// Gives a journal its `role`.
pub fn with_role(mut builder: JournalBuilder, role: &Role) -> JournalBuilder {
    builder.settings.has_background = !matches!(role, Role::Send);
    (builder.role, builder.lanes) = match role {
        Role::Send => ("send", None),
        Role::Proxy => ("proxy", Some(Vec::new())),
        Role::Run => ("journal run", None),
    };
    builder
}

/// As [`Journal::set_engine`], for a proxy that serves only `upstreams`.
pub fn reload(journal: &Journal, engine: Engine, upstreams: &[Arc<ResolvedUpstream>]) {
    let lanes: Vec<_> = upstreams.iter().map(|upstream| crate::lane::name_of(upstream)).collect();
    journal.configure(engine, Some(&lanes));
    let journal = journal.clone();
    tokio::spawn(async move { warn_of_unserved(&journal).await });
}

/// The lane of `upstream`, to be told of its live calls.
pub fn lane(journal: &Journal, upstream: &ResolvedUpstream) -> Arc<Lane> {
    journal.shared().lane(&crate::lane::name_of(upstream))
}

/// As [`Journal::send`], under `engine`, and with all that there is to tell.
pub async fn call(
    journal: &Journal,
    engine: Engine,
    request: Request<Body>,
    options: Options,
) -> Called {
    journal.call(engine, request, options).await
}

/// The entry that an earlier [`call`] with `request` has, and when it may first have been applied.
pub async fn entry_of(
    journal: &Journal,
    engine: Engine,
    request: Request<Body>,
    options: Options,
) -> Option<(EntryId, Option<SystemTime>)> {
    crate::intake::find::entry_of(journal.shared(), engine, request, options).await
}

/// Whether none of the lanes that this process works on has an entry, and no process holds one.
///
/// # Errors
///
/// If the database fails.
pub async fn is_idle(journal: &Journal) -> Result<bool, crate::JournalError> {
    let (store, current) = (&journal.shared().store, journal.shared().current.load_full());
    let lanes: Vec<_> = current.served.iter().map(|lane| &*lane.name).collect();
    // An entry may move between the two while they are read, so the first is read again.
    let is_empty =
        async || store.lanes_with_work(&lanes, i64::MAX).await.map(|found| found.is_empty());
    Ok(is_empty().await? && store.leases().await?.is_empty() && is_empty().await?)
}

/// Logs each URL for which writes are waiting that this process will not send, and returns whether there is one.
pub async fn warn_of_unserved(journal: &Journal) -> bool {
    let mut lanes = journal.shared().store.lanes().await.unwrap_or_default();
    let current = journal.shared().current.load();
    lanes.retain(|name| {
        !name.starts_with(NOTICE_LANE) && current.served.iter().all(|lane| *lane.name != **name)
    });
    for url in lanes.iter().map(|name| without_path(name)) {
        tracing::warn!(
            target: TARGET, url,
            "the journal has writes for an upstream that this process does not serve; they wait for one that does"
        );
    }
    !lanes.is_empty()
}
