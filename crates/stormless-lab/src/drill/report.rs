//! What a drill saw, and its verdicts. These types are also the JSON report.

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::Range,
    time::Duration,
};

use serde::{Serialize, Serializer};

use super::Check;

/// The report of a whole drill.
#[derive(Debug, Serialize)]
pub struct DrillReport {
    /// What the verdicts add up to.
    pub result: Overall,
    pub(super) sections: Vec<Section>,
    /// What the drill assumed, or could not see.
    pub(super) notes: Vec<String>,
}

/// What a drill's verdicts add up to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Overall {
    /// No check failed.
    Pass,
    /// No check failed, but the client did not retry where it could have.
    NeverRetries,
    /// No check failed, but one was inconclusive, or none could be run.
    Unknown,
    /// A check failed.
    Fail,
}

/// The verdicts on one client, endpoint or server.
#[derive(Debug, Serialize)]
pub struct Section {
    pub(super) subject: String,
    #[serde(rename = "deadline_ms", serialize_with = "millis")]
    pub(super) deadline: Duration,
    pub(super) never_retries: bool,
    pub(super) checks: Vec<CheckReport>,
}

/// The verdict of one check, with the calls that it is based on.
#[derive(Debug, Serialize)]
pub(super) struct CheckReport {
    pub check: Check,
    #[serde(flatten)]
    pub judgement: Judgement,
    pub requests: usize,
    /// `None` if it cannot be known from outside the server.
    pub writes: Option<usize>,
    pub duplicates: Option<usize>,
    /// The duration of the longest call.
    #[serde(rename = "elapsed_ms", serialize_with = "millis")]
    pub elapsed: Duration,
    pub stops: BTreeMap<&'static str, usize>,
    pub calls: Vec<Call>,
}

/// A verdict with its explanation.
#[derive(Debug, Serialize)]
pub(super) struct Judgement {
    pub verdict: Verdict,
    pub detail: String,
    pub advice: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub(super) enum Verdict {
    Pass,
    Fail,
    /// The check is about retries, and there were none.
    NoRetry,
    /// The check does not apply.
    Skipped,
    Unknown,
}

/// One call of the client. All its times count from its first request.
#[derive(Debug, Default, Serialize)]
pub(super) struct Call {
    pub attempts: Vec<Attempt>,
    #[serde(rename = "elapsed_ms", serialize_with = "millis")]
    pub elapsed: Duration,
    /// It was still running, and the drill ended it.
    pub stopped_by_drill: bool,
    /// The periods in which the drill itself was not scheduled, as on a busy machine.
    #[serde(skip)]
    pub stalls: Vec<Range<Duration>>,
    #[serde(flatten)]
    pub client_result: ClientResult,
}

/// What the client reported about its call. It is shown, but no verdict depends on it.
#[derive(Clone, Copy, Debug, Default, Serialize)]
pub(super) struct ClientResult {
    pub exit_code: Option<i32>,
    pub outcome: Option<&'static str>,
    pub stop: Option<&'static str>,
}

#[derive(Clone, Debug, Default, Serialize)]
pub(super) struct Attempt {
    #[serde(rename = "started_ms", serialize_with = "millis")]
    pub started: Duration,
    #[serde(rename = "ended_ms", serialize_with = "millis")]
    pub ended: Duration,
    pub status: Option<u16>,
    /// Whether the service applied it, where that is known.
    pub wrote: Option<bool>,
    #[serde(skip)]
    pub facts: RequestFacts,
}

/// What the verdicts need to know about a request. Values that may be secret are hashed.
#[derive(Clone, Debug, Default)]
pub(super) struct RequestFacts {
    /// Whether it asks about the call's write. Such a request does not count as a retry.
    pub is_status_check: bool,
    pub effect: Effect,
    pub key: Option<u64>,
    pub is_key_refused: bool,
    /// A hash of the path and query.
    pub target: u64,
    pub body: u64,
    pub credentials: u64,
    /// The earliest time for the next request, if the response had a `Retry-After`.
    pub not_before: Option<Duration>,
}

/// What running a request does.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Effect {
    #[default]
    Reads,
    Overwrites,
    Creates,
}

impl DrillReport {
    pub(super) fn new(sections: Vec<Section>, notes: Vec<String>) -> Self {
        let verdicts = || sections.iter().flat_map(|section| &section.checks);
        let has = |verdict| verdicts().any(|finding| finding.judgement.verdict == verdict);
        let result = if has(Verdict::Fail) {
            Overall::Fail
        } else if has(Verdict::Unknown) || !(has(Verdict::Pass) || has(Verdict::NoRetry)) {
            Overall::Unknown
        } else if sections.iter().all(|section| section.never_retries) {
            Overall::NeverRetries
        } else {
            Overall::Pass
        };
        Self { result, sections, notes }
    }
}

impl CheckReport {
    /// Counts the requests, writes and duplicates of `calls`.
    pub fn new(check: Check, judgement: Judgement, calls: Vec<Call>) -> Self {
        let mut stops = BTreeMap::new();
        for stop in calls.iter().filter_map(|call| call.client_result.stop) {
            *stops.entry(stop).or_default() += 1;
        }
        Self {
            check,
            judgement,
            requests: calls.iter().map(|call| call.attempts.len()).sum(),
            writes: Some(calls.iter().map(|call| call.writes().count()).sum()),
            duplicates: Some(calls.iter().map(Call::duplicates).sum()),
            elapsed: calls.iter().map(|call| call.elapsed).max().unwrap_or_default(),
            stops,
            calls,
        }
    }
}

impl Verdict {
    pub fn because(self, detail: impl Into<String>) -> Judgement {
        Judgement { verdict: self, detail: detail.into(), advice: None }
    }
}

impl Judgement {
    pub fn advise(self, advice: impl Into<String>) -> Self {
        Self { advice: Some(advice.into()), ..self }
    }
}

impl Call {
    /// The first request and its retries.
    pub fn tries(&self) -> impl Iterator<Item = &Attempt> {
        self.attempts.iter().filter(|attempt| !attempt.facts.is_status_check)
    }

    pub fn has_retried(&self) -> bool {
        self.tries().nth(1).is_some()
    }

    fn writes(&self) -> impl Iterator<Item = &Attempt> {
        self.attempts.iter().filter(|attempt| attempt.wrote == Some(true))
    }

    /// The writes after the first. Repeating an idempotent write to the same target is not a
    /// duplicate.
    pub fn duplicates(&self) -> usize {
        let mut targets = BTreeSet::new();
        let is_new = |attempt: &&Attempt| {
            attempt.facts.effect == Effect::Creates || targets.insert(attempt.facts.target)
        };
        self.writes().filter(is_new).skip(1).count()
    }
}

impl Attempt {
    pub fn is_success(&self) -> bool {
        self.status.is_some_and(|status| status < 400)
    }
}

fn millis<S: Serializer>(time: &Duration, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.serialize_u64(stormless_core::time::millis(*time))
}
