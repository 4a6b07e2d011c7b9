//! Drills a server's `Idempotency-Key` contract, with real writes.

mod checks;
mod identity;
mod target;

use std::{sync::Arc, time::Duration};

pub use self::target::Target;
use self::{
    identity::{Discriminator, ResponseIdentity},
    target::{Exchange, TargetClient},
};
use super::{
    Check, DrillReport, Error, Progress, Section, new_key,
    report::{Attempt, Call, CheckReport, Effect, RequestFacts, Verdict},
};

const ROUNDS: usize = 3;
const AT_ONCE: usize = 8;
/// The retries after a hang-up, while the key is busy.
const MAX_POLLS: usize = 11;

/// The most writes that all the checks make on a server that keeps the contract.
pub const WRITES: usize = 4 + 1 + 2 + ROUNDS + 2;
/// The same, if every request writes.
pub const MAX_WRITES: usize = 4 + 2 + 3 + ROUNDS * AT_ONCE + 3 + MAX_POLLS;

/// A server under test, with what was learned from two first writes.
struct Server {
    client: Arc<TargetClient>,
    discriminator: Option<Discriminator>,
    /// The latency of the faster of those writes.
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
) -> Result<DrillReport, Error> {
    let mut notes = Vec::new();
    if target.count.is_none() {
        notes.push(
            "Writes were counted from the responses. A write that no response shows cannot be seen from outside; --count URL makes the numbers exact.".into(),
        );
    }
    notes.push(
        "Not known from outside: how long keys are kept, whether they survive a crash and are shared by all replicas, whether another caller can get a response, and whether a narrower race exists.".into(),
    );
    Ok(DrillReport::new(vec![section(target, checks, progress).await?], notes))
}

pub(super) async fn section(
    target: Target,
    checks: &[Check],
    progress: Progress<'_>,
) -> Result<Section, Error> {
    let checks: Vec<_> = Check::SERVER.into_iter().filter(|check| checks.contains(check)).collect();
    let (subject, deadline) = (target.to_string(), target.deadline);
    progress(0, checks.len());
    let server = Server::calibrate(TargetClient::new(target)?).await?;
    let mut findings = Vec::new();
    for check in &checks {
        findings.push(server.check(*check).await?);
        progress(findings.len(), checks.len());
    }
    Ok(Section { subject, deadline, never_retries: false, checks: findings })
}

impl Server {
    /// Makes two writes, to learn how the responses to separate writes differ.
    async fn calibrate(client: TargetClient) -> Result<Self, Error> {
        let before = client.count().await?;
        let first = client.send(&new_key()?, &client.target.body).await;
        let one = expect_success(&first, "the first write", "check the URL, -H and -d")?;
        let second = client.send(&new_key()?, &client.target.body).await;
        let advice = "if each write must differ, put {key} in the body";
        let two =
            expect_success(&second, "one write was made, and the same under a new key", advice)?;
        if let (Some(before), Some(after)) = (before, client.count().await?)
            && after.checked_sub(before) != Some(2)
        {
            return Err(Error::Unusable(format!(
                "--count: two writes changed it from {before} to {after}; it must count these writes at once, and no others"
            )));
        }
        let mut discriminator = Discriminator::between(one, two);
        // The bodies may differ only by a timestamp, and then concurrent writes would look like
        // one. Test that with two concurrent writes.
        if discriminator == Some(Discriminator::Body) {
            let (keys, body) = ([new_key()?, new_key()?], &client.target.body);
            let (one, two) = tokio::join!(client.send(&keys[0], body), client.send(&keys[1], body));
            let responses = [one.success(), two.success()];
            discriminator = discriminator
                .filter(|discriminator| discriminator.writes(responses.into_iter().flatten()) == 2);
        }
        Ok(Self {
            discriminator,
            latency: (first.ended - first.started).min(second.ended - second.started),
            client: Arc::new(client),
        })
    }

    async fn check(&self, check: Check) -> Result<CheckReport, Error> {
        let before = self.client.count().await?;
        let keys = match check {
            Check::Replay => self.replay().await?,
            Check::OtherPayload => self.other_payload().await?,
            Check::Concurrent => self.concurrent().await?,
            _ => self.hang_up().await?,
        };
        let counted_writes = match (before, self.client.count().await?) {
            (Some(before), Some(after)) => Some(after.saturating_sub(before)),
            _ => None,
        };
        // With a count, ignore differences between bodies, which may have other causes. Different
        // ids always prove separate writes.
        let discriminator = self.discriminator.filter(|discriminator| {
            counted_writes.is_none() || *discriminator == Discriminator::Ids
        });
        let writes_in_responses = discriminator.map(|discriminator| {
            keys.iter()
                .map(|sent| discriminator.writes(sent.iter().filter_map(Exchange::success)))
                .sum::<usize>()
        });
        let has_success = |sent: &&Vec<Exchange>| sent.iter().any(|sent| sent.success().is_some());
        let succeeded = keys.iter().filter(has_success).count();
        // Each key may make one write, unless it was plainly refused.
        let is_refused = |sent: &Exchange| matches!(sent.status(), Some(400..500));
        let allowed = keys.iter().filter(|sent| !sent.iter().all(is_refused)).count();
        let by_count = counted_writes.map(|writes| writes.saturating_sub(allowed));
        let duplicates =
            by_count.max(writes_in_responses.map(|writes| writes.saturating_sub(succeeded)));
        let mut judgement = self.judge(check, &keys, duplicates, duplicates == by_count);
        let short_count = counted_writes.filter(|counted_writes| *counted_writes < succeeded);
        if let Some(counted_writes) = short_count
            && judgement.verdict == Verdict::Pass
        {
            judgement = Verdict::Unknown
                .because(format!(
                    "--count rose by {counted_writes}, though {} succeeded, so it may miss duplicates too.",
                    stormless_report::plural(succeeded, "key")
                ))
                .advise("Give a --count URL that shows every write immediately, and is neither paged nor cached.");
        }
        // Without a count, the numbers are unknown if a request was abandoned or lost its response:
        // it may have written unseen.
        let is_known = duplicates > Some(0)
            || match counted_writes {
                Some(_) => short_count.is_none(),
                None => !keys.iter().flatten().any(checks::is_lost),
            };
        let (writes, duplicates) = if is_known {
            (counted_writes.max(writes_in_responses), duplicates)
        } else {
            (None, None)
        };
        let calls = keys.iter().filter_map(|sent| call(sent, self.discriminator)).collect();
        Ok(CheckReport { writes, duplicates, ..CheckReport::new(check, judgement, calls) })
    }
}

fn expect_success<'a>(
    sent: &'a Exchange,
    what: &str,
    advice: &str,
) -> Result<&'a ResponseIdentity, Error> {
    let problem = format!("{what} {}", sent.describe_result());
    match &sent.result {
        Ok((..400, identity)) => Ok(identity),
        Ok((400..500, _)) => Err(Error::Unusable(format!("{problem}; {advice}"))),
        Err(error) if error.is_unsent => {
            Err(Error::Unusable(format!("{what} was not sent: {}", error.text)))
        }
        _ => Err(Error::InDoubt(problem)),
    }
}

/// Turns the requests under one key into a call for the report. A write is attributed to the first
/// request whose response shows it.
fn call(sent: &[Exchange], discriminator: Option<Discriminator>) -> Option<Call> {
    let origin = sent.iter().map(|sent| sent.started).min()?;
    let writes = |count: usize| {
        Some(discriminator?.writes(sent[..count].iter().filter_map(Exchange::success)))
    };
    let is_known = sent.iter().all(|sent| sent.status().is_some());
    let attempt = |(index, one): (usize, &Exchange)| Attempt {
        started: one.started - origin,
        ended: one.ended - origin,
        status: one.status(),
        wrote: if is_known && discriminator.is_some() && one.success().is_some() {
            Some(writes(index + 1) > writes(index))
        } else {
            None
        },
        facts: RequestFacts { effect: Effect::Creates, ..RequestFacts::default() },
    };
    let attempts: Vec<_> = sent.iter().enumerate().map(attempt).collect();
    let elapsed = attempts.iter().map(|attempt| attempt.ended).max()?;
    Some(Call { attempts, elapsed, ..Call::default() })
}
