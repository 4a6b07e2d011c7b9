//! Compares what callers were told with what the service did.

use std::{collections::HashMap, fmt};

use stormless::Outcome;

use crate::{
    callers::Verdict,
    service::Run,
    writes::{Protection, Write},
};

/// A call, or a later look-up, and how it ended.
#[derive(Clone, Debug)]
pub struct Event {
    pub path: String,
    pub is_look_up: bool,
    pub verdict: Verdict,
    #[allow(dead_code, reason = "it is printed with a history")]
    pub at_ms: u128,
}

/// All that happened to one write, once late requests have drained.
#[derive(Debug)]
pub struct History {
    pub write: Write,
    pub events: Vec<Event>,
    pub runs: Vec<Run>,
}

impl History {
    /// The promise that this history breaks, if any.
    fn violation(&self) -> Option<&'static str> {
        if self.runs.iter().filter(|run| run.action.applies()).count() > 1 {
            return Some("the write was applied twice");
        }
        let holds_key = |run: &&Run| !run.action.frees_key();
        let paths: Vec<_> = self.runs.iter().filter(holds_key).map(|run| &run.path).collect();
        let has_repeat = (0..paths.len()).any(|at| paths[..at].contains(&paths[at]));
        if has_repeat && self.write.protection == Protection::Key {
            return Some("the key ran twice at one URL");
        }
        self.events.iter().find_map(|event| self.false_verdict(event))
    }

    fn false_verdict(&self, event: &Event) -> Option<&'static str> {
        // A look-up speaks for a redirect's follow-up too, and a call only for its own URL.
        let runs = || self.runs.iter().filter(|run| event.is_look_up || run.path == event.path);
        let was_applied = runs().any(|run| run.action.applies());
        let Verdict { outcome, status, body, .. } = &event.verdict;
        let status = match (outcome, status) {
            (Outcome::Failed, _) if was_applied => return Some("`failed`, but it was applied"),
            (Outcome::Applied, _) if !was_applied => return Some("`applied`, but it never was"),
            (Outcome::Answered, None) => return Some("`answered`, with no response"),
            (Outcome::Answered, Some(status)) => *status,
            _ => return None,
        };
        if was_applied != (status == 201) {
            return Some("`answered`, with a status that is not what happened");
        }
        let is_its_response = |run: &Run| {
            run.action.status() == Some(status)
                && body.as_ref().is_none_or(|body| *body == format!("receipt {}", run.receipt))
        };
        // The guard turns down a malformed, cancelled or reused key by itself.
        let is_from_guard = matches!(status, 400 | 410 | 422)
            && body.as_ref().is_none_or(|body| body.contains("urn:stormless:key-"));
        if runs().any(is_its_response) || is_from_guard {
            None
        } else {
            Some("`answered`, with a response that is not the service's")
        }
    }
}

#[derive(Default)]
pub struct Tally {
    writes: u64,
    applied_by_service: u64,
    calls: HashMap<Outcome, u64>,
    /// The writes whose last call ended unknown, and that no look-up then settled.
    left_unknown: u64,
    pub violations: Vec<String>,
}

impl Tally {
    pub fn judge(&mut self, arm: &str, history: &History) {
        self.writes += 1;
        self.applied_by_service += u64::from(history.runs.iter().any(|run| run.action.applies()));
        let mut is_unknown = false;
        for Event { is_look_up, verdict, .. } in &history.events {
            if *is_look_up {
                is_unknown &= verdict.outcome == Outcome::Unknown;
            } else {
                *self.calls.entry(verdict.outcome).or_default() += 1;
                is_unknown = verdict.outcome == Outcome::Unknown;
            }
        }
        self.left_unknown += u64::from(is_unknown);
        if let Some(violation) = history.violation() {
            self.violations.push(format!("{arm}: {violation}\n{history:#?}"));
        }
    }

    pub fn add(&mut self, other: Self) {
        self.writes += other.writes;
        self.applied_by_service += other.applied_by_service;
        self.left_unknown += other.left_unknown;
        for (outcome, count) in other.calls {
            *self.calls.entry(outcome).or_default() += count;
        }
        self.violations.extend(other.violations);
    }

    pub fn count(&self, outcome: Outcome) -> u64 {
        self.calls.get(&outcome).copied().unwrap_or_default()
    }

    pub fn calls(&self) -> u64 {
        self.calls.values().sum()
    }

    /// How often each kind of violation came in each arm, with its first history.
    pub fn first_violations(&self) -> String {
        let mut kinds: Vec<(&str, &str, u64)> = Vec::new();
        for violation in &self.violations {
            let (kind, history) = violation.split_once('\n').unwrap_or((violation, ""));
            match kinds.iter_mut().find(|(known, ..)| *known == kind) {
                Some((.., count)) => *count += 1,
                None => kinds.push((kind, history, 1)),
            }
        }
        kinds
            .iter()
            .map(|(kind, history, count)| format!("{count} x {kind}\n{history}\n"))
            .collect()
    }
}

impl fmt::Display for Tally {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} writes, {} in the ledger; calls:", self.writes, self.applied_by_service)?;
        for outcome in [Outcome::Answered, Outcome::Applied, Outcome::Failed, Outcome::Unknown] {
            write!(f, " {} {outcome}", self.count(outcome))?;
        }
        write!(f, "; {} left unknown; {} violations", self.left_unknown, self.violations.len())
    }
}

#[test]
fn the_checker_notices_each_broken_promise() {
    use crate::{service::Action::*, writes::Payload};

    for (outcome, status, actions, expected) in [
        (Outcome::Answered, Some(201), &[Apply, Throttle][..], None),
        (Outcome::Unknown, None, &[Apply], None),
        (Outcome::Unknown, None, &[Apply, ApplyLate], Some("applied twice")),
        (Outcome::Unknown, None, &[Decline, Apply], Some("twice at one URL")),
        (Outcome::Failed, None, &[ApplyLate], Some("`failed`")),
        (Outcome::Applied, Some(200), &[Redirect], Some("`applied`")),
        (Outcome::Answered, None, &[Decline], Some("no response")),
        (Outcome::Answered, Some(401), &[RejectEarly, Apply], Some("not what happened")),
        (Outcome::Answered, Some(201), &[Throttle, Apply], Some("not the service's")),
    ] {
        let (key, body) = (String::new(), Some("receipt 0".into()));
        let verdict = Verdict { outcome, status, body, account: String::new() };
        let run = |(receipt, action): (u64, &_)| Run {
            path: "/".into(),
            action: *action,
            receipt,
            at_ms: 0,
        };
        let history = History {
            write: Write {
                id: 0,
                protection: Protection::Key,
                key,
                payload: Payload::Empty,
                is_hurried: false,
            },
            events: vec![Event { path: "/".into(), is_look_up: false, verdict, at_ms: 0 }],
            runs: (0..).zip(actions).map(run).collect(),
        };
        let found = history.violation();
        assert_eq!(found.is_some(), expected.is_some(), "{history:?}");
        assert!(found.unwrap_or_default().contains(expected.unwrap_or_default()), "{found:?}");
    }
}
