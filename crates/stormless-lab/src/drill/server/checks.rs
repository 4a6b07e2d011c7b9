//! What each check sends to a server, and the verdict on the responses.

use std::time::{Duration, Instant};

use bytes::Bytes;
use serde_json::Value;
use stormless_report::{duration, plural};
use tokio::{task::JoinSet, time::sleep};

use super::{AT_ONCE, MAX_POLLS, ROUNDS, Server, target::Exchange};
use crate::drill::{
    Check, Error, new_key,
    report::{
        Judgement,
        Verdict::{Fail, Pass, Skipped, Unknown},
    },
};

/// The requests under each key of a check.
type ExchangesByKey = Vec<Vec<Exchange>>;

const INDISTINGUISHABLE: &str =
    "Separate writes get the same response, so a replay cannot be told from a second run.";
const GIVE_COUNT: &str = "Give --count URL, which tells the number of writes.";

impl Server {
    async fn send(&self, key: &str) -> Exchange {
        self.client.send(key, &self.client.target.body).await
    }

    pub(super) async fn replay(&self) -> Result<ExchangesByKey, Error> {
        let key = new_key()?;
        Ok(vec![vec![self.send(&key).await, self.send(&key).await]])
    }

    /// The other body also goes under a key of its own, since a refusal proves nothing about keys
    /// if that body is always refused.
    pub(super) async fn other_payload(&self) -> Result<ExchangesByKey, Error> {
        let target = &self.client.target;
        let Some(other) = target.other_body.clone().or_else(|| with_added_field(&target.body))
        else {
            return Ok(Vec::new());
        };
        let key = new_key()?;
        let reused = vec![self.send(&key).await, self.client.send(&key, &other).await];
        Ok(vec![reused, vec![self.client.send(&new_key()?, &other).await]])
    }

    pub(super) async fn concurrent(&self) -> Result<ExchangesByKey, Error> {
        let mut rounds = Vec::new();
        for _ in 0..ROUNDS {
            let (key, mut requests) = (new_key()?, JoinSet::new());
            for _ in 0..AT_ONCE {
                let (client, key) = (self.client.clone(), key.clone());
                requests.spawn(async move { client.send(&key, &client.target.body).await });
            }
            rounds.push(requests.join_all().await);
        }
        Ok(rounds)
    }

    /// If the response comes before the hang-up, a second key is tried with less of a wait.
    pub(super) async fn hang_up(&self) -> Result<ExchangesByKey, Error> {
        let mut keys = Vec::new();
        for wait in [self.latency / 2, self.latency / 8] {
            let (key, body) = (new_key()?, &self.client.target.body);
            let first = self.client.send_and_hang_up(&key, body, Some(wait)).await;
            if first.is_abandoned() {
                keys.push(self.retry(&key, first).await);
                break;
            }
            keys.push(vec![first]);
        }
        Ok(keys)
    }

    async fn retry(&self, key: &str, abandoned: Exchange) -> Vec<Exchange> {
        let (mut sent, target) = (vec![abandoned], &self.client.target);
        let (started, mut pause) = (Instant::now(), Duration::from_millis(100));
        sent.push(self.send(key).await);
        while sent.last().is_some_and(is_busy)
            && sent.len() <= MAX_POLLS
            && started.elapsed() < target.deadline
        {
            sleep(pause.min(target.deadline.saturating_sub(started.elapsed()))).await;
            pause *= 2;
            sent.push(self.send(key).await);
        }
        // By now the abandoned request has ended too, and may have replaced the stored response.
        sleep(self.latency + Duration::from_millis(100)).await;
        sent.push(self.send(key).await);
        sent
    }

    pub(super) fn judge(
        &self,
        check: Check,
        keys: &ExchangesByKey,
        duplicates: Option<usize>,
        is_by_count: bool,
    ) -> Judgement {
        if let Some(duplicates @ 1..) = duplicates {
            let (event, advice) = match check {
                Check::Replay => (
                    "A repeat after the response",
                    "Store each response under its key, and give it to every repeat.",
                ),
                Check::OtherPayload => (
                    "Another body under a used key",
                    "Store a hash of the request with its key, and respond with 422 to any other.",
                ),
                Check::Concurrent => (
                    "Requests at the same moment",
                    "Claim the key atomically before the work starts, as with a unique index, and respond with 409 meanwhile.",
                ),
                _ => (
                    "A retry after a hang-up",
                    "Claim the key before the work, and finish and store it even if the caller has left.",
                ),
            };
            let seen = if is_by_count { "" } else { ", going by the responses" };
            return Fail
                .because(format!("{event} made {}{seen}.", plural(duplicates, "duplicate")))
                .advise(advice);
        }
        // Without a count or a difference between responses, the only evidence of a replay is the
        // server's own replay header.
        let is_indistinguishable = duplicates.is_none()
            && keys.iter().any(|sent| {
                sent.iter()
                    .filter_map(Exchange::success)
                    .filter(|identity| !identity.says_replayed)
                    .count()
                    > 1
            });
        let judgement = match (check, &keys[..]) {
            (Check::Replay, [sent]) => self.judge_replay(sent),
            (Check::OtherPayload, [reused, alone]) => self.judge_other_payload(reused, alone),
            (Check::Concurrent, rounds) => {
                judge_concurrent(rounds, self.client.target.count.is_some())
            }
            (Check::HangUp, [.., sent]) => self.judge_hang_up(sent),
            _ => Skipped
                .because(
                    "The body is neither a JSON object nor a form, so no field can be added to it.",
                )
                .advise("Give a second body with --other-data."),
        };
        if is_indistinguishable && judgement.verdict == Pass {
            Unknown.because(INDISTINGUISHABLE).advise(GIVE_COUNT)
        } else {
            judgement
        }
    }

    fn judge_replay(&self, sent: &[Exchange]) -> Judgement {
        match sent {
            [first, repeat] if first.success().is_some() && !is_unclear(repeat) => {
                match repeat.success() {
                    Some(_) if self.has_one_response(sent) => {
                        Pass.because("The repeat got the first response.")
                    }
                    other => Fail
                        .because(match other {
                            Some(_) => "The repeat got another response than the first.".into(),
                            None => format!(
                                "The repeat {}, so a caller cannot recover a lost response.",
                                repeat.describe_result()
                            ),
                        })
                        .advise("Store each response under its key, and give it to every repeat."),
                }
            }
            _ => inconclusive(sent),
        }
    }

    fn judge_other_payload(&self, reused: &[Exchange], alone: &[Exchange]) -> Judgement {
        let ([first, other], [alone]) = (reused, alone) else { return inconclusive(reused) };
        let give_other = "Give a valid body that means something else, with --other-data.";
        if first.success().is_none() || is_unclear(other) {
            inconclusive(reused)
        } else if alone.success().is_none() {
            Unknown
                .because(format!(
                    "The other body {} even under a new key.",
                    alone.describe_result()
                ))
                .advise(give_other)
        } else if let Some(status @ 400..500) = other.status() {
            Pass.because(format!("The other body was refused with a {status}."))
        } else {
            let mut advice =
                "Store a hash of the request with its key, and respond with 422 to any other."
                    .to_owned();
            if self.client.target.other_body.is_none() {
                advice += " The other body had only one more field; if the server ignores such fields, give --other-data.";
            }
            Fail.because(format!(
                "The other body {}, and not a refusal that says the key is used.",
                other.describe_result()
            ))
            .advise(advice)
        }
    }

    fn judge_hang_up(&self, sent: &[Exchange]) -> Judgement {
        let [first, .., retry, last] = sent else {
            return if sent.iter().all(|sent| sent.success().is_some()) {
                Unknown
                    .because("The response came before the drill could hang up.")
                    .advise("Drill a write that takes longer, or slow this one down for the test.")
            } else {
                inconclusive(sent)
            };
        };
        let waited = duration(retry.ended - first.ended);
        if [retry, last].into_iter().any(is_unclear) {
            return inconclusive(&sent[1..]);
        }
        let (Some(identity), Some(_)) = (retry.success(), last.success()) else {
            let refused = if retry.success().is_none() { retry } else { last };
            return Fail.because(format!("{waited} after the hang-up, the retry {}.", refused.describe_result())).advise(
                "Finish and store the work even if the caller has left, or undo it and free the key.",
            );
        };
        let detail = format!("The retry got a response {waited} after the hang-up.");
        if !identity.says_replayed && self.client.target.count.is_none() {
            let doubt = "Whether the abandoned request also wrote cannot be known from outside.";
            return Unknown.because(format!("{detail} {doubt}")).advise(GIVE_COUNT);
        }
        Pass.because(detail)
    }

    fn has_one_response(&self, sent: &[Exchange]) -> bool {
        self.discriminator.is_none_or(|discriminator| {
            discriminator.writes(sent.iter().filter_map(Exchange::success)) == 1
        })
    }
}

fn judge_concurrent(rounds: &[Vec<Exchange>], is_counted: bool) -> Judgement {
    let all = || rounds.iter().flatten();
    if let Some(round) =
        rounds.iter().find(|round| round.iter().all(|sent| sent.success().is_none()))
    {
        return inconclusive(round);
    }
    if let Some(unexpected) =
        all().find(|sent| sent.success().is_none() && !is_busy(sent) && !is_lost(sent))
    {
        return Fail
            .because(format!(
                "A concurrent request with the same key {}, which does not tell a caller to retry.",
                unexpected.describe_result()
            ))
            .advise("While a key's first request runs, respond with 409, or wait and replay.");
    }
    if let Some(lost) = all().find(|sent| is_lost(sent))
        && !is_counted
    {
        return Unknown
            .because(format!(
                "A concurrent request with the same key {}, and may have written.",
                lost.describe_result()
            ))
            .advise(GIVE_COUNT);
    }
    let busy = all().filter(|sent| is_busy(sent)).count();
    let lost = match all().filter(|sent| is_lost(sent)).count() {
        0 => String::new(),
        lost => format!(" {lost} got no clear response,"),
    };
    Pass.because(format!(
        "In {ROUNDS} rounds of {AT_ONCE}, each key wrote once; {busy} were told to retry,{lost} and the rest got the response."
    ))
}

/// Whether the server's own response never came, so that it may have written unseen.
pub(super) fn is_lost(sent: &Exchange) -> bool {
    matches!(sent.status(), None | Some(502 | 504))
}

fn is_busy(sent: &Exchange) -> bool {
    matches!(sent.status(), Some(409 | 423 | 425 | 429 | 503))
}

/// Whether it failed in a way that may have nothing to do with its key.
fn is_unclear(sent: &Exchange) -> bool {
    matches!(sent.status(), None | Some(429 | 502..=504))
}

fn inconclusive(sent: &[Exchange]) -> Judgement {
    let failed = sent.iter().rfind(|sent| sent.success().is_none());
    let describe_result = failed.map_or_else(|| "is missing".into(), Exchange::describe_result);
    Unknown.because(format!("A request {describe_result}, which says nothing about keys."))
}

/// Makes a different body by adding a field. That is safer than changing a value, which on a real
/// server could send money to someone else.
fn with_added_field(body: &[u8]) -> Option<Bytes> {
    let text = str::from_utf8(body).ok()?.trim();
    let other = match serde_json::from_str(text) {
        Ok(Value::Object(fields)) => {
            let comma = if fields.is_empty() { "" } else { "," };
            format!("{}{comma}\"stormless_drill\":\"other\"}}", text.strip_suffix('}')?)
        }
        Err(_) if text.contains('=') && !text.contains(['<', '\n']) => {
            format!("{text}&stormless_drill=other")
        }
        _ => return None,
    };
    Some(other.into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_other_body_keeps_every_value_of_the_first() {
        let other = |body: &str| with_added_field(body.as_bytes());
        assert_eq!(other("{\"sum\":1.10}\n").unwrap(), r#"{"sum":1.10,"stormless_drill":"other"}"#);
        assert_eq!(other("{}").unwrap(), r#"{"stormless_drill":"other"}"#);
        assert_eq!(other("sum=1").unwrap(), "sum=1&stormless_drill=other");
        assert_eq!([other("[1]"), other("<a b='c'/>")], [None, None]);
    }
}
