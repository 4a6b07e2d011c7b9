//! Chooses the fault for each request: first from the script, and then at random.

use std::{io, time::Duration};

use super::fault::{Fault, Kind};

#[derive(Debug)]
pub(super) struct Schedule {
    pub script: Vec<Fault>,
    pub repeats: bool,
    pub chances: Vec<(f64, Fault)>,
    pub rng: fastrand::Rng,
    taken: usize,
    /// The next request's fault. It is drawn one request early, because a refusal must start before
    /// that request connects.
    upcoming: Fault,
}

impl Default for Schedule {
    fn default() -> Self {
        Self {
            script: Vec::new(),
            repeats: false,
            chances: Vec::new(),
            rng: fastrand::Rng::with_seed(0),
            taken: 0,
            upcoming: Fault::pass(),
        }
    }
}

impl Schedule {
    /// Validates the schedule, and returns for how long connections are refused at the start.
    pub fn start(&mut self) -> io::Result<Duration> {
        let total: f64 = self.chances.iter().map(|(chance, _)| chance).sum();
        let problem = if !self.chances.iter().all(|(chance, _)| (0.0..=1.0).contains(chance)) {
            "a chance must be from 0 to 1"
        } else if total > 1.0 + 1e-9 {
            "the chances add up to more than 100%"
        } else if self.repeats && !self.chances.is_empty() {
            "a script that repeats leaves no request to the random faults"
        } else {
            return Ok(self.next().1);
        };
        Err(io::Error::new(io::ErrorKind::InvalidInput, problem))
    }

    /// The fault for a request, and for how long connections are refused after it.
    pub fn next(&mut self) -> (Fault, Duration) {
        let mut refusal = Duration::ZERO;
        let mut upcoming = Fault::pass();
        // The loop is bounded, because a schedule may have nothing but refusals.
        for _ in 0..=self.script.len() + self.chances.len() {
            match self.draw() {
                Fault { kind: Kind::Refuse(time), .. } => refusal = refusal.saturating_add(time),
                fault => {
                    upcoming = fault;
                    break;
                }
            }
        }
        (std::mem::replace(&mut self.upcoming, upcoming), refusal)
    }

    fn draw(&mut self) -> Fault {
        if self.repeats && self.taken == self.script.len() {
            self.taken = 0;
        }
        if let Some(fault) = self.script.get(self.taken) {
            self.taken += 1;
            return fault.clone();
        }
        let mut rest = self.rng.f64();
        let drawn = self.chances.iter().find(|(chance, _)| {
            rest -= chance;
            rest < 0.0
        });
        drawn.map_or_else(Fault::pass, |(_, fault)| fault.clone())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn random(seed: u64) -> Vec<String> {
        let chances = vec![(0.1, Fault::reset()), (0.3, Fault::status(503))];
        let mut schedule =
            Schedule { chances, rng: fastrand::Rng::with_seed(seed), ..Schedule::default() };
        schedule.start().unwrap();
        (0..10_000).map(|_| schedule.next().0.to_string()).collect()
    }

    #[test]
    fn a_seed_gives_one_order_with_the_stated_shares() {
        let faults = random(7);
        assert_eq!(faults, random(7));
        assert_ne!(faults, random(8));
        for (name, expected) in [("reset", 1000), ("503", 3000), ("pass", 6000)] {
            let count = faults.iter().filter(|fault| *fault == name).count();
            assert!(count.abs_diff(expected) < 200, "{count} of {name}");
        }
    }

    #[test]
    fn a_refusal_follows_the_request_before_it() {
        let second = Duration::from_secs(1);
        let script = vec![Fault::refuse(second), Fault::reset(), Fault::refuse(second * 2)];
        let mut schedule = Schedule { script, repeats: true, ..Schedule::default() };
        assert_eq!(schedule.start().unwrap(), second);
        assert_eq!(
            [schedule.next(), schedule.next()],
            [0; 2].map(|_| (Fault::reset(), second * 3))
        );
    }

    #[test]
    fn impossible_chances_are_refused() {
        for chances in [[0.6, 0.6], [-0.1, 0.5], [f64::NAN, 0.0]] {
            let chances = chances.map(|chance| (chance, Fault::reset())).into();
            assert!(Schedule { chances, ..Schedule::default() }.start().is_err());
        }
    }
}
