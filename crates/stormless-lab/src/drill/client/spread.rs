//! Decides whether a client's pauses have jitter, without mistaking the delays of a busy machine
//! for it.

use std::{
    ops::Range,
    time::{Duration, Instant},
};

use stormless_report::duration;

use crate::drill::{
    Check,
    fault_server::FaultServer,
    report::{
        Attempt, Call, CheckReport, Judgement,
        Verdict::{Fail, NoRetry, Pass, Unknown},
    },
};

pub(super) const CLIENTS: usize = 16;
pub(super) const FAILURES: usize = 3;
/// The time between the clients' starts, so that one stall of the machine delays few of them.
pub(super) const STAGGER: Duration = Duration::from_millis(40);
/// How many times the check is tried while the machine is too busy to measure it.
pub(super) const ROUNDS: usize = 3;

/// The smallest difference between pauses that counts as jitter and not as scheduling noise. It
/// grows within this range with the length of the pauses.
const MIN_SPREAD: Range<Duration> = Duration::from_millis(15)..Duration::from_millis(35);
/// Shorter pauses never count as jitter, since a busy machine alone can spread them this far.
const MIN_PAUSE: Duration = Duration::from_millis(40);
const TICK: Duration = Duration::from_millis(5);
/// A stall this near to a response or a request may have delayed it.
const NEAR: Duration = Duration::from_millis(15);

/// The clients' pauses before one retry. Only the middle half counts.
struct RetryRound {
    median: Duration,
    range: Duration,
    looks_spread: bool,
    /// Whether they are still spread after the drill's own stalls are subtracted.
    is_spread: bool,
}

/// Records the periods in which this task was woken late. It never returns.
pub(super) async fn record_stalls(fault_server: &FaultServer, stalls: &mut Vec<Range<Duration>>) {
    loop {
        let before = Instant::now();
        tokio::time::sleep(TICK).await;
        let (late, now) = (before.elapsed().saturating_sub(TICK), fault_server.elapsed());
        if late > TICK {
            stalls.push(now.saturating_sub(late)..now);
        }
    }
}

pub(super) fn was_disturbed(finding: &CheckReport) -> bool {
    finding.check == Check::Spread
        && finding.judgement.verdict == Unknown
        && !rounds(&finding.calls).is_empty()
}

pub(super) fn judge(calls: &[Call], is_engine: bool) -> Judgement {
    let rounds = rounds(calls);
    if let Some((retry, round)) = (1..).zip(&rounds).find(|(_, round)| round.is_spread) {
        return Pass.because(format!(
            "Before retry {retry}, clients paused for about {}, the middle half over a range of {}.",
            duration(round.median),
            duration(round.range)
        ));
    }
    if rounds.iter().any(|round| round.looks_spread) {
        return Unknown.because("This machine is too busy to tell jitter from its own delays.");
    }
    let Some(widest) = rounds.iter().map(|round| round.range).max() else {
        return if calls.iter().any(Call::has_retried) {
            Unknown.because("Too few clients retried before the deadline to compare them.")
        } else {
            NoRetry.because("It did not retry the 503.")
        };
    };
    let medians: Vec<_> = rounds.iter().map(|round| duration(round.median)).collect();
    Fail.because(format!(
        "No jitter: {} clients paused for the same time, {}; the middle half within {}.",
        calls.len(),
        medians.join(", then "),
        duration(widest)
    ))
    .advise(if is_engine {
        "Set jitter = \"full\", with a base of 100ms or more."
    } else {
        "Draw each pause at random, from zero to a limit that doubles with each retry."
    })
}

/// The retries that at least half of the clients made.
fn rounds(calls: &[Call]) -> Vec<RetryRound> {
    let round = |retry: usize| {
        let pause =
            |call: &Call| Some(pause(call, call.tries().nth(retry)?, call.tries().nth(retry + 1)?));
        let (mut measured, mut adjusted): (Vec<_>, Vec<_>) = calls.iter().filter_map(pause).unzip();
        if measured.len() * 2 < calls.len() {
            return None;
        }
        let last = measured.len().checked_sub(1)?;
        measured.sort_unstable();
        adjusted.sort_unstable();
        let (low, median, high) = (measured[last / 4], measured[last / 2], last - last / 4);
        let needed = (low + (median / 30).clamp(MIN_SPREAD.start, MIN_SPREAD.end)).max(MIN_PAUSE);
        Some(RetryRound {
            median,
            range: measured[high] - low,
            looks_spread: measured[high] >= needed,
            is_spread: adjusted[high] >= needed,
        })
    };
    (0..FAILURES).map_while(round).collect()
}

/// The time from a response to the next try, as it was seen and without the drill's own stalls.
fn pause(call: &Call, before: &Attempt, after: &Attempt) -> (Duration, Duration) {
    let is_near = |stall: &&Range<Duration>| {
        [before.ended, after.started]
            .iter()
            .any(|moment| stall.start <= *moment + NEAR && *moment <= stall.end + NEAR)
    };
    let stalled = call.stalls.iter().filter(is_near).map(|stall| stall.end - stall.start).sum();
    let measured = after.started.saturating_sub(before.ended);
    (measured, measured.saturating_sub(stalled))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::drill::report::Verdict;

    /// The verdict on 16 clients. Number `n` pauses for `pause(n)` milliseconds, and a stall of the
    /// drill then adds `stall(n)`.
    fn verdict(pause: fn(u64) -> Option<u64>, stall: fn(u64) -> u64) -> Verdict {
        let at = |started| Attempt { started, ..Attempt::default() };
        let call = |n| {
            let held = pause(n)
                .map(|pause| Duration::from_millis(pause)..Duration::from_millis(pause + stall(n)));
            let attempts = [Duration::ZERO].into_iter().chain(held.clone().map(|held| held.end));
            Call {
                attempts: attempts.map(at).collect(),
                stalls: held.into_iter().collect(),
                ..Call::default()
            }
        };
        judge(&(0..16).map(call).collect::<Vec<_>>(), false).verdict
    }

    #[test]
    fn jitter_is_told_from_late_clients() {
        let of = |pause| verdict(pause, |_| 0);
        assert_eq!(of(|n| Some(n * 6)), Pass, "full jitter");
        assert_eq!(of(|n| Some(1000 + n * 12)), Pass, "a fifth on top");
        assert_eq!(of(|n| Some(8000 + n * 6)), Pass, "full jitter after a fixed wait");
        assert_eq!(of(|n| Some(1000 + n * 2)), Fail, "all a little late");
        assert_eq!(of(|n| Some(if n < 3 { 900 } else { 1 })), Fail, "a few very late");
        assert_eq!(of(|n| Some(n * 2)), Fail, "no pause, and all held up");
        assert_eq!(of(|n| (n < 3).then_some(n * 100)), Unknown);
        assert_eq!(of(|_| None), NoRetry);
    }

    #[test]
    fn the_drills_own_stalls_do_not_pass_for_jitter() {
        assert_eq!(verdict(|_| Some(1000), |n| n * 10), Unknown);
        assert_eq!(verdict(|n| Some(n * 25), |n| n % 4 * 10), Pass);
    }
}
