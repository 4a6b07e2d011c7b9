//! Tells jitter from the delays of a busy machine.

use std::{
    ops::Range,
    time::{Duration, Instant},
};

use stormless_report::duration;

use crate::drill::{
    Check,
    findings::{
        Attempt, Call, Finding, Ruling,
        Verdict::{Fail, NoRetry, Pass, Unknown},
    },
    stage::Stage,
};

pub(super) const CLIENTS: usize = 16;
pub(super) const FAILURES: usize = 3;
/// Between the clients' starts, so that one hitch of the machine holds up few of them.
pub(super) const STAGGER: Duration = Duration::from_millis(40);
/// How often the check is made, if the machine is too busy to tell.
pub(super) const ROUNDS: usize = 3;

/// Pauses that differ by less may differ only through scheduling. Longer ones must differ more.
const LEAST_SPREAD: Range<Duration> = Duration::from_millis(15)..Duration::from_millis(35);
/// A busy machine spreads shorter pauses by itself, even those of no length.
const LEAST_PAUSE: Duration = Duration::from_millis(40);
const TICK: Duration = Duration::from_millis(5);
/// A stall this near to an answer or a request may have delayed it.
const NEAR: Duration = Duration::from_millis(15);

/// The clients' pauses before one retry. Only the middle half counts.
struct Wave {
    median: Duration,
    range: Duration,
    looks_spread: bool,
    /// Even if every stall of the drill lengthened a pause.
    is_spread: bool,
}

/// Notes when the drill could not run. It never returns.
pub(super) async fn note_stalls(stage: &Stage, stalls: &mut Vec<Range<Duration>>) {
    loop {
        let before = Instant::now();
        tokio::time::sleep(TICK).await;
        let (late, now) = (before.elapsed().saturating_sub(TICK), stage.elapsed());
        if late > TICK {
            stalls.push(now.saturating_sub(late)..now);
        }
    }
}

pub(super) fn was_disturbed(finding: &Finding) -> bool {
    finding.check == Check::Spread
        && finding.ruling.verdict == Unknown
        && !waves(&finding.calls).is_empty()
}

pub(super) fn rule(calls: &[Call], is_own: bool) -> Ruling {
    let waves = waves(calls);
    if let Some((retry, wave)) = (1..).zip(&waves).find(|(_, wave)| wave.is_spread) {
        return Pass.because(format!(
            "Before retry {retry}, clients paused for about {}, the middle half over a range of {}.",
            duration(wave.median),
            duration(wave.range)
        ));
    }
    if waves.iter().any(|wave| wave.looks_spread) {
        return Unknown.because("This machine is too busy to tell jitter from its own delays.");
    }
    let Some(widest) = waves.iter().map(|wave| wave.range).max() else {
        return match calls.iter().any(Call::has_retried) {
            true => Unknown.because("Too few clients retried before the deadline to compare them."),
            false => NoRetry.because("It did not retry the 503."),
        };
    };
    let medians: Vec<_> = waves.iter().map(|wave| duration(wave.median)).collect();
    Fail.because(format!(
        "No jitter: {} clients paused alike, for {}; the middle half within {}.",
        calls.len(),
        medians.join(", then "),
        duration(widest)
    ))
    .advise(match is_own {
        true => "Set jitter = \"full\", with a base of 100ms or more.",
        false => "Draw each pause at random, from zero to a limit that doubles with each retry.",
    })
}

/// The retries that at least half of the clients made.
fn waves(calls: &[Call]) -> Vec<Wave> {
    let wave = |retry: usize| {
        let pause =
            |call: &Call| Some(pause(call, call.tries().nth(retry)?, call.tries().nth(retry + 1)?));
        let (mut seen, mut least): (Vec<_>, Vec<_>) = calls.iter().filter_map(pause).unzip();
        let last = seen.len().checked_sub(1).filter(|_| seen.len() * 2 >= calls.len())?;
        seen.sort_unstable();
        least.sort_unstable();
        let (low, median, high) = (seen[last / 4], seen[last / 2], last - last / 4);
        let needed =
            (low + (median / 30).clamp(LEAST_SPREAD.start, LEAST_SPREAD.end)).max(LEAST_PAUSE);
        Some(Wave {
            median,
            range: seen[high] - low,
            looks_spread: seen[high] >= needed,
            is_spread: least[high] >= needed,
        })
    };
    (0..FAILURES).map_while(wave).collect()
}

/// The time from an answer to the next try, as it was seen and without the drill's own stalls.
fn pause(call: &Call, before: &Attempt, after: &Attempt) -> (Duration, Duration) {
    let is_near = |stall: &&Range<Duration>| {
        [before.ended, after.started]
            .iter()
            .any(|moment| stall.start <= *moment + NEAR && *moment <= stall.end + NEAR)
    };
    let stalled = call.stalls.iter().filter(is_near).map(|stall| stall.end - stall.start).sum();
    let seen = after.started.saturating_sub(before.ended);
    (seen, seen.saturating_sub(stalled))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::drill::findings::Verdict;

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
        rule(&(0..16).map(call).collect::<Vec<_>>(), false).verdict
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
