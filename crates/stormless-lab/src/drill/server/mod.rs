//! Drills a server's `Idempotency-Key` contract, with real writes.

mod answer;
mod checks;
mod target;

use std::{sync::Arc, time::Duration};

pub use self::target::Target;
use self::{
    answer::{Answer, Witness},
    target::{Line, Sent},
};
use super::{
    Check, Error, Findings, Progress, Section,
    findings::{Attempt, Call, Effect, Finding, Marks, Verdict},
    new_key,
};

const ROUNDS: usize = 3;
const AT_ONCE: usize = 8;
/// The retries after a hang-up, while the key is busy.
const MAX_POLLS: usize = 11;

/// The most writes that all the checks make on a server that keeps the contract.
pub const WRITES: usize = 4 + 1 + 2 + ROUNDS + 2;
/// The same, if every request writes.
pub const MAX_WRITES: usize = 4 + 2 + 3 + ROUNDS * AT_ONCE + 3 + MAX_POLLS;

/// A server that has taken two writes.
struct Server {
    line: Arc<Line>,
    witness: Option<Witness>,
    /// Of the quicker write.
    latency: Duration,
}

/// Drills `target`.
///
/// # Errors
///
/// If it does not accept the write under a new key.
pub async fn drill(
    target: Target,
    checks: &[Check],
    progress: Progress<'_>,
) -> Result<Findings, Error> {
    let mut notes = Vec::new();
    if target.count.is_none() {
        notes.push(
            "Writes were counted from the answers. One that no answer shows cannot be seen from outside; --count URL makes the numbers exact.".into(),
        );
    }
    notes.push(
        "Not known from outside: how long keys are kept, whether they survive a crash and are shared by all replicas, whether another caller can get an answer, and whether a narrower race exists.".into(),
    );
    Ok(Findings::new(vec![section(target, checks, progress).await?], notes))
}

pub(super) async fn section(
    target: Target,
    checks: &[Check],
    progress: Progress<'_>,
) -> Result<Section, Error> {
    let checks: Vec<_> = Check::SERVER.into_iter().filter(|check| checks.contains(check)).collect();
    let (subject, deadline) = (target.to_string(), target.deadline);
    progress(0, checks.len());
    let server = Server::meet(Line::new(target)?).await?;
    let mut findings = Vec::new();
    for check in &checks {
        findings.push(server.check(*check).await?);
        progress(findings.len(), checks.len());
    }
    Ok(Section { subject, deadline, never_retries: false, checks: findings })
}

impl Server {
    /// Makes two writes, to learn how the answers to separate writes differ.
    async fn meet(line: Line) -> Result<Self, Error> {
        let before = line.count().await?;
        let first = line.send(&new_key()?, &line.target.body).await;
        let one = accepted(&first, "the first write", "check the URL, -H and -d")?;
        let second = line.send(&new_key()?, &line.target.body).await;
        let advice = "if each write must differ, put {key} in the body";
        let two = accepted(&second, "one write was made, and the same under a new key", advice)?;
        if let Some((before, after)) = before.zip(line.count().await?)
            && after.checked_sub(before) != Some(2)
        {
            return Err(Error::Unfit(format!(
                "--count: two writes took it from {before} to {after}; it must count these writes at once, and no others"
            )));
        }
        let mut witness = Witness::between(one, two);
        // Bodies may differ only by a clock, and then writes at one moment look like one.
        if witness == Some(Witness::Body) {
            let (keys, body) = ([new_key()?, new_key()?], &line.target.body);
            let (one, two) = tokio::join!(line.send(&keys[0], body), line.send(&keys[1], body));
            let answers = [one.success(), two.success()];
            witness = witness.filter(|witness| witness.writes(answers.into_iter().flatten()) == 2);
        }
        Ok(Self {
            witness,
            latency: (first.ended - first.started).min(second.ended - second.started),
            line: Arc::new(line),
        })
    }

    async fn check(&self, check: Check) -> Result<Finding, Error> {
        let before = self.line.count().await?;
        let keys = match check {
            Check::Replay => self.replay().await?,
            Check::OtherPayload => self.other_payload().await?,
            Check::Concurrent => self.concurrent().await?,
            _ => self.hang_up().await?,
        };
        let counted = before
            .zip(self.line.count().await?)
            .map(|(before, after)| after.saturating_sub(before));
        // A count outranks bodies, which may differ for other reasons. It does not outrank ids.
        let witness = self.witness.filter(|witness| counted.is_none() || *witness == Witness::Ids);
        let shown = witness.map(|witness| {
            keys.iter()
                .map(|sent| witness.writes(sent.iter().filter_map(Sent::success)))
                .sum::<usize>()
        });
        let has_success = |sent: &&Vec<Sent>| sent.iter().any(|sent| sent.success().is_some());
        let succeeded = keys.iter().filter(has_success).count();
        // Each key may make one write, unless it was plainly refused.
        let is_refused = |sent: &Sent| matches!(sent.status(), Some(400..500));
        let allowed = keys.iter().filter(|sent| !sent.iter().all(is_refused)).count();
        let by_count = counted.map(|writes| writes.saturating_sub(allowed));
        let duplicates = by_count.max(shown.map(|writes| writes.saturating_sub(succeeded)));
        let mut ruling = self.rule(check, &keys, duplicates, duplicates == by_count);
        let short_count = counted.filter(|counted| *counted < succeeded);
        if let Some(counted) = short_count.filter(|_| ruling.verdict == Verdict::Pass) {
            ruling = Verdict::Unknown
                .because(format!(
                    "--count rose by {counted}, though {} succeeded, so it may miss duplicates too.",
                    stormless_report::plural(succeeded, "key")
                ))
                .advise("Give a --count that has every write at once: no page of a list, and no cache.");
        }
        // No answer speaks of a request that was abandoned, or whose answer was lost.
        let is_known = duplicates > Some(0)
            || match counted {
                Some(_) => short_count.is_none(),
                None => !keys.iter().flatten().any(checks::is_lost),
            };
        let (writes, duplicates) =
            if is_known { (counted.max(shown), duplicates) } else { (None, None) };
        let calls = keys.iter().filter_map(|sent| call(sent, self.witness)).collect();
        Ok(Finding { writes, duplicates, ..Finding::new(check, ruling, calls) })
    }
}

fn accepted<'a>(sent: &'a Sent, what: &str, advice: &str) -> Result<&'a Answer, Error> {
    let problem = format!("{what} {}", sent.got());
    match &sent.result {
        Ok((..400, answer)) => Ok(answer),
        Ok((400..500, _)) => Err(Error::Unfit(format!("{problem}; {advice}"))),
        Err(trouble) if trouble.is_unsent => {
            Err(Error::Unfit(format!("{what} was not sent: {}", trouble.text)))
        }
        _ => Err(Error::InDoubt(problem)),
    }
}

/// The requests under one key. One whose answer is the first to speak of a write counts as its
/// maker.
fn call(sent: &[Sent], witness: Option<Witness>) -> Option<Call> {
    let origin = sent.iter().map(|sent| sent.started).min()?;
    let writes =
        |count: usize| Some(witness?.writes(sent[..count].iter().filter_map(Sent::success)));
    let is_known = sent.iter().all(|sent| sent.status().is_some());
    let attempt = |(index, one): (usize, &Sent)| Attempt {
        started: one.started - origin,
        ended: one.ended - origin,
        status: one.status(),
        wrote: (is_known && witness.is_some() && one.success().is_some())
            .then(|| writes(index + 1) > writes(index)),
        marks: Marks { effect: Effect::Creates, ..Marks::default() },
    };
    let attempts: Vec<_> = sent.iter().enumerate().map(attempt).collect();
    let elapsed = attempts.iter().map(|attempt| attempt.ended).max()?;
    Some(Call { attempts, elapsed, ..Call::default() })
}
