//! Findings as text and as a page.

use std::time::Duration;

use stormless_report::{
    Align::{Left, Right},
    Cell, Chart, Lane, Line, Page, Panel, Table, Timeline, Tone, duration, plural, printable, wrap,
};

use super::{
    Check, Findings, Overall, Section,
    findings::{Attempt, Call, Effect, Finding, Verdict},
};

const WIDTH: usize = 96;
/// The calls of one check that a timeline shows.
const MAX_LANES: usize = 16;
/// The steps of a chart's time axis.
const BINS: u32 = 60;

impl Findings {
    /// For a terminal. A pass is explained only if `is_verbose`, or if it comes with advice.
    pub fn to_text(&self, colour: bool, is_verbose: bool) -> String {
        let mut text = String::new();
        for section in &self.sections {
            let table = section.table(is_verbose).to_text(colour);
            text += &format!("{}\n{table}\n", printable(&section.title()));
        }
        for line in self.notes.iter().flat_map(|note| wrap(note, WIDTH)) {
            text.extend([&line, "\n"]);
        }
        let (tone, summary) = self.summary();
        let hint = if is_verbose { "\n" } else { " (-v explains each.)\n" };
        text + &tone.paint(&summary, colour) + hint
    }

    /// One self-contained HTML page.
    pub fn to_html(&self) -> String {
        let mut page = Page::new("stormless drill");
        page.paragraph(&self.summary().1);
        for note in &self.notes {
            page.paragraph(note);
        }
        for section in &self.sections {
            page.heading(&section.title()).table(&section.table(true));
            if let Some(chart) = section.load_chart() {
                page.chart(&chart);
            }
            page.timeline(&section.timeline());
        }
        page.to_string()
    }

    fn summary(&self) -> (Tone, String) {
        let findings = || self.sections.iter().flat_map(|section| &section.checks);
        let tally = |verdict: Verdict| {
            let count = findings().filter(|finding| finding.ruling.verdict == verdict).count();
            (count > 0).then(|| format!("{count} {}", verdict.shown().0))
        };
        let verdicts =
            [Verdict::Fail, Verdict::Unknown, Verdict::Pass, Verdict::NoRetry, Verdict::Skipped];
        let tally: Vec<_> = verdicts.into_iter().filter_map(tally).collect();
        let mut summary = format!("{}: {}.", plural(findings().count(), "check"), tally.join(", "));
        if self.sections.iter().all(|section| section.never_retries) {
            summary += " This client never retries: it makes no storm, and survives no fault.";
        }
        let tone = match self.result {
            Overall::Pass => Tone::Good,
            Overall::Fail => Tone::Bad,
            Overall::NeverRetries | Overall::Unknown => Tone::Warn,
        };
        (tone, summary)
    }
}

impl Verdict {
    fn shown(self) -> (&'static str, Tone) {
        match self {
            Self::Pass => ("pass", Tone::Good),
            Self::Fail => ("FAIL", Tone::Bad),
            Self::NoRetry => ("no retry", Tone::Warn),
            Self::Skipped => ("skipped", Tone::Muted),
            Self::Unknown => ("unknown", Tone::Warn),
        }
    }
}

impl Section {
    fn title(&self) -> String {
        let habit = if self.never_retries { "; never retries" } else { "" };
        format!("{} (deadline {:?}{habit})", self.subject, self.deadline)
    }

    fn table(&self, is_verbose: bool) -> Table {
        let has_stops = self.checks.iter().any(|finding| !finding.stops.is_empty());
        let numbers =
            ["calls", "requests", "writes", "duplicates", "time"].map(|name| (name, Right));
        let columns = [("check", Left), ("verdict", Left)].into_iter().chain(numbers);
        let mut table = Table::new(columns.chain(has_stops.then_some(("stop reasons", Left))));
        for finding in &self.checks {
            let Finding { ruling, duplicates, .. } = finding;
            let known = |count: Option<usize>| count.map_or("?".into(), |count| count.to_string());
            let (verdict, tone) = ruling.verdict.shown();
            let stop = |(stop, count): (&&str, &usize)| match finding.calls.len() {
                1 => (*stop).to_owned(),
                _ => format!("{count} {stop}"),
            };
            table.row([
                finding.check.name().into(),
                Cell::new(verdict, tone),
                finding.calls.len().to_string().into(),
                finding.requests.to_string().into(),
                known(finding.writes).into(),
                Cell::new(
                    known(*duplicates),
                    if *duplicates > Some(0) { Tone::Bad } else { Tone::Plain },
                ),
                duration(finding.elapsed).into(),
                finding.stops.iter().map(stop).collect::<Vec<_>>().join(", ").into(),
            ]);
            let is_plain = matches!(ruling.verdict, Verdict::Pass | Verdict::NoRetry);
            if is_verbose || !is_plain || ruling.advice.is_some() {
                table.note(&ruling.detail);
            }
            if let Some(advice) = &ruling.advice {
                table.note(format!("→ {advice}"));
            }
        }
        table
    }

    fn load_chart(&self) -> Option<Chart> {
        let crowded = self.checks.iter().filter(|finding| {
            matches!(finding.check, Check::Spread | Check::Outage | Check::Concurrent)
        });
        let step = (crowded.clone().map(|finding| finding.elapsed).max()? / BINS)
            .max(Duration::from_millis(1));
        let panel = |finding: &Finding| {
            let line = |name: &str, tone, time: fn(&Attempt) -> Option<Duration>| {
                let mut counts = [0.0; BINS as usize + 2];
                for time in finding.calls.iter().flat_map(|call| &call.attempts).filter_map(time) {
                    counts[(time.div_duration_f64(step) as usize).min(BINS as usize)] += 1.0;
                }
                let point = |(bin, count): (u32, f64)| {
                    [bin, bin + 1].map(|edge| {
                        ((step * edge).as_secs_f64(), count / finding.calls.len() as f64)
                    })
                };
                let points = (0..).zip(counts).flat_map(point).collect();
                Line { name: name.into(), tone, is_filled: true, points }
            };
            Panel {
                title: finding.check.name().into(),
                remark: finding.check.trial().into(),
                lines: vec![
                    line("load", Tone::Warn, |attempt| Some(attempt.started)),
                    line("goodput", Tone::Good, |attempt| {
                        attempt.is_success().then_some(attempt.ended)
                    }),
                ],
            }
        };
        Some(Chart {
            title: format!(
                "Requests (load) and successes (goodput) per call in each {}, as if all calls had started together. Tall, narrow peaks are clients in step.",
                duration(step)
            ),
            x_unit: " s".into(),
            panels: crowded.map(panel).collect(),
            ..Chart::default()
        })
    }

    fn timeline(&self) -> Timeline {
        let lanes = self.checks.iter().flat_map(|finding| {
            let every = finding.calls.len().div_ceil(MAX_LANES).max(1);
            let calls = finding.calls.iter().step_by(every).enumerate();
            calls.flat_map(|(index, call)| {
                lanes(if index == 0 { finding.check.name() } else { "" }, call)
            })
        });
        let key = [
            (Tone::Good, "success"),
            (Tone::Warn, "error status"),
            (Tone::Muted, "no answer"),
            (Tone::Bad, "duplicate, or stopped by the drill"),
        ];
        let is_near = self.checks.iter().any(|finding| finding.elapsed >= self.deadline / 2);
        Timeline {
            title: format!(
                "Each request, from its call's first. A check shows up to {MAX_LANES} calls."
            ),
            key: key.map(|(tone, name)| (tone, name.into())).into(),
            marks: is_near.then(|| (self.deadline, "deadline".into())).into_iter().collect(),
            lanes: lanes.collect(),
        }
    }
}

/// One lane, unless requests ran side by side.
fn lanes(name: &str, call: &Call) -> Vec<Lane> {
    let (mut full, mut lane) = (Vec::new(), Lane::new(name));
    let (mut has_created, mut halfway) = (false, Duration::ZERO);
    for attempt in &call.attempts {
        // A hang-up may be noticed a moment after the retry has come.
        if attempt.started < halfway {
            full.push(std::mem::replace(&mut lane, Lane::new("")));
        }
        halfway = (attempt.started + attempt.ended) / 2;
        let answer = attempt.status.map_or("no answer".into(), |status| status.to_string());
        let wrote = attempt.wrote == Some(true);
        let (tone, effect) = match attempt.status {
            _ if wrote && has_created => (Tone::Bad, ", a duplicate"),
            _ if attempt.is_success() => (Tone::Good, ""),
            Some(_) => (Tone::Warn, ""),
            None => (Tone::Muted, ""),
        };
        has_created |= wrote && attempt.marks.effect == Effect::Creates;
        let applied = if wrote { ", applied" } else { "" };
        lane.bar(attempt.started..attempt.ended, tone, format!("{answer}{applied}{effect}"));
    }
    if call.stopped_by_drill {
        lane.bar(call.elapsed..call.elapsed, Tone::Bad, "stopped by the drill");
    }
    full.into_iter().chain([lane]).collect()
}
