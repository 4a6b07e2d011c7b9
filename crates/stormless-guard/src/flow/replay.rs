//! The response to a request whose key already has a record.

use bytes::Bytes;
use http::Response;

use crate::{
    Body,
    buffers::Reservation,
    execution::keyed_request::KeyedRequest,
    observe::{self, TARGET},
    record::{RequestSummary, StoredResponse, redirect},
    refusal::Refusal,
    state::GuardState,
    store::{Record, State},
};

/// Replays the stored response, or says why the request cannot run. Nothing about the record is
/// revealed unless the request is the same one.
pub(super) fn respond_from_record<R>(
    guard: &GuardState,
    keyed: &KeyedRequest,
    record: Record,
) -> Result<Response<Body<R>>, Refusal> {
    let damaged = || {
        tracing::error!(target: TARGET, id = %keyed.id, "a key's record cannot be read");
        Refusal::RecordDamaged
    };
    let replay = |answer: Bytes| {
        if guard.memory.is_overdrawn() {
            return Err(Refusal::Overloaded);
        }
        let mut memory = Reservation::default();
        guard.memory.overdraw(&mut memory, answer.len());
        let answer = StoredResponse::decode(answer).ok_or_else(damaged)?;
        observe::request("replayed");
        let replay = answer.replay(&guard.settings.key_header, &keyed.key_line);
        Ok(replay.map(|body| body.counted(memory)))
    };
    // A cancellation has never seen the request.
    if record.state != State::Cancelled {
        let stored = RequestSummary::decode(&record.request).ok_or_else(damaged)?;
        // This comes first, so that another caller cannot learn whether its request matches.
        if stored.binding != keyed.summary.binding {
            return Err(Refusal::OtherCredentials);
        }
        if let Some(earlier) = stored.redirect_of(&keyed.summary.fingerprint) {
            return replay(earlier.answer().ok_or_else(damaged)?);
        }
        // Another copy of this follow-up took the key first, and has given it back since.
        if redirect::followed_by(&keyed.summary, &record).is_some() {
            return Err(Refusal::KeyInUse);
        }
        if stored.fingerprint != keyed.summary.fingerprint {
            return Err(Refusal::KeyReused);
        }
    }
    match record.state {
        State::Running => Err(Refusal::KeyInUse),
        State::Cancelled => Err(Refusal::KeyCancelled),
        State::Unknown => {
            keyed.log_unknown("a caller retried a key whose first run's fate is unknown");
            Err(Refusal::KeyUnknown)
        }
        State::Done(answer) => replay(answer),
    }
}
