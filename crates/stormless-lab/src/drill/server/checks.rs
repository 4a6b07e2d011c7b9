//! What each check sends to a server, and the verdict on the answers.

use std::time::{Duration, Instant};

use bytes::Bytes;
use serde_json::Value;
use stormless_report::{duration, plural};
use tokio::{task::JoinSet, time::sleep};

use super::{AT_ONCE, MAX_POLLS, ROUNDS, Server, target::Sent};
use crate::drill::{
    Check, Error,
    findings::{
        Ruling,
        Verdict::{Fail, Pass, Skipped, Unknown},
    },
    new_key,
};

/// The requests under each key of a check.
type Keys = Vec<Vec<Sent>>;

const BLIND: &str =
    "Separate writes get the same answer, so a replay cannot be told from a second run.";
const GIVE_COUNT: &str = "Give --count URL, which tells the number of writes.";

impl Server {
    async fn send(&self, key: &str) -> Sent {
        self.line.send(key, &self.line.target.body).await
    }

    pub(super) async fn replay(&self) -> Result<Keys, Error> {
        let key = new_key()?;
        Ok(vec![vec![self.send(&key).await, self.send(&key).await]])
    }

    /// The other body also goes under a key of its own, since a refusal proves nothing about keys
    /// if that body is always refused.
    pub(super) async fn other_payload(&self) -> Result<Keys, Error> {
        let target = &self.line.target;
        let Some(other) = target.other_body.clone().or_else(|| with_added_field(&target.body))
        else {
            return Ok(Vec::new());
        };
        let key = new_key()?;
        let reused = vec![self.send(&key).await, self.line.send(&key, &other).await];
        Ok(vec![reused, vec![self.line.send(&new_key()?, &other).await]])
    }

    pub(super) async fn concurrent(&self) -> Result<Keys, Error> {
        let mut rounds = Vec::new();
        for _ in 0..ROUNDS {
            let (key, mut requests) = (new_key()?, JoinSet::new());
            for _ in 0..AT_ONCE {
                let (line, key) = (self.line.clone(), key.clone());
                requests.spawn(async move { line.send(&key, &line.target.body).await });
            }
            rounds.push(requests.join_all().await);
        }
        Ok(rounds)
    }

    /// If the answer comes before the hang-up, a second key is tried with less of a wait.
    pub(super) async fn hang_up(&self) -> Result<Keys, Error> {
        let mut keys = Vec::new();
        for patience in [self.latency / 2, self.latency / 8] {
            let (key, body) = (new_key()?, &self.line.target.body);
            let first = self.line.send_and_hang_up(&key, body, Some(patience)).await;
            if first.is_abandoned() {
                keys.push(self.retry(&key, first).await);
                break;
            }
            keys.push(vec![first]);
        }
        Ok(keys)
    }

    async fn retry(&self, key: &str, abandoned: Sent) -> Vec<Sent> {
        let (mut sent, target) = (vec![abandoned], &self.line.target);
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
        // By now the abandoned request has ended too, and may have replaced the stored answer.
        sleep(self.latency + Duration::from_millis(100)).await;
        sent.push(self.send(key).await);
        sent
    }

    pub(super) fn rule(
        &self,
        check: Check,
        keys: &Keys,
        duplicates: Option<usize>,
        is_by_count: bool,
    ) -> Ruling {
        if let Some(duplicates @ 1..) = duplicates {
            let (event, advice) = match check {
                Check::Replay => (
                    "A repeat after the answer",
                    "Store each answer under its key, and give it to every repeat.",
                ),
                Check::OtherPayload => (
                    "Another body under a used key",
                    "Store a hash of the request with its key, and answer 422 to any other.",
                ),
                Check::Concurrent => (
                    "Requests at the same moment",
                    "Claim the key atomically before the work starts, as with a unique index, and answer 409 meanwhile.",
                ),
                _ => (
                    "A retry after a hang-up",
                    "Claim the key before the work, and finish and store it even if the caller has left.",
                ),
            };
            let seen = if is_by_count { "" } else { ", going by the answers" };
            return Fail
                .because(format!("{event} made {}{seen}.", plural(duplicates, "duplicate")))
                .advise(advice);
        }
        // Without a count, the server's word that it replayed is the only evidence.
        let is_blind = duplicates.is_none()
            && keys.iter().any(|sent| {
                sent.iter().filter_map(Sent::success).filter(|answer| !answer.says_replayed).count()
                    > 1
            });
        let ruling = match (check, &keys[..]) {
            (Check::Replay, [sent]) => self.replayed(sent),
            (Check::OtherPayload, [reused, alone]) => self.refused_other(reused, alone),
            (Check::Concurrent, rounds) => excluded(rounds, self.line.target.count.is_some()),
            (Check::HangUp, [.., sent]) => self.recovered(sent),
            _ => Skipped
                .because(
                    "The body is neither a JSON object nor a form, so no field can be added to it.",
                )
                .advise("Give a second body with --other-data."),
        };
        if is_blind && ruling.verdict == Pass {
            Unknown.because(BLIND).advise(GIVE_COUNT)
        } else {
            ruling
        }
    }

    fn replayed(&self, sent: &[Sent]) -> Ruling {
        match sent {
            [first, repeat] if first.success().is_some() && !is_unclear(repeat) => {
                match repeat.success() {
                    Some(_) if self.has_one_answer(sent) => {
                        Pass.because("The repeat got the first answer.")
                    }
                    other => Fail
                        .because(match other {
                            Some(_) => "The repeat got another answer than the first.".into(),
                            None => format!(
                                "The repeat {}, so a caller cannot recover a lost answer.",
                                repeat.got()
                            ),
                        })
                        .advise("Store each answer under its key, and give it to every repeat."),
                }
            }
            _ => untestable(sent),
        }
    }

    fn refused_other(&self, reused: &[Sent], alone: &[Sent]) -> Ruling {
        let ([first, other], [alone]) = (reused, alone) else { return untestable(reused) };
        let give_other = "Give a valid body that means something else, with --other-data.";
        if first.success().is_none() || is_unclear(other) {
            untestable(reused)
        } else if alone.success().is_none() {
            Unknown
                .because(format!("The other body {} even under a new key.", alone.got()))
                .advise(give_other)
        } else if let Some(status @ 400..500) = other.status() {
            Pass.because(format!("The other body was refused with a {status}."))
        } else {
            let mut advice =
                "Store a hash of the request with its key, and answer 422 to any other.".to_owned();
            if self.line.target.other_body.is_none() {
                advice += " The other body had only one more field; if the server ignores such fields, give --other-data.";
            }
            Fail.because(format!(
                "The other body {}, and not a refusal that says the key is used.",
                other.got()
            ))
            .advise(advice)
        }
    }

    fn recovered(&self, sent: &[Sent]) -> Ruling {
        let [first, .., retry, last] = sent else {
            return match sent.iter().all(|sent| sent.success().is_some()) {
                true => Unknown
                    .because("The answer came before the drill could hang up.")
                    .advise("Drill a write that takes longer, or slow this one down for the test."),
                false => untestable(sent),
            };
        };
        let waited = duration(retry.ended - first.ended);
        if [retry, last].into_iter().any(is_unclear) {
            return untestable(&sent[1..]);
        }
        let Some((answer, _)) = retry.success().zip(last.success()) else {
            let refused = if retry.success().is_none() { retry } else { last };
            return Fail.because(format!("{waited} after the hang-up, the retry {}.", refused.got())).advise(
                "Finish and store the work even if the caller has left, or undo it and free the key.",
            );
        };
        let detail = format!("The retry got an answer {waited} after the hang-up.");
        if !answer.says_replayed && self.line.target.count.is_none() {
            let doubt = "Whether the abandoned request also wrote cannot be known from outside.";
            return Unknown.because(format!("{detail} {doubt}")).advise(GIVE_COUNT);
        }
        Pass.because(detail)
    }

    fn has_one_answer(&self, sent: &[Sent]) -> bool {
        self.witness
            .is_none_or(|witness| witness.writes(sent.iter().filter_map(Sent::success)) == 1)
    }
}

fn excluded(rounds: &[Vec<Sent>], is_counted: bool) -> Ruling {
    let all = || rounds.iter().flatten();
    if let Some(round) =
        rounds.iter().find(|round| round.iter().all(|sent| sent.success().is_none()))
    {
        return untestable(round);
    }
    if let Some(odd) =
        all().find(|sent| sent.success().is_none() && !is_busy(sent) && !is_lost(sent))
    {
        return Fail
            .because(format!(
                "A request that met its twin {}, which does not tell a caller to come back.",
                odd.got()
            ))
            .advise("While a key's first request runs, answer 409, or wait and replay.");
    }
    if let Some(lost) = all().find(|sent| is_lost(sent)).filter(|_| !is_counted) {
        return Unknown
            .because(format!("A request that met its twin {}, and may have written.", lost.got()))
            .advise(GIVE_COUNT);
    }
    let turned_away = all().filter(|sent| is_busy(sent)).count();
    let lost = match all().filter(|sent| is_lost(sent)).count() {
        0 => String::new(),
        lost => format!(" {lost} got no clear answer,"),
    };
    Pass.because(format!(
        "In {ROUNDS} rounds of {AT_ONCE}, each key wrote once; {turned_away} were told to come back,{lost} and the rest got the answer."
    ))
}

/// Whether the server's own answer never came, so that it may have written unseen.
pub(super) fn is_lost(sent: &Sent) -> bool {
    matches!(sent.status(), None | Some(502 | 504))
}

fn is_busy(sent: &Sent) -> bool {
    matches!(sent.status(), Some(409 | 423 | 425 | 429 | 503))
}

/// Whether it met trouble that need have nothing to do with its key.
fn is_unclear(sent: &Sent) -> bool {
    matches!(sent.status(), None | Some(429 | 502..=504))
}

fn untestable(sent: &[Sent]) -> Ruling {
    let failed = sent.iter().rfind(|sent| sent.success().is_none());
    let got = failed.map_or_else(|| "is missing".into(), Sent::got);
    Unknown.because(format!("A request {got}, which says nothing about keys."))
}

/// A changed number or name could move money to someone else, and an added field cannot.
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
