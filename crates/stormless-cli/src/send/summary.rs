//! How `send` ended: its exit code, its last words and the file of `--report`.

use std::{fmt, io, io::Write, time::SystemTime};

use http::StatusCode;
use serde_json::{Value, json};
use stormless::{AttemptRecord, CheckRecord, Key, Outcome, Report, StopReason};
use stormless_core::{__private::ProbeInternals, http::date, time::millis};
use stormless_sidecar::BoxError;

use super::{advice::Advice, sent_log::SentLog};
use crate::{exit::Exit, output_file::OutputFile};

#[derive(Default)]
pub struct SendSummary {
    /// One for each call that has ended. There are several only after redirects.
    reports: Vec<Report>,
    status: Option<StatusCode>,
    is_calling: bool,
    /// Whether the last response was taken whole, unless it broke off or could not be written.
    delivery: Option<bool>,
    has_failed: bool,
}

impl SendSummary {
    pub fn calling(&mut self) {
        (self.is_calling, self.status) = (true, None);
    }

    pub fn called(&mut self, report: Report, status: Option<StatusCode>) {
        self.reports.push(report);
        (self.is_calling, self.status) = (false, status);
    }

    pub fn delivered(&mut self, result: Result<bool, BoxError>) {
        match result {
            Ok(is_whole) => self.delivery = Some(is_whole),
            Err(error) => self.fail(format_args!("{error}")),
        }
    }

    pub fn interrupted(&mut self) {
        self.fail(format_args!("interrupted"));
    }

    pub fn fail(&mut self, why: fmt::Arguments<'_>) {
        self.has_failed = true;
        tracing::warn!("{why}");
    }

    /// The report of the last call, unless that was interrupted.
    fn last(&self) -> Option<&Report> {
        self.reports.last().filter(|_| !self.is_calling)
    }

    fn outcome(&self, sent_log: &SentLog, is_taken_up: bool) -> Outcome {
        let Some(report) = self.last() else {
            let may_be_written =
                sent_log.sent().probes.iter().any(|probe| probe.is_write() && !probe.revoke());
            return if may_be_written || is_taken_up { Outcome::Unknown } else { Outcome::Failed };
        };
        // A write whose answer broke off must not exit as one that may simply be run again.
        let is_lost =
            self.delivery.is_none() && self.status.is_some_and(|status| status.as_u16() < 400);
        match report.outcome() {
            Outcome::Answered if is_lost && report.safety().is_write() => Outcome::Unknown,
            Outcome::Answered if is_lost => Outcome::Failed,
            outcome => outcome,
        }
    }

    /// `taken_up` is the time given with `--first-sent`.
    pub fn close(
        self,
        sent_log: &SentLog,
        taken_up: Option<SystemTime>,
        advice: &Advice,
        file: Option<OutputFile>,
    ) -> Exit {
        let outcome = self.outcome(sent_log, taken_up.is_some());
        let sent = sent_log.sent();
        let key = self.last().map_or(sent.key.as_ref(), Report::key);
        let first_sent = self.last().and_then(Report::first_sent).or(taken_up).or(sent.first_sent);
        let first_sent = first_sent.filter(|_| outcome == Outcome::Unknown).map(date::format);

        let report = self.to_json(outcome, key, first_sent.as_deref(), sent.probes.len());
        let is_reported = file.is_some_and(|file| {
            // The exit code still tells the outcome, which matters more.
            write(file, &report)
                .inspect_err(|error| tracing::error!("cannot write the file of --report: {error}"))
                .is_ok()
        });
        if let Some(first_sent) = first_sent {
            advice.give(self.last(), &first_sent, key, sent_log.is_key_generated && !is_reported);
        }
        let is_success =
            |status: StatusCode| status.is_success() || matches!(status.as_u16(), 303 | 304);
        match (outcome, self.status) {
            (Outcome::Unknown, _) => Exit::Unknown,
            (Outcome::Applied, _) => Exit::Success,
            _ if self.last().is_some_and(|report| report.why_unfit().is_some()) => Exit::Usage,
            (Outcome::Answered, Some(status)) if is_success(status) && !self.has_failed => {
                Exit::Success
            }
            (Outcome::Answered, Some(status)) if !is_success(status) => {
                tracing::warn!("answered with {status}");
                Exit::Failure
            }
            _ => Exit::Failure,
        }
    }

    fn to_json(
        &self,
        outcome: Outcome,
        key: Option<&Key>,
        first_sent: Option<&str>,
        begun: usize,
    ) -> Value {
        let records = self.reports.iter().flat_map(Report::attempts);
        let mut attempts: Vec<_> =
            (1..).zip(records).map(|(number, record)| attempt(number, record)).collect();
        // Of an interrupted call's attempts, only their number is known.
        attempts.extend((attempts.len() + 1..=begun).map(|number| json!({ "number": number })));
        let last = self.last();
        json!({
            "outcome": outcome.as_str(),
            "stop": last.and_then(Report::stop_reason).map(StopReason::as_str),
            "status": self.status.map(|status| status.as_u16()),
            "complete": self.delivery == Some(true),
            "key": key.map(Key::expose),
            "first_sent": first_sent,
            "retry_after_ms": last.and_then(Report::retry_after).map(millis),
            "correlation_id": last.and_then(Report::correlation_id),
            "attempts": attempts,
            "checks": last.map_or(&[][..], Report::checks).iter().map(check).collect::<Value>(),
        })
    }
}

fn attempt(number: usize, record: &AttemptRecord) -> Value {
    json!({
        "number": number,
        "status": record.status().map(|status| status.as_u16()),
        "fault": record.signal().fault().map(|fault| fault.as_str()),
        "not_applied": record.was_not_applied(),
        "started_ms": millis(record.started()),
        "duration_ms": millis(record.duration()),
        "pause_ms": record.pause().map(millis),
    })
}

fn check(record: &CheckRecord) -> Value {
    json!({
        "found": record.found().as_str(),
        "status": record.status().map(|status| status.as_u16()),
        "started_ms": millis(record.started()),
        "duration_ms": millis(record.duration()),
    })
}

fn write(file: OutputFile, report: &Value) -> io::Result<()> {
    file.restart()?.write_all(format!("{report:#}\n").as_bytes())?;
    file.commit()
}
