//! A discrete-event simulator that drives the real core.
//!
//! Every simulated call is a [`Call`](stormless_core::call::Call), and every client process has a
//! real [`UpstreamState`](stormless_core::control::UpstreamState). Only the clock and the server are models.

mod agenda;
mod contender;
mod findings;
mod json;
mod model;
mod relay;
mod scenario;
mod server;
mod show;
mod tally;
#[cfg(test)]
mod tests;
mod world;

use std::{
    num::NonZero,
    sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed},
    thread,
};

use stormless_core::Safety;

use self::{contender::Contender, findings::Row, model::Model, tally::Run};
pub use self::{
    contender::Subject, findings::Findings, model::Options, scenario::Scenario, tally::recovery,
};

/// Parameters that cannot be simulated. The message names the flag to change.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{0}")]
pub struct Impossible(String);

/// A scenario, and the policies to compare in it.
#[derive(Debug)]
pub struct Study {
    model: Model,
    subject: Subject,
    contenders: Vec<Contender>,
}

impl Study {
    /// Checks `options`, and fills in what they leave to the scenario.
    ///
    /// # Errors
    ///
    /// If a value is out of range, does not apply to the scenario, or lets no call succeed.
    pub fn new(
        scenario: Scenario,
        options: &Options,
        subject: Subject,
    ) -> Result<Self, Impossible> {
        if subject.safety == Safety::StatusCheck && subject.checking.is_none() {
            return Err(Impossible(
                "safety status-check needs an --endpoint that has a status_check".into(),
            ));
        }
        let model = Model::new(scenario, options, &subject.limits)?;
        Ok(Self { model, contenders: Contender::field(scenario, &subject), subject })
    }

    /// About how many calls it will simulate.
    pub fn calls(&self) -> u64 {
        self.model.arrivals.calls() * u64::from(self.model.runs) * self.contenders.len() as u64
    }

    /// Runs each policy on each seed, on all cores. `progress` hears of each batch of calls.
    ///
    /// # Errors
    ///
    /// If a run outgrows the bounds on its memory or its length.
    pub fn run(self, progress: &(dyn Fn(u64) + Sync)) -> Result<Findings, Impossible> {
        let runs = self.model.runs as usize;
        let jobs = self.contenders.len() * runs;
        let (next, has_failed) = (AtomicUsize::new(0), AtomicBool::new(false));
        // Jobs are taken in order and always finished, so the first error is the same each time.
        let work = || {
            let mut done = Vec::new();
            while !has_failed.load(Relaxed) {
                let job = next.fetch_add(1, Relaxed);
                let Some(contender) = self.contenders.get(job / runs) else { break };
                let run = world::run(&self.model, contender, (job % runs) as u64, progress);
                has_failed.fetch_or(run.is_err(), Relaxed);
                done.push((job, run));
            }
            done
        };
        let mut done = thread::scope(|scope| {
            let cores = thread::available_parallelism().map_or(1, NonZero::get);
            let others: Vec<_> = (1..cores.min(jobs))
                .filter_map(|_| thread::Builder::new().spawn_scoped(scope, work).ok())
                .collect();
            let mut done = work();
            for other in others {
                done.extend(other.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)));
            }
            done
        });
        done.sort_by_key(|(job, _)| *job);
        let done = done.into_iter().map(|(_, run)| run).collect::<Result<Vec<Run>, _>>()?;
        let rows = self.contenders.iter().zip(done.chunks(runs));
        let rows = rows.map(|(contender, runs)| Row::new(contender.kind, runs)).collect();
        Ok(Findings { model: self.model, subject: self.subject, rows })
    }
}
