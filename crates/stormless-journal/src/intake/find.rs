//! Finds the entry of a write whose caller has lost its response.

use std::time::SystemTime;

use http::Request;
use stormless::{__private::Terms, Engine};

use super::{Options, request::NewWrite};
use crate::{Body, EntryId, entry::secrets::Summary, shared::Shared, time::system_time};

/// The entry that has the key of `request`, and when it may first have been applied. Nothing is changed.
///
/// An id shows its entry's answer, so only a request with the same URL and credentials learns it.
pub(crate) async fn entry_of(
    shared: &Shared,
    engine: Engine,
    request: Request<Body>,
    options: Options,
) -> Option<(EntryId, Option<SystemTime>)> {
    let (head, body) = request.into_parts();
    let terms = Terms::of(&engine, options.home, &head);
    let write = NewWrite::read(engine, terms, (head, body), options).await.ok()?;
    let found = shared.store.get_by_key(&write.key_hash?).await.ok()??;
    let (entry, ours) = (&found.entry, &write.summary);
    let its = Summary::open(&shared.keys, &entry.id, &found.summary)?;
    let is_same = its.target == ours.target
        && its.credentials == ours.credentials
        && write.record.home() == entry.record.home()
        && write.body_hash(&its).zip(entry.record.body_hash.as_ref()).is_none_or(|(a, b)| a == *b);
    is_same.then(|| (entry.id, entry.record.first_sent.map(system_time)))
}
