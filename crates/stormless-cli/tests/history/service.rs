//! The service. It knows nothing of keys, misbehaves as the seed says, and keeps the ledger.

use std::{
    collections::{HashMap, HashSet},
    sync::{
        Arc, Mutex,
        atomic::{AtomicU64, Ordering::SeqCst},
    },
    time::Instant,
};

use http::{Method, Response, request::Parts};
use tokio::time::sleep;

use crate::{
    arms::Arm,
    ms,
    writes::{Write, dice},
};

/// What the service does with one request.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Action {
    Apply,
    /// Applies it before its body has arrived, and answers at once.
    ApplyOnHead,
    /// Applies it after the attempt has timed out, whether or not anyone still listens.
    ApplyLate,
    ApplyThenStall,
    ApplyThenReset,
    ApplyThenCutBody,
    ApplyThen503,
    /// Answers 402.
    Decline,
    /// Answers 307.
    Redirect,
    Reset,
    /// Answers 503 with no proof.
    Fail,
    /// Answers 503 with proof.
    FailWithProof,
    /// Answers 429.
    Throttle,
    /// Answers 401 before it has read the body, and closes.
    RejectEarly,
    /// Refuses the HTTP/2 stream.
    RefuseStream,
}

impl Action {
    pub fn applies(self) -> bool {
        use Action::*;
        matches!(
            self,
            Apply
                | ApplyOnHead
                | ApplyLate
                | ApplyThenStall
                | ApplyThenReset
                | ApplyThenCutBody
                | ApplyThen503
        )
    }

    /// Whether the guard may let the key run again after this.
    pub fn frees_key(self) -> bool {
        matches!(
            self,
            Self::FailWithProof | Self::Throttle | Self::RejectEarly | Self::RefuseStream
        )
    }

    pub fn status(self) -> Option<u16> {
        match self {
            Self::ApplyThenReset | Self::Reset | Self::RefuseStream => None,
            Self::ApplyThen503 | Self::Fail | Self::FailWithProof => Some(503),
            Self::Decline => Some(402),
            Self::Redirect => Some(307),
            Self::Throttle => Some(429),
            Self::RejectEarly => Some(401),
            _ => Some(201),
        }
    }
}

/// A line of the ledger.
#[derive(Clone, Debug)]
pub struct Run {
    pub path: String,
    pub action: Action,
    /// No other run has this. It is in the response's body.
    pub receipt: u64,
    #[expect(dead_code, reason = "it is printed with a history")]
    pub at_ms: u128,
}

/// How a connection is to end a request.
pub enum Reply {
    Whole(Response<String>),
    /// The head and the body, and then a reset before the stated length is reached.
    Cut(Response<String>),
    Reset,
    RefuseStream,
}

pub struct Service {
    pub arm: Arm,
    pub seed: u64,
    pub started: Instant,
    receipts: AtomicU64,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    ledger: HashMap<u64, Vec<Run>>,
    arrivals: HashMap<u64, u64>,
    /// Those of the applied writes that have one, for the status endpoint.
    references: HashSet<String>,
}

impl Service {
    pub fn new(arm: &Arm, seed: u64) -> Arc<Self> {
        let (receipts, state) = Default::default();
        Arc::new(Self { arm: arm.clone(), seed, started: Instant::now(), receipts, state })
    }

    pub fn take_ledger(&self) -> HashMap<u64, Vec<Run>> {
        std::mem::take(&mut self.state.lock().unwrap().ledger)
    }

    /// Handles a request. `body` gives the body's length, unless it breaks off.
    pub async fn handle(
        self: Arc<Self>,
        head: Parts,
        is_http2: bool,
        body: impl Future<Output = Option<usize>>,
    ) -> Reply {
        if head.method != Method::POST {
            return self.look_up(&head);
        }
        let id = head.headers["x-write"].to_str().unwrap().parse().unwrap();
        let action = self.choose(id, head.uri.path(), is_http2);
        if !matches!(action, Action::ApplyOnHead | Action::RejectEarly | Action::RefuseStream) {
            let Some(length) = body.await else { return Reply::Reset };
            assert_eq!(length, Write::new(&self.arm, self.seed, id).bytes().len(), "write {id}");
        }
        if action != Action::ApplyLate {
            return self.carry_out(id, &head, action).await;
        }
        // In a task of its own, which a hang-up does not stop.
        let late = tokio::spawn(async move {
            sleep(ms(800)).await;
            self.carry_out(id, &head, action).await
        });
        late.await.unwrap_or(Reply::Reset)
    }

    fn choose(&self, id: u64, path: &str, is_http2: bool) -> Action {
        let arrival = {
            let mut state = self.state.lock().unwrap();
            let arrivals = state.arrivals.entry(id).or_default();
            *arrivals += 1;
            *arrivals
        };
        let is_moved = dice(self.seed, id, 0).u8(..25) == 0 && !path.starts_with("/moved");
        let may_act_on_head = self.arm.allows_acting_on_head();
        // Some writes meet little but refusals, so that attempts run out.
        let is_unlucky = dice(self.seed, id, 0).u8(..10) == 9;
        match dice(self.seed, id, arrival).u8(..100) {
            ..20 if self.arm.only_go_aways && may_act_on_head => Action::ApplyOnHead,
            _ if self.arm.only_go_aways => Action::Apply,
            30..60 if is_unlucky => Action::FailWithProof,
            60.. if is_unlucky => Action::Throttle,
            0 => Action::Reset,
            1 => Action::Fail,
            2..5 => Action::FailWithProof,
            5..8 => Action::Throttle,
            8..10 => Action::RejectEarly,
            10..14 if is_http2 => Action::RefuseStream,
            _ if is_moved => Action::Redirect,
            14..17 => Action::Decline,
            17..19 => Action::ApplyLate,
            19 => Action::ApplyThenStall,
            20 => Action::ApplyThenReset,
            21 => Action::ApplyThenCutBody,
            22 => Action::ApplyThen503,
            23..26 if may_act_on_head => Action::ApplyOnHead,
            _ => Action::Apply,
        }
    }

    async fn carry_out(&self, id: u64, head: &Parts, action: Action) -> Reply {
        let (path, receipt) = (head.uri.path().to_owned(), self.receipts.fetch_add(1, SeqCst));
        let mut response = Response::builder().status(action.status().unwrap_or(500));
        match (action, head.headers.get("stormless-attempt-id")) {
            (Action::Redirect, _) => {
                response = response.header("location", format!("/moved{path}"))
            }
            (Action::FailWithProof, Some(id)) => {
                response = response.header("stormless-not-applied", id)
            }
            _ => {}
        }
        {
            let mut state = self.state.lock().unwrap();
            if let Some(reference) = head.headers.get("x-reference").filter(|_| action.applies()) {
                state.references.insert(reference.to_str().unwrap().to_owned());
            }
            let at_ms = self.started.elapsed().as_millis();
            state.ledger.entry(id).or_default().push(Run { path, action, receipt, at_ms });
        }
        if action == Action::ApplyThenStall {
            sleep(ms(900)).await;
        }
        let response = response.body(format!("receipt {receipt}")).unwrap();
        match action {
            Action::Reset | Action::ApplyThenReset => Reply::Reset,
            Action::RefuseStream => Reply::RefuseStream,
            Action::ApplyThenCutBody => Reply::Cut(response),
            _ => Reply::Whole(response),
        }
    }

    /// The status endpoint. Like most routers, it takes one segment for a parameter.
    fn look_up(&self, head: &Parts) -> Reply {
        let segment = head.uri.path().strip_prefix("/references/").filter(|it| !it.contains('/'));
        let is_there = segment.is_some_and(|segment| {
            let reference = percent_encoding::percent_decode_str(segment).decode_utf8_lossy();
            self.state.lock().unwrap().references.contains(&*reference)
        });
        let response = Response::builder().status(if is_there { 200 } else { 404 });
        Reply::Whole(response.body(String::new()).unwrap())
    }
}
