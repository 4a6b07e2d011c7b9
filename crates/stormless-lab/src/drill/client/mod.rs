//! Drills a client: every call gets a stage of its own, and they run side by side.

mod command;
mod engine;
mod judge;
mod secrets;
mod spread;

use std::{collections::BTreeMap, num::NonZero, pin::pin, sync::Arc, time::Duration};

use http::Method;
use stormless_core::time::FOREVER;
use tokio::{sync::Semaphore, task::JoinSet, time::sleep};

pub use self::command::Command;
pub(super) use self::engine::Endpoint;
use super::{
    Check, Error, Findings, Progress, Section,
    findings::{Call, Ending, Finding, Verdict},
    orders::Promises,
    stage::{Loss, Scene, Stage},
};

/// A call that has sent this many requests is stopped.
const MAX_REQUESTS: usize = 100;
/// The calls that run at once. Each takes a few file descriptors.
const MAX_RUNNING: usize = 150;

/// A subject's place in the list, and a check.
type Trial = (usize, Check);

/// What is drilled.
pub(super) struct Subject {
    pub name: String,
    pub deadline: Duration,
    pub promises: Promises,
    pub checks: Vec<Check>,
    pub caller: Caller,
}

pub(super) enum Caller {
    Command(Command),
    Engine(Box<Endpoint>),
}

struct Gates {
    running: Semaphore,
    /// Held from a call's start to its first request. Programs that all start at once delay each
    /// other's retries, which would pass for jitter.
    starting: Semaphore,
}

/// Drills a command, which is to end each call within `deadline`.
///
/// # Errors
///
/// If it cannot be run, never connects, or makes more than one call.
pub async fn drill(
    command: Command,
    deadline: Duration,
    checks: &[Check],
    progress: Progress<'_>,
) -> Result<Findings, Error> {
    let promises = Promises { key_header: command.key_header.clone(), ..Promises::default() };
    let subject = Subject {
        name: command.to_string(),
        deadline: deadline.min(FOREVER),
        promises,
        checks: Check::CLIENT.into_iter().filter(|check| checks.contains(check)).collect(),
        caller: Caller::Command(command),
    };
    let healthy = subject.call(None, Scene::Healthy, &Gates::new()).await?;
    if healthy.attempts.len() > 1 {
        return Err(Error::Unfit(format!(
            "the command must make one call, but it sent {} requests to a healthy service",
            healthy.attempts.len()
        )));
    }
    Ok(Findings::new(run(vec![subject], progress).await?, Vec::new()))
}

pub(super) async fn run(
    subjects: Vec<Subject>,
    progress: Progress<'_>,
) -> Result<Vec<Section>, Error> {
    let subjects: Vec<_> = subjects.into_iter().map(Arc::new).collect();
    let mut trials: Vec<_> = (subjects.iter().enumerate())
        .flat_map(|(index, subject)| subject.checks.iter().map(move |check| (index, *check)))
        .collect();
    // Those that may take the whole deadline start first.
    trials.sort_by_key(|(_, check)| {
        !matches!(check, Check::Stall | Check::WriteTimeout | Check::Deadline)
    });
    let mut findings = BTreeMap::new();
    for _ in 0..spread::ROUNDS {
        findings.extend(play(&subjects, &trials, progress).await?);
        trials.retain(|trial| findings.get(trial).is_some_and(spread::was_disturbed));
        if trials.is_empty() {
            break;
        }
    }
    let section = |(index, subject): (usize, &Arc<Subject>)| {
        let checks: Vec<_> =
            subject.checks.iter().filter_map(|check| findings.remove(&(index, *check))).collect();
        let never_retries = checks.iter().any(|finding| finding.ruling.verdict == Verdict::NoRetry)
            && !checks.iter().flat_map(|finding| &finding.calls).any(Call::has_retried);
        Section { subject: subject.name.clone(), deadline: subject.deadline, never_retries, checks }
    };
    Ok(subjects.iter().enumerate().map(section).collect())
}

/// Makes the calls of `trials`, and judges them.
async fn play(
    subjects: &[Arc<Subject>],
    trials: &[Trial],
    progress: Progress<'_>,
) -> Result<Vec<(Trial, Finding)>, Error> {
    let (gates, mut running) = (Arc::new(Gates::new()), JoinSet::new());
    for &trial in trials {
        let (index, check) = trial;
        for (number, scene) in (0..).zip(subjects[index].scenes(check)) {
            let (subject, gates) = (subjects[index].clone(), gates.clone());
            running.spawn(async move {
                if check == Check::Spread {
                    sleep(spread::STAGGER * number).await;
                }
                Ok::<_, Error>(((trial, number), subject.call(Some(check), scene, &gates).await?))
            });
        }
    }
    let (total, mut calls) = (running.len(), BTreeMap::new());
    progress(0, total);
    while let Some(ended) = running.join_next().await {
        calls.extend([ended.map_err(Error::unfit)??]);
        progress(calls.len(), total);
    }
    let judged = |&trial: &Trial| {
        let (index, check) = trial;
        let calls: Vec<_> = (0..).map_while(|number| calls.remove(&(trial, number))).collect();
        (trial, Finding::new(check, judge::rule(check, &subjects[index], &calls), calls))
    };
    Ok(trials.iter().map(judged).collect())
}

impl Gates {
    fn new() -> Self {
        let cores = std::thread::available_parallelism().map_or(1, NonZero::get);
        Self { running: Semaphore::new(MAX_RUNNING), starting: Semaphore::new(cores.div_ceil(2)) }
    }
}

impl Subject {
    /// A `Retry-After` that fits the deadline. Two seconds tell it from a backoff of one.
    fn short_wait(&self) -> Option<Duration> {
        [2, 1].map(Duration::from_secs).into_iter().find(|wait| *wait * 3 / 2 <= self.deadline)
    }

    fn long_wait(&self) -> Duration {
        Duration::from_secs(self.deadline.as_secs().saturating_mul(2).max(3600))
    }

    /// When a call is late. A process needs a moment to exit.
    fn time_limit(&self, scene: Scene) -> Duration {
        let end = match scene {
            // A client may round the wait for a date up to a whole second.
            Scene::LimitedUntilDate(wait) => self.deadline.max(wait + Duration::from_secs(2)),
            _ => self.deadline,
        };
        end + (self.deadline / 20).max(Duration::from_millis(500))
    }

    fn is_own(&self) -> bool {
        matches!(self.caller, Caller::Engine(_))
    }

    /// One for each call of the check.
    fn scenes(&self, check: Check) -> Vec<Scene> {
        match check {
            Check::RetryAfter => self.short_wait().map(Scene::Limited).into_iter().collect(),
            Check::RetryAfterDate => {
                self.short_wait().map(Scene::LimitedUntilDate).into_iter().collect()
            }
            Check::RetryAfterLong => vec![Scene::Limited(self.long_wait())],
            Check::Spread => vec![Scene::Flaky(spread::FAILURES); spread::CLIENTS],
            Check::LostAnswer => vec![Scene::AfterWrite(Loss::Close)],
            Check::ErrorAfterWrite => vec![Scene::AfterWrite(Loss::Error)],
            Check::WriteTimeout => vec![Scene::AfterWrite(Loss::Stall)],
            Check::SameKey => [Loss::Close, Loss::Error].map(Scene::AfterWrite).into(),
            Check::ClientErrors => [400, 401, 403].map(Scene::Always).into(),
            Check::Deadline => vec![Scene::Always(503)],
            Check::Stall => vec![Scene::Silent],
            // Only calls in one process can share a budget, and it takes many to empty one.
            Check::Outage => vec![Scene::Always(503); if self.is_own() { 100 } else { 5 }],
            Check::Replay | Check::OtherPayload | Check::Concurrent | Check::HangUp => Vec::new(),
        }
    }

    async fn call(&self, check: Option<Check>, scene: Scene, gates: &Gates) -> Result<Call, Error> {
        let _running = gates.running.acquire().await;
        let starting = gates.starting.acquire().await;
        let stage = Stage::open(scene, self.promises.clone()).await?;
        let method = if check.is_some_and(Check::needs_write) { Method::POST } else { Method::GET };
        let mut calling = pin!(async {
            match &self.caller {
                Caller::Command(command) => command.call(&stage, &method, self.deadline).await,
                Caller::Engine(endpoint) => {
                    endpoint.call(&stage, check == Some(Check::Outage)).await
                }
            }
        });
        let overdue = async {
            stage.until_requests(1).await;
            drop(starting);
            tokio::select! {
                () = sleep(self.time_limit(scene)) => {}
                () = stage.until_requests(MAX_REQUESTS) => {}
            }
        };
        let mut stalls = Vec::new();
        let ending: Option<Ending> = tokio::select! {
            biased;
            ending = &mut calling => Some(ending?),
            () = overdue => None,
            () = spread::note_stalls(&stage, &mut stalls), if check == Some(Check::Spread) => None,
        };
        Ok(Call {
            attempts: stage.attempts(),
            elapsed: stage.elapsed(),
            stopped_by_drill: ending.is_none(),
            stalls,
            ending: ending.unwrap_or_default(),
        })
    }
}
