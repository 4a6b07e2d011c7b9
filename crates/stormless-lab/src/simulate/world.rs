//! One run: the event loop that drives each call.

use std::{
    sync::{Arc, mpsc},
    task::{Wake, Waker},
    time::Duration,
};

use fastrand::Rng;
use http::StatusCode;
use stormless_core::{
    Outcome, Safety, Signal, StopReason,
    call::{Ask, Call, CheckResult, Driver, Ending, Found, Next, Step},
    control::UpstreamState,
};

use super::{
    Impossible,
    agenda::{Agenda, Clock, Ticket, Time, nanos},
    contender::{Contender, Kind, RatioBudget},
    model::{Arrivals, Model},
    relay,
    server::{Fate, Server, TIMEOUT},
    tally::{CallId, Heard, Run, Tally},
};

// These bound a run's time and memory, whatever the policy.
const MAX_EVENTS: u32 = 200_000_000;
const MAX_OPEN_CALLS: usize = 2_000_000;
const MAX_TIME: Time = 2 * 86_400 * 1_000_000_000;
/// The calls between two reports of progress.
const BATCH: u64 = 4096;

const OK: Signal = Signal::from_status(StatusCode::OK);
const CONFLICT: Signal = Signal::from_status(StatusCode::CONFLICT).not_applied().transient(true);

/// Simulates run number `index`. On one seed, all contenders meet the same arrivals.
pub(super) fn run(
    model: &Model,
    contender: &Contender,
    index: u64,
    progress: &dyn Fn(u64),
) -> Result<Run, Impossible> {
    let mut seeds = Rng::with_seed(model.seed.wrapping_add(index));
    let processes = (model.processes * model.layers) as usize;
    let storms: Vec<_> =
        (0..processes).map(|_| UpstreamState::new(&contender.subject.storm)).collect();
    let (mut traffic, (bell, turns)) = (seeds.fork(), mpsc::channel());
    let mut world = World {
        model,
        contender,
        storms: &storms,
        ratios: (contender.kind == Kind::RatioBudget).then(|| vec![RatioBudget::FULL; processes]),
        server: model.service.map(|service| Server::new(model, service)),
        version: 0,
        luck: seeds.fork(),
        dice: Dice { rng: seeds.fork(), has_jitter: contender.kind != Kind::NoJitter },
        clock: Clock::new(),
        now: 0,
        agenda: Agenda::default(),
        slots: Vec::new(),
        vacant: Vec::new(),
        bell,
        turns,
        tally: Tally::new(model, contender.can_duplicate),
    };
    let mut arrival = 0;
    loop {
        let calls = world.tally.calls();
        let process = match model.arrivals {
            Arrivals::Burst { clients } if calls == u64::from(clients) => break,
            Arrivals::Burst { .. } => calls as u32 % model.processes,
            Arrivals::Steady { rate, duration } => {
                arrival += (-(1.0 - traffic.f64()).ln() / rate * 1e9) as Time;
                if arrival >= nanos(duration) {
                    break;
                }
                (traffic.f64() * f64::from(model.processes)) as u32
            }
        };
        world.run_until(arrival)?;
        world.now = arrival;
        let id = world.tally.begin(arrival);
        world.open(id, process, None);
        if world.tally.calls().is_multiple_of(BATCH) {
            progress(BATCH);
        }
    }
    world.run_until(Time::MAX)?;
    progress(world.tally.calls() % BATCH);
    Ok(world.tally.finish(index == 0))
}

struct World<'a> {
    model: &'a Model,
    contender: &'a Contender,
    /// One for each process, layer by layer from the top. The same goes for `ratios`.
    storms: &'a [UpstreamState],
    ratios: Option<Vec<RatioBudget>>,
    server: Option<Server>,
    /// That of the one row, which stands in where there is no `server`.
    version: u32,
    luck: Rng,
    dice: Dice,
    clock: Clock,
    now: Time,
    agenda: Agenda,
    slots: Vec<Open<'a>>,
    vacant: Vec<u32>,
    bell: mpsc::Sender<Ticket>,
    turns: mpsc::Receiver<Ticket>,
    tally: Tally<'a>,
}

/// A call in one layer.
struct Open<'a> {
    call: Call<'a>,
    id: CallId,
    process: u32,
    started: Time,
    /// The timeout of the attempt, in the layer above, that this call serves.
    caller: Option<Ticket>,
    ticket: Ticket,
    due: Due,
    last: Option<Signal>,
}

/// What happens when a call's ticket comes up.
#[derive(Clone, Copy)]
enum Due {
    /// It asks what to do.
    Step,
    /// Its attempt ends.
    Signal(Signal),
    /// Its status check ends.
    CheckResult(CheckResult),
    /// Its read reaches the row.
    Read(Round),
    /// Its write, which is based on this version, reaches the row.
    Write(Round, u32),
}

/// An attempt to update the row.
#[derive(Clone, Copy)]
struct Round {
    sent: Time,
    until: Time,
}

struct Dice {
    rng: Rng,
    /// A client without jitter does not spread itself after a hint either.
    has_jitter: bool,
}

impl Driver for Dice {
    fn random_unit(&mut self) -> f64 {
        if self.has_jitter { self.rng.f64() } else { 0.0 }
    }

    fn is_replayable(&self) -> bool {
        true
    }

    fn scope(&self, _: bool) -> u64 {
        0
    }
}

/// Tells the loop that a call's turn under the in-flight limit has come.
struct Bell(mpsc::Sender<Ticket>, Ticket);

impl Wake for Bell {
    fn wake(self: Arc<Self>) {
        let _ = self.0.send(self.1);
    }
}

impl World<'_> {
    fn run_until(&mut self, end: Time) -> Result<(), Impossible> {
        while let Some((time, ticket)) = self.agenda.take_before(end) {
            let Open { ticket: latest, due, .. } = self.slots[ticket.slot as usize];
            if ticket != latest {
                continue;
            }
            self.now = time;
            self.check_bounds()?;
            match due {
                Due::Step => self.step(ticket.slot),
                Due::Signal(signal) => self.record(ticket.slot, signal),
                Due::CheckResult(seen) => self.record_check(ticket.slot, &seen),
                Due::Read(round) => self.read(ticket.slot, round),
                Due::Write(round, version) => self.write(ticket.slot, round, version),
            }
            while self.contender.subject.storm.in_flight.is_some()
                && let Ok(queued) = self.turns.try_recv()
            {
                self.hasten(queued, Due::Step);
            }
        }
        Ok(())
    }

    fn check_bounds(&self) -> Result<(), Impossible> {
        let problem = if self.slots.len() > MAX_OPEN_CALLS {
            "over two million calls are open at once; lower the load, --layers or --deadline"
        } else if self.agenda.issued() > MAX_EVENTS {
            "a run has over 200 million events; lower the load, --layers or --max-attempts"
        } else if self.now > MAX_TIME {
            "calls are still open after two days; lower --deadline"
        } else {
            return Ok(());
        };
        Err(Impossible(format!("with the policy `{}`, {problem}", self.contender.kind.names().1)))
    }

    fn schedule(&mut self, slot: u32, time: Time, due: Due) -> Ticket {
        let open = &mut self.slots[slot as usize];
        (open.ticket, open.due) = (self.agenda.add(time, slot), due);
        open.ticket
    }

    /// Ends a call's wait now, unless it has moved on since it got `ticket`.
    fn hasten(&mut self, ticket: Ticket, due: Due) {
        if self.slots[ticket.slot as usize].ticket == ticket {
            self.schedule(ticket.slot, self.now, due);
        }
    }

    /// Starts a call. A `caller` in the layer above comes with the time at which it will leave.
    fn open(&mut self, id: CallId, process: u32, caller: Option<(Ticket, Time)>) {
        let Contender { kind, subject, .. } = self.contender;
        let own = self.now + nanos(subject.limits.deadline);
        // Only stormless tells the layer below how long it will wait.
        let told = caller.filter(|_| *kind == Kind::Stormless).map_or(own, |(_, until)| until);
        let (now, deadline) = (self.clock.instant(self.now), self.clock.instant(own.min(told)));
        let mut call = Call::new(subject.terms(), &self.storms[process as usize], now, deadline);
        if let Some(checking) = subject.checking {
            call.check_with(checking);
        }
        let open = Open {
            call,
            id,
            process,
            started: self.now,
            caller: caller.map(|(ticket, _)| ticket),
            ticket: Ticket::default(),
            due: Due::Step,
            last: None,
        };
        if let Some(ratios) = &mut self.ratios {
            ratios[process as usize].deposit();
        }
        let slot = self.vacant.pop().unwrap_or(self.slots.len() as u32);
        match self.slots.get_mut(slot as usize) {
            Some(vacant) => *vacant = open,
            None => self.slots.push(open),
        }
        self.step(slot);
    }

    fn step(&mut self, slot: u32) {
        let clock = self.clock;
        match self.slots[slot as usize].call.next(clock.instant(self.now), &mut self.dice) {
            Step::Send(turn) => self.send(slot, clock.time(turn.until)),
            Step::Wait(until) | Step::Hold(until) => {
                self.schedule(slot, clock.time(until), Due::Step);
            }
            Step::Queue(until) => {
                let ticket = self.schedule(slot, clock.time(until), Due::Step);
                let waker = Waker::from(Arc::new(Bell(self.bell.clone(), ticket)));
                if self.slots[slot as usize].call.has_turn(&waker) {
                    self.hasten(ticket, Due::Step);
                }
            }
            Step::Check(ask) => self.check(slot, ask),
            Step::End(ending) => self.close(slot, &ending),
        }
    }

    fn send(&mut self, slot: u32, until: Time) {
        let (Open { id, process, .. }, now) = (&self.slots[slot as usize], self.now);
        let (id, &Model { processes, layers, .. }) = (*id, self.model);
        let below = process / processes + 1;
        if below < layers {
            let timeout = self.schedule(slot, until, Due::Signal(TIMEOUT));
            let process = below * processes + self.luck.u32(..processes);
            return self.open(id, process, Some((timeout, until)));
        }
        let round = Round { sent: now, until };
        let Some(server) = &mut self.server else {
            let arrives = now + self.message_time();
            self.schedule(slot, arrives.min(until), Due::Read(round));
            return;
        };
        self.tally.request(id, now);
        let fate = server.take(now, until, &mut self.luck);
        if let Fate::Run(..) = fate {
            self.tally.apply(id);
        }
        self.answer(slot, round, fate);
    }

    fn answer(&mut self, slot: u32, round: Round, fate: Fate) {
        let (time, signal) = fate.heard_by(round.until);
        self.tally.trace(self.slots[slot as usize].id, round.sent..time, Heard::Attempt(signal));
        self.schedule(slot, time, Due::Signal(signal));
    }

    /// A status check is one more request, which every layer sends straight to the server. As the
    /// queue keeps its order, the check sees all that the call sent before.
    fn check(&mut self, slot: u32, ask: Ask) {
        let (id, now) = (self.slots[slot as usize].id, self.now);
        let until = self.clock.time(ask.until);
        self.tally.request(id, now);
        let fate = match &mut self.server {
            Some(server) => server.take(now, until, &mut self.luck),
            None => Fate::Run(now + self.message_time() + self.message_time(), OK),
        };
        let (time, signal) = fate.heard_by(until);
        let seen = match signal {
            OK if self.tally.was_applied(id) => Found::Applied.into(),
            OK if ask.cancels => Found::Cancelled.into(),
            OK => Found::Absent.into(),
            _ => CheckResult::nothing(&signal),
        };
        self.tally.trace(id, now..time, Heard::Check(seen.found));
        self.schedule(slot, time, Due::CheckResult(seen));
    }

    fn record_check(&mut self, slot: u32, seen: &CheckResult) {
        let now = self.clock.instant(self.now);
        match self.slots[slot as usize].call.record_check(now, seen, &mut self.dice) {
            Next::Retry(pause) | Next::Check(pause) => {
                self.schedule(slot, self.now + nanos(pause), Due::Step);
            }
            Next::End(ending) => self.close(slot, &ending),
        }
    }

    fn read(&mut self, slot: u32, round: Round) {
        let answered = self.now + self.message_time();
        if answered >= round.until {
            return self.answer(slot, round, Fate::Dropped);
        }
        // A write that is still on its way when its attempt times out is taken to land then.
        let arrives = (answered + self.message_time()).min(round.until);
        self.schedule(slot, arrives, Due::Write(round, self.version));
    }

    fn write(&mut self, slot: u32, round: Round, version: u32) {
        let id = self.slots[slot as usize].id;
        self.tally.request(id, self.now);
        let signal = if self.contender.subject.safety == Safety::Key && self.tally.was_applied(id) {
            OK
        } else if version == self.version {
            self.version += 1;
            self.tally.apply(id);
            OK
        } else {
            CONFLICT
        };
        let answered = self.now + self.message_time();
        self.answer(slot, round, Fate::Run(answered, signal));
    }

    /// Normally distributed around the latency, with a deviation of a fifth of it.
    fn message_time(&mut self) -> Time {
        let radius = (-2.0 * (1.0 - self.luck.f64()).ln()).sqrt();
        let normal = radius * (std::f64::consts::TAU * self.luck.f64()).cos();
        nanos(self.model.latency.mul_f64((1.0 + normal / 5.0).abs()))
    }

    fn record(&mut self, slot: u32, signal: Signal) {
        let (open, now) = (&mut self.slots[slot as usize], self.clock.instant(self.now));
        let is_deaf = self.contender.kind == Kind::Immediate;
        let signal = if is_deaf { signal.retry_after(Duration::ZERO) } else { signal };
        open.last = Some(signal);
        let ending = match open.call.record(now, &signal, &mut self.dice) {
            Next::End(ending) => ending,
            Next::Retry(pause) | Next::Check(pause) => {
                if self.ratios.as_mut().is_none_or(|all| all[open.process as usize].withdraw()) {
                    self.schedule(slot, self.now + nanos(pause), Due::Step);
                    return;
                }
                open.call.give_up(now, StopReason::BudgetExhausted)
            }
        };
        self.close(slot, &ending);
    }

    fn close(&mut self, slot: u32, ending: &Ending) {
        self.vacant.push(slot);
        let open = &mut self.slots[slot as usize];
        open.ticket = Ticket::default();
        let answer = match ending.outcome {
            Outcome::Answered => open.last,
            Outcome::Applied => Some(OK),
            Outcome::Failed | Outcome::Unknown => None,
        };
        let Some(caller) = open.caller else {
            return self.tally.end(open.started..self.now, ending, answer == Some(OK));
        };
        let signal = answer.unwrap_or_else(|| match self.contender.kind {
            Kind::Stormless => relay::explained(open.last, ending, open.call.may_have_arrived()),
            _ => relay::plain(open.last, ending),
        });
        self.hasten(caller, Due::Signal(signal));
    }
}
