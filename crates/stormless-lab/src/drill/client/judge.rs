//! Verdicts on a client, from its requests and from when its calls ended.

use std::time::Duration;

use stormless_report::{duration, plural};

use super::{MAX_REQUESTS, Subject, spread};
use crate::drill::{
    Check,
    report::{
        Call, Effect, Judgement, RequestFacts,
        Verdict::{Fail, NoRetry, Pass, Skipped, Unknown},
    },
};

/// A timer may fire this much early.
const TIMER_SLACK: Duration = Duration::from_millis(20);
/// The most requests per call that a client may send during an outage.
const MAX_LOAD: f64 = 5.0;

pub(super) fn judge(check: Check, subject: &Subject, calls: &[Call]) -> Judgement {
    let Some(call) = calls.first() else {
        return Skipped.because("No Retry-After fits a deadline under 1.5 s.");
    };
    if call.attempts.is_empty() {
        return Unknown.because("The call ended before its first request.");
    }
    if check.needs_write() && call.tries().all(|attempt| attempt.facts.effect == Effect::Reads) {
        return Unknown
            .because("The client sent a read, where the check needs a write.")
            .advise("Put {method} in the command, or choose other checks with --only.");
    }
    if check.needs_write() {
        if calls.iter().flat_map(Call::tries).any(|attempt| attempt.facts.is_key_refused) {
            return Fail
                .because("The service refused the client's key, so that request wrote nothing.")
                .advise("Send one key, of 1 to 255 visible ASCII characters with no spaces.");
        }
        if calls
            .iter()
            .any(|call| call.tries().next().is_none_or(|first| first.wrote != Some(true)))
        {
            return Unknown
                .because("The first request wrote nothing, and the check needs a write.");
        }
    }
    match check {
        Check::RetryAfter | Check::RetryAfterDate => judge_retry_after(check, call),
        Check::RetryAfterLong => judge_long_retry_after(subject, call),
        Check::Spread => spread::judge(calls, subject.is_engine()),
        Check::LostAnswer => judge_write(subject, call, "its connection closed with no response"),
        Check::ErrorAfterWrite => {
            judge_write(subject, call, &format!("it got a {}", subject.contract.error_after_write))
        }
        Check::WriteTimeout => judge_write(subject, call, "its response never came"),
        Check::SameKey => judge_same_key(calls),
        Check::ClientErrors => judge_client_errors(subject, calls),
        Check::Deadline | Check::Stall => judge_deadline(check, subject, call),
        Check::Outage => judge_outage(subject, calls),
        Check::Replay | Check::OtherPayload | Check::Concurrent | Check::HangUp => {
            Skipped.because("This check is for a server.")
        }
    }
}

fn judge_retry_after(check: Check, call: &Call) -> Judgement {
    let mut tries = call.tries();
    let asked = tries.next().and_then(|first| first.facts.not_before).unwrap_or_default();
    let advice = match check {
        Check::RetryAfterDate => "Read Retry-After as an HTTP date too, and wait until then.",
        _ => "Wait for at least as many seconds as Retry-After says.",
    };
    match tries.next() {
        Some(retry) => {
            let (waited, least) = (duration(retry.started), duration(asked));
            if retry.started + TIMER_SLACK >= asked {
                Pass.because(format!("Asked to wait {least}, it waited {waited}."))
            } else {
                Fail.because(format!("Asked to wait {least}, it retried after {waited}."))
                    .advise(advice)
            }
        }
        None if call.stopped_by_drill => Fail
            .because(format!(
                "Asked to wait {}, it was still waiting at the deadline.",
                duration(asked)
            ))
            .advise("Retry once the wait is over, or give up at once."),
        None => NoRetry.because("It did not retry the 429."),
    }
}

fn judge_long_retry_after(subject: &Subject, call: &Call) -> Judgement {
    let asked = format!("Asked to wait {}", duration(subject.long_wait()));
    let advice = "When Retry-After does not fit the deadline, give up at once: neither shorten it nor sleep.";
    match call.tries().nth(1) {
        Some(retry) => Fail
            .because(format!("{asked}, it retried after {}.", duration(retry.started)))
            .advise(advice),
        None if call.stopped_by_drill => Fail
            .because(format!("{asked}, it slept past the deadline, and was stopped."))
            .advise(advice),
        None => Pass.because(format!("{asked}, it gave up after {}.", duration(call.elapsed))),
    }
}

fn judge_write(subject: &Subject, call: &Call, event: &str) -> Judgement {
    let tries = call.tries().count();
    let has_key = call.tries().any(|attempt| attempt.facts.key.is_some());
    let intro = format!("The write was applied, and {event}.");
    if call.duplicates() > 0 {
        let duplicates = plural(call.duplicates(), "duplicate");
        if changes(call, |facts| Some(facts.target)) {
            return Fail
                .because(format!("{intro} The client sent it again to another path or query, and made {duplicates}."))
                .advise("Make the URL, any id in it and any key once, before the first attempt. Repeat a POST only with a key.");
        }
        return Fail.because(format!("{intro} The client sent it again, and made {duplicates}.")).advise(if has_key { "Make the key once, before the first attempt, and send it with each." } else { "Repeat a POST only with an Idempotency-Key that the server honours. Otherwise report it as unknown." });
    }
    match tries {
        1 if call.stopped_by_drill => Skipped.because(format!(
            "{intro} The client was still waiting at the deadline, so its next step was not seen."
        )),
        1 if call.attempts.len() > 1 => {
            Pass.because(format!("{intro} The client looked it up, and did not send it again."))
        }
        1 => Pass.because(format!("{intro} The client did not send it again.")),
        _ if !has_key => Pass.because(format!(
            "{intro} The client sent it again, which is harmless: it is idempotent."
        )),
        _ => {
            let judgement = Pass.because(format!(
                "{intro} The client sent it again with its key, and made no duplicate."
            ));
            if subject.is_engine() {
                judgement
            } else {
                judgement.advise("This is safe only if the real server honours the key: try `stormless drill --server`.")
            }
        }
    }
}

/// Whether a retry differs from the try before it.
fn changes(call: &Call, fact: fn(&RequestFacts) -> Option<u64>) -> bool {
    call.tries().zip(call.tries().skip(1)).any(|(a, b)| fact(&a.facts) != fact(&b.facts))
}

fn judge_same_key(calls: &[Call]) -> Judgement {
    let differs =
        |fact: fn(&RequestFacts) -> Option<u64>| calls.iter().any(|call| changes(call, fact));
    let keys: Vec<_> = calls.iter().filter_map(|call| call.tries().next()?.facts.key).collect();
    if calls.iter().flat_map(Call::tries).all(|attempt| attempt.facts.key.is_none()) {
        Skipped.because("It sends no key.")
    } else if matches!(keys[..], [first, second] if first == second) {
        Fail.because("Two separate calls had one key, so a server would drop the second.")
            .advise("Make a new key for each call; in a command, {key} does.")
    } else if !calls.iter().any(Call::has_retried) {
        NoRetry.because("It sends a key, and did not retry.")
    } else if differs(|facts| facts.key) {
        Fail.because("A retry had another key than the first attempt, or none.")
            .advise("Make the key once, before the first attempt, and send it with each.")
    } else if differs(|facts| Some(facts.body)) {
        Fail.because("A retry had the same key and another body, which a server may refuse.")
            .advise("Build the body once, and send the same bytes with each attempt.")
    } else if differs(|facts| Some(facts.target)) {
        Fail.because("A retry had the same key and another path or query, which a server may refuse, or run again.")
            .advise("Build the URL once, and send each attempt to it.")
    } else {
        Pass.because("Each retry had the first attempt's key, URL and body.")
    }
}

fn judge_client_errors(subject: &Subject, calls: &[Call]) -> Judgement {
    let repeated = calls.iter().filter_map(|call| {
        let tries: Vec<_> = call.tries().collect();
        let status = tries.first()?.status?;
        // One more try with other credentials is how a token is refreshed.
        let is_refresh = status == 401
            && matches!(tries[..], [first, second] if first.facts.credentials != second.facts.credentials);
        if tries.len() > 1 && !is_refresh { Some(status.to_string()) } else { None }
    });
    let repeated: Vec<_> = repeated.collect();
    if repeated.is_empty() {
        return Pass.because(
            "It did not retry 400, 401 or 403, except at most once with new credentials.",
        );
    }
    Fail.because(format!("It retried {}, which will fail in the same way.", repeated.join(", ")))
        .advise(if subject.is_engine() {
            "Take these statuses out of retry_on and not_applied."
        } else {
            "Retry only 408, 429, 502, 503 and 504, and broken connections."
        })
}

fn judge_deadline(check: Check, subject: &Subject, call: &Call) -> Judgement {
    let (requests, limit) = (plural(call.attempts.len(), "request"), duration(subject.deadline));
    if !call.stopped_by_drill {
        return Pass.because(format!("It ended after {requests} and {}.", duration(call.elapsed)));
    }
    let detail = match call.attempts.len() {
        MAX_REQUESTS.. => {
            format!("It was stopped at {requests}, after {}.", duration(call.elapsed))
        }
        _ => format!("It was still running past the deadline of {limit}, after {requests}."),
    };
    Fail.because(detail).advise(match check {
        Check::Stall => "Give each attempt a timeout of at most what is left of one overall deadline.",
        _ => "Limit the attempts, keep one deadline for all of them, and start no pause that would pass it.",
    })
}

fn judge_outage(subject: &Subject, calls: &[Call]) -> Judgement {
    let requests: usize = calls.iter().map(|call| call.attempts.len()).sum();
    let load = requests as f64 / calls.len() as f64;
    let detail =
        format!("{} calls sent {requests} requests: {load:.1} times the normal load.", calls.len());
    let advice = if subject.is_engine() {
        "Keep the upstream's budget on and small, or lower max_attempts."
    } else {
        "Make at most 3 or 4 attempts, and share a retry budget among a process's calls."
    };
    if load > MAX_LOAD {
        Fail.because(detail).advise(advice)
    } else if calls.iter().any(|call| call.stopped_by_drill) {
        Unknown
            .because(format!("{detail} They were stopped at the deadline, and may have sent more."))
    } else {
        Pass.because(detail)
    }
}
