//! Takes a caller's write in: it gets an entry, or finds the one that its key has.

pub(crate) mod find;
mod prefer;
mod repeat;
pub(crate) mod request;

use std::{
    sync::{Arc, atomic::Ordering::Relaxed},
    time::{Duration, Instant},
};

use http::Request;
use stormless::{
    __private::{RecordedCall, Terms},
    Outcome,
};
use stormless_storage::{Kind, StoreError};
use tokio::time::{sleep, timeout_at};
use tracing::Instrument;

use self::{repeat::Repeat, request::NewWrite};
use crate::{
    Body, EntryId, State, Status, background,
    caller::{Called, Caller, Refusal, Reply},
    entry::Entry,
    hold::Hold,
    lane::{Lane, Slot},
    observe,
    round::{self, Job, Round, SentWith},
    shared::Shared,
    status::stored_answer,
    store::{NewEntry, Secrets, was_rolled_back},
    time::Millis,
};

/// The first and the longest pause between two looks at an entry that a caller waits for.
const POLLS: [Duration; 2] = [Duration::from_millis(10), Duration::from_millis(250)];

/// How a write is taken in.
#[derive(Clone, Copy, Debug, Default)]
pub struct Options {
    /// The index of the upstream that it was meant for.
    pub home: Option<usize>,
    /// Whether it is refused unless it can be accepted for later.
    pub must_accept: bool,
}

/// Which row a write goes in.
enum Place {
    New,
    Reopened(Entry),
    /// See [`Repeat::Replace`].
    Replacing(Entry, Option<Millis>),
}

/// A write whose entry is durable.
struct Entered<'a> {
    status: Status,
    /// None if it waits in its lane.
    round: Option<(Round<'a>, Option<Slot>)>,
}

enum NotEntered {
    /// Another entry has the key, or the row has changed.
    Taken,
    Full,
    /// With an id, the entry may exist all the same.
    Failed(Option<EntryId>),
}

pub(crate) async fn call(
    shared: &Arc<Shared>,
    engine: stormless::Engine,
    request: Request<Body>,
    options: Options,
) -> Called {
    let (head, body) = request.into_parts();
    let terms = Terms::of(&engine, options.home, &head);
    if !terms.safety().is_write() && !options.must_accept {
        let mut call = RecordedCall::prepare(&engine, terms, head, body).await;
        return run_unrecorded(shared, &engine, &mut call).await;
    }
    let write = match NewWrite::read(engine, terms, (head, body), options).await {
        Ok(write) => Box::new(write),
        Err(called) => return called,
    };
    // In a task of its own, so that a caller's hang-up cuts neither a commit nor an attempt.
    let ((caller, called), shared) = (Caller::new(), shared.clone());
    tokio::spawn(async move { serve(&shared, write, &caller).await }.in_current_span());
    called.await.unwrap_or_else(|_| Called::refused(None, Refusal::Unavailable, Outcome::Unknown))
}

async fn run_unrecorded(
    shared: &Shared,
    engine: &stormless::Engine,
    call: &mut RecordedCall,
) -> Called {
    let (report, response) = call.run(engine, shared.client.clone(), 0, &mut ()).await;
    Called { id: None, reply: Reply::Ran(report, response.map(|response| response.map(Body::new))) }
}

async fn serve(shared: &Arc<Shared>, mut write: Box<NewWrite>, caller: &Caller) {
    let (lane, mut place) = (shared.lane(&write.record.lane), Some(Place::New));
    let (mut is_repeat, mut has_joined, mut pause) = (false, false, POLLS[0]);
    loop {
        let mut problem = None;
        if let Some(place) = place.take() {
            match enter(shared, &mut write, place, &lane, caller).await {
                Ok(entered) => return proceed(shared, write, entered, &lane, caller).await,
                Err(NotEntered::Taken) => {}
                Err(NotEntered::Failed(Some(id))) => {
                    // Such an entry can be delivered, or can make a repeat with its key find it in doubt.
                    let record = &write.record;
                    let is_harmless = !write.is_key_given
                        && write.age.is_none()
                        && record.deliver_until(&record.contract).is_none();
                    let outcome = if is_harmless { Outcome::Failed } else { Outcome::Unknown };
                    return caller.tell(Called::refused(Some(id), Refusal::Unavailable, outcome));
                }
                Err(NotEntered::Failed(None)) => problem = Some(Refusal::Unavailable),
                Err(NotEntered::Full) => problem = Some(Refusal::Full),
            }
        }
        let found = match write.key_hash.filter(|_| write.is_key_given) {
            Some(key_hash) => {
                timeout_at(write.deadline.into(), shared.store.get_by_key(&key_hash)).await
            }
            None => Ok(Ok(None)),
        };
        let Ok(Ok(found)) = found else {
            return caller.tell(Called::refused(None, Refusal::Unavailable, Outcome::Unknown));
        };
        if found.is_some() && !std::mem::replace(&mut is_repeat, true) {
            observe::repeated();
        }
        let repeat = match found {
            Some(found) => Some(Box::pin(repeat::judge(shared, &mut write, found)).await),
            None => None,
        };
        place = match repeat {
            Some(Repeat::Reply(called)) => return caller.tell(called),
            // Only a request that comes after a cancel opens the entry again.
            Some(Repeat::Reopen(entry, _)) if has_joined && entry.record.is_cancelled => {
                return caller.tell(Called::refused(
                    Some(entry.id),
                    Refusal::Failed,
                    Outcome::Failed,
                ));
            }
            Some(Repeat::Join(entry)) => {
                has_joined = true;
                let accept_at = write.accept_at.filter(|_| entry.record.is_accepted);
                let left =
                    accept_at.unwrap_or(write.deadline).saturating_duration_since(Instant::now());
                if left <= POLLS[0] || !caller.is_waiting() {
                    return caller.tell(match accept_at {
                        Some(_) => accepted(&Status::of(&entry)),
                        None => {
                            Called::refused(Some(entry.id), Refusal::Unsettled, Outcome::Unknown)
                        }
                    });
                }
                let _ = Box::pin(background::help(shared, &entry)).await;
                sleep(pause.min(left - POLLS[0])).await;
                pause = (pause * 2).min(POLLS[1]);
                None
            }
            // No entry that could be delivered exists.
            _ if write.call.is_unfit() => {
                return caller.tell(run_unrecorded(shared, &write.engine, &mut write.call).await);
            }
            _ if problem.is_some() || Instant::now() >= write.deadline => {
                let is_in_doubt =
                    write.age.is_some() || matches!(repeat, Some(Repeat::Replace(_, Some(_))));
                let outcome = if is_in_doubt { Outcome::Unknown } else { Outcome::Failed };
                return caller.tell(Called::refused(
                    None,
                    problem.unwrap_or(Refusal::Unavailable),
                    outcome,
                ));
            }
            Some(Repeat::Reopen(entry, salt)) => {
                write.summary.salt = salt;
                Some(Place::Reopened(entry))
            }
            Some(Repeat::Replace(entry, first_sent)) => Some(Place::Replacing(entry, first_sent)),
            None => Some(Place::New),
        };
    }
}

fn accepted(status: &Status) -> Called {
    Called { id: Some(status.id), reply: Reply::Accepted(status.accepted()) }
}

/// The entry for `write` in `place`, before anyone holds it.
fn draft(shared: &Shared, write: &NewWrite, place: &Place) -> Result<Entry, StoreError> {
    let (now, mut record) = (shared.store.now(), write.record.clone());
    (record.opened_at, record.body_hash) = (now, write.body_hash(&write.summary));
    (record.headers_hash, record.has_key) =
        (write.headers_hash(&write.summary), write.key_hash.is_some());
    let (id, created_at, step) = match place {
        Place::Reopened(old) => {
            (record.attempts, record.notices) = (old.record.attempts, old.record.notices);
            record.history.clone_from(&old.record.history);
            record.is_successor = old.record.is_successor;
            let is_remembered = old.record.key_expires(&old.record.contract) > Some(now);
            record.first_sent =
                old.record.first_sent.filter(|_| record.is_successor || is_remembered);
            (old.id, old.created_at, old.step)
        }
        _ => (EntryId::new(now)?, now, 0),
    };
    let how = match place {
        Place::Reopened(_) => "opened again by a repeat",
        _ if record.is_accepted => "accepted",
        _ => "received",
    };
    record.note(now, &shared.process.name, how);
    if let Some(age) = write.age {
        record.add_doubt(now - age, now);
        record.note(
            now,
            &shared.process.name,
            "its caller says that it may have been applied before",
        );
    }
    if let Place::Replacing(old, Some(first_sent)) = place {
        record.add_doubt(*first_sent, now);
        (record.is_successor, record.first_sent_header) = (true, old.record.first_sent_header);
        record.note(
            now,
            &shared.process.name,
            "it may have been applied before, under other credentials",
        );
    }
    let (token, state) = (shared.process.idle_token(), State::Pending);
    let mut entry = Entry {
        id,
        token,
        step,
        owner: None,
        state,
        created_at,
        due_at: Some(now),
        ends_at: now,
        record,
    };
    entry.keep_in_progress();
    Ok(entry)
}

/// Makes the write's entry durable. If it is to be sent at once, the same commit records its first attempt.
async fn enter<'a>(
    shared: &Arc<Shared>,
    write: &mut NewWrite,
    place: Place,
    lane: &Arc<Lane>,
    caller: &'a Caller,
) -> Result<Entered<'a>, NotEntered> {
    let store = &shared.store;
    let unready = |error: StoreError| {
        tracing::error!(target: observe::TARGET, "the journal cannot be written: {error}");
        NotEntered::Failed(None)
    };
    timeout_at(write.deadline.into(), store.ready())
        .await
        .unwrap_or_else(|_| Err(StoreError::timed_out()))
        .map_err(unready)?;
    if write.call.is_unfit() || shared.counts.backlog() >= shared.settings.max_backlog {
        return Err(NotEntered::Full);
    }
    let mut entry = draft(shared, write, &place).map_err(unready)?;
    let request = write.seal_request(&shared.keys, &entry.id).map_err(unready)?;
    let summary = write.summary.seal(&shared.keys, &entry.id).map_err(unready)?;

    let (is_accepted, record) = (entry.record.is_accepted, &entry.record);
    let is_live = !is_accepted || (write.is_awaited && !lane.is_down());
    // An accepted write that starts in doubt gets whichever step the background finds safe.
    let may_start = !is_accepted || !record.is_in_doubt();
    let slot = (may_start && !is_live && shared.settings.has_background)
        .then(|| lane.try_slot())
        .flatten();
    let mut round = None;
    if may_start && (is_live || slot.is_some()) {
        let kind = if is_accepted { round::Kind::Delivery } else { round::Kind::Live };
        round::continue_from(&mut write.call, &entry, &record.contract, store.now(), kind);
        let send_until = record.deliver_until(&record.contract).filter(|_| is_accepted);
        let hold = Hold::new(shared, entry.clone(), shared.process.token());
        let round = round.insert(Round::new(
            hold,
            caller,
            send_until,
            SentWith::new(&write.call, write.headers_hash(&write.summary)),
        ));
        round.open_attempt(write.deadline);
        round.hold.advance();
    }
    // Nothing has been sent when the caller is told this.
    let status = Status::of(&entry);
    let entry = round.as_mut().map_or(&mut entry, |round| &mut round.hold.entry);
    let takes_key_from =
        if let Place::Replacing(old, _) = &place { Some((old.id, old.token)) } else { None };
    let written = async {
        if let Place::Reopened(old) = &place {
            return store
                .update(entry, old.token, Some(Secrets { request: Some(request), answer: None }))
                .await;
        }
        let new = NewEntry { key_hash: write.key_hash, takes_key_from, summary, request };
        store.insert(entry, new).await
    };
    let error = match timeout_at(write.deadline.into(), written).await {
        Ok(Ok(true)) => {
            shared.counts.backlog.fetch_add(1, Relaxed);
            return Ok(Entered { status, round: round.map(|round| (round, slot)) });
        }
        Ok(Ok(false)) => return Err(NotEntered::Taken),
        Ok(Err(error)) => error,
        Err(_) => StoreError::timed_out(),
    };
    observe::unwritten(entry, &error);
    if error.kind() == Kind::Full {
        return Err(NotEntered::Full);
    }
    if was_rolled_back(&error) {
        return Err(NotEntered::Failed(None));
    }
    if let Some(round) = round {
        round.abandon();
    }
    Err(NotEntered::Failed(Some(status.id)))
}

/// Runs the first round of a write that has its entry, and tells its caller in time.
async fn proceed(
    shared: &Arc<Shared>,
    write: Box<NewWrite>,
    entered: Entered<'_>,
    lane: &Arc<Lane>,
    caller: &Caller,
) {
    let NewWrite { engine, call, record, accept_at, is_awaited, summary, body_digest, .. } = *write;
    let Entered { mut status, round } = entered;
    if !is_awaited {
        caller.tell(accepted(&status));
    }
    let first_round = async {
        let Some((round, slot)) = round else { return background::wake(shared, lane) };
        let streamed = record.lacks_body.then_some((body_digest, summary));
        Box::pin(round.run(Job {
            engine: &engine,
            call,
            contract: &record.contract,
            lane,
            slot,
            streamed,
        }))
        .await;
    };
    let Some(accept_at) = accept_at.filter(|_| is_awaited) else { return first_round.await };
    let mut first_round = std::pin::pin!(first_round);
    if timeout_at(accept_at.into(), &mut first_round).await.is_err() {
        status.state = State::InDoubt;
        caller.tell(accepted(&status));
        first_round.await;
    }
    let _ = timeout_at(accept_at.into(), Box::pin(wait_for_end(shared, &mut status, caller))).await;
    caller.tell(accepted(&status));
}

/// Tells the caller how the background has ended its entry, and keeps `status` up to date meanwhile.
async fn wait_for_end(shared: &Arc<Shared>, status: &mut Status, caller: &Caller) {
    let mut pause = POLLS[0];
    while caller.is_waiting() {
        if let Ok(Some(found)) = shared.store.get_with_answer(&status.id).await {
            *status = Status::of(&found.entry);
            let reply = match (stored_answer(&shared.keys, &found), status.state) {
                (Some((outcome, response)), _) => Some(Reply::Stored(outcome, response)),
                (None, State::Failed) => Some(Reply::Refused(Refusal::Failed, Outcome::Failed)),
                (None, State::Unknown) => {
                    Some(Reply::Refused(Refusal::Unsettled, Outcome::Unknown))
                }
                _ => None,
            };
            if let Some(reply) = reply {
                return caller.tell(Called { id: Some(status.id), reply });
            }
            let _ = background::help(shared, &found.entry).await;
        }
        sleep(pause).await;
        pause = (pause * 2).min(POLLS[1]);
    }
}
