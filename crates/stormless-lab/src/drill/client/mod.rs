//! Drills a client: each call gets its own fault server, and the calls run concurrently.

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
    Check, DrillReport, Error, Progress, Section,
    fault_server::{AfterWriteFault, FaultServer, Scenario},
    orders::ServiceContract,
    report::{Call, CheckReport, ClientResult, Verdict},
};

/// A call that has sent this many requests is stopped.
const MAX_REQUESTS: usize = 100;
/// The calls that run at once. Each takes a few file descriptors.
const MAX_RUNNING: usize = 150;

/// One check of one subject, which is given by its index.
type CheckId = (usize, Check);

/// What is drilled.
pub(super) struct Subject {
    pub name: String,
    pub deadline: Duration,
    pub contract: ServiceContract,
    pub checks: Vec<Check>,
    pub caller: Caller,
}

pub(super) enum Caller {
    Command(Command),
    Engine(Box<Endpoint>),
}

struct Limiters {
    running: Semaphore,
    /// Held from a call's start until its first request. Programs that all start at once delay each
    /// other's retries, and that would look like jitter.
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
) -> Result<DrillReport, Error> {
    let contract =
        ServiceContract { key_header: command.key_header.clone(), ..ServiceContract::default() };
    let subject = Subject {
        name: command.to_string(),
        deadline: deadline.min(FOREVER),
        contract,
        checks: Check::CLIENT.into_iter().filter(|check| checks.contains(check)).collect(),
        caller: Caller::Command(command),
    };
    let healthy = subject.call(None, Scenario::Healthy, &Limiters::new()).await?;
    if healthy.attempts.len() > 1 {
        return Err(Error::Unusable(format!(
            "the command must make one call, but it sent {} requests to a healthy service",
            healthy.attempts.len()
        )));
    }
    Ok(DrillReport::new(run(vec![subject], progress).await?, Vec::new()))
}

pub(super) async fn run(
    subjects: Vec<Subject>,
    progress: Progress<'_>,
) -> Result<Vec<Section>, Error> {
    let subjects: Vec<_> = subjects.into_iter().map(Arc::new).collect();
    let mut pending: Vec<_> = (subjects.iter().enumerate())
        .flat_map(|(index, subject)| subject.checks.iter().map(move |check| (index, *check)))
        .collect();
    // Start with the checks that may take the whole deadline, so that the drill ends sooner.
    pending.sort_by_key(|(_, check)| {
        !matches!(check, Check::Stall | Check::WriteTimeout | Check::Deadline)
    });
    let mut reports = BTreeMap::new();
    // Only the jitter check is repeated, and only if the machine was too busy to measure it.
    for _ in 0..spread::ROUNDS {
        reports.extend(run_checks(&subjects, &pending, progress).await?);
        pending.retain(|id| reports.get(id).is_some_and(spread::was_disturbed));
        if pending.is_empty() {
            break;
        }
    }
    let section = |(index, subject): (usize, &Arc<Subject>)| {
        let checks: Vec<_> =
            subject.checks.iter().filter_map(|check| reports.remove(&(index, *check))).collect();
        let never_retries =
            checks.iter().any(|report| report.judgement.verdict == Verdict::NoRetry)
                && !checks.iter().flat_map(|report| &report.calls).any(Call::has_retried);
        Section { subject: subject.name.clone(), deadline: subject.deadline, never_retries, checks }
    };
    Ok(subjects.iter().enumerate().map(section).collect())
}

/// Makes the calls of `pending`, and judges them.
async fn run_checks(
    subjects: &[Arc<Subject>],
    pending: &[CheckId],
    progress: Progress<'_>,
) -> Result<Vec<(CheckId, CheckReport)>, Error> {
    let (limiters, mut running) = (Arc::new(Limiters::new()), JoinSet::new());
    for &id in pending {
        let (index, check) = id;
        for (number, scenario) in (0..).zip(subjects[index].scenarios(check)) {
            let (subject, limiters) = (subjects[index].clone(), limiters.clone());
            running.spawn(async move {
                if check == Check::Spread {
                    sleep(spread::STAGGER * number).await;
                }
                Ok::<_, Error>((
                    (id, number),
                    subject.call(Some(check), scenario, &limiters).await?,
                ))
            });
        }
    }
    let (total, mut calls) = (running.len(), BTreeMap::new());
    progress(0, total);
    while let Some(joined) = running.join_next().await {
        calls.extend([joined.map_err(Error::unusable)??]);
        progress(calls.len(), total);
    }
    let judged = |&id: &CheckId| {
        let (index, check) = id;
        let calls: Vec<_> = (0..).map_while(|number| calls.remove(&(id, number))).collect();
        (id, CheckReport::new(check, judge::judge(check, &subjects[index], &calls), calls))
    };
    Ok(pending.iter().map(judged).collect())
}

impl Limiters {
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

    /// The time after which a call counts as late and is stopped. It is a little over the deadline,
    /// since a process needs a moment to exit.
    fn time_limit(&self, scenario: Scenario) -> Duration {
        let end = match scenario {
            // A client may round the wait for a date up to a whole second.
            Scenario::LimitedUntilDate(wait) => self.deadline.max(wait + Duration::from_secs(2)),
            _ => self.deadline,
        };
        end + (self.deadline / 20).max(Duration::from_millis(500))
    }

    fn is_engine(&self) -> bool {
        matches!(self.caller, Caller::Engine(_))
    }

    /// The scenario of each call that the check makes.
    fn scenarios(&self, check: Check) -> Vec<Scenario> {
        match check {
            Check::RetryAfter => self.short_wait().map(Scenario::Limited).into_iter().collect(),
            Check::RetryAfterDate => {
                self.short_wait().map(Scenario::LimitedUntilDate).into_iter().collect()
            }
            Check::RetryAfterLong => vec![Scenario::Limited(self.long_wait())],
            Check::Spread => vec![Scenario::Flaky(spread::FAILURES); spread::CLIENTS],
            Check::LostAnswer => vec![Scenario::AfterWrite(AfterWriteFault::Close)],
            Check::ErrorAfterWrite => vec![Scenario::AfterWrite(AfterWriteFault::Error)],
            Check::WriteTimeout => vec![Scenario::AfterWrite(AfterWriteFault::Stall)],
            Check::SameKey => {
                [AfterWriteFault::Close, AfterWriteFault::Error].map(Scenario::AfterWrite).into()
            }
            Check::ClientErrors => [400, 401, 403].map(Scenario::Always).into(),
            Check::Deadline => vec![Scenario::Always(503)],
            Check::Stall => vec![Scenario::Silent],
            // Only calls in one process can share a budget, and it takes many to empty one.
            Check::Outage => vec![Scenario::Always(503); if self.is_engine() { 100 } else { 5 }],
            Check::Replay | Check::OtherPayload | Check::Concurrent | Check::HangUp => Vec::new(),
        }
    }

    async fn call(
        &self,
        check: Option<Check>,
        scenario: Scenario,
        limiters: &Limiters,
    ) -> Result<Call, Error> {
        let _running = limiters.running.acquire().await;
        let starting = limiters.starting.acquire().await;
        let fault_server = FaultServer::open(scenario, self.contract.clone()).await?;
        let method = if check.is_some_and(Check::needs_write) { Method::POST } else { Method::GET };
        let mut calling = pin!(async {
            match &self.caller {
                Caller::Command(command) => {
                    command.call(&fault_server, &method, self.deadline).await
                }
                Caller::Engine(endpoint) => {
                    endpoint.call(&fault_server, check == Some(Check::Outage)).await
                }
            }
        });
        let overdue = async {
            fault_server.until_requests(1).await;
            drop(starting);
            tokio::select! {
                () = sleep(self.time_limit(scenario)) => {}
                () = fault_server.until_requests(MAX_REQUESTS) => {}
            }
        };
        let mut stalls = Vec::new();
        let client_result: Option<ClientResult> = tokio::select! {
            biased;
            client_result = &mut calling => Some(client_result?),
            () = overdue => None,
            () = spread::record_stalls(&fault_server, &mut stalls), if check == Some(Check::Spread) => None,
        };
        Ok(Call {
            attempts: fault_server.attempts(),
            elapsed: fault_server.elapsed(),
            stopped_by_drill: client_result.is_none(),
            stalls,
            client_result: client_result.unwrap_or_default(),
        })
    }
}
