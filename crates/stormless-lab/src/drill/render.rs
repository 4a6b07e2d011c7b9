//! Renders a drill's report as text and as an HTML page.

use std::time::Duration;

use stormless_report::{
    Align::{Left, Right},
    Cell, Chart, Line, Page, Panel, Table, Timeline, TimelineRow, Tone, duration, plural,
    printable, wrap,
};

use super::{
    Check, DrillReport, Overall, Section,
    report::{Attempt, Call, CheckReport, Effect, Verdict},
};

const WIDTH: usize = 96;
/// The calls of one check that a timeline shows.
const MAX_ROWS: usize = 16;
/// The steps of a chart's time axis.
const BINS: u32 = 60;

impl DrillReport {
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
        let count_of = |verdict: Verdict| {
            let count = findings().filter(|report| report.judgement.verdict == verdict).count();
            if count > 0 { Some(format!("{count} {}", verdict.label().0)) } else { None }
        };
        let verdicts =
            [Verdict::Fail, Verdict::Unknown, Verdict::Pass, Verdict::NoRetry, Verdict::Skipped];
        let counts: Vec<_> = verdicts.into_iter().filter_map(count_of).collect();
        let mut summary =
            format!("{}: {}.", plural(findings().count(), "check"), counts.join(", "));
        if self.sections.iter().all(|section| section.never_retries) {
            summary += " This client never retries: it cannot cause a retry storm, but every fault fails its call.";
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
    fn label(self) -> (&'static str, Tone) {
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
        let has_stops = self.checks.iter().any(|report| !report.stops.is_empty());
        let numbers =
            ["calls", "requests", "writes", "duplicates", "time"].map(|name| (name, Right));
        let mut columns = vec![("check", Left), ("verdict", Left)];
        columns.extend(numbers);
        if has_stops {
            columns.push(("stop reasons", Left));
        }
        let mut table = Table::new(columns);
        for report in &self.checks {
            let CheckReport { judgement, duplicates, .. } = report;
            let known = |count: Option<usize>| count.map_or("?".into(), |count| count.to_string());
            let (verdict, tone) = judgement.verdict.label();
            let stop = |(stop, count): (&&str, &usize)| match report.calls.len() {
                1 => (*stop).to_owned(),
                _ => format!("{count} {stop}"),
            };
            table.row([
                report.check.name().into(),
                Cell::new(verdict, tone),
                report.calls.len().to_string().into(),
                report.requests.to_string().into(),
                known(report.writes).into(),
                Cell::new(
                    known(*duplicates),
                    if *duplicates > Some(0) { Tone::Bad } else { Tone::Plain },
                ),
                duration(report.elapsed).into(),
                report.stops.iter().map(stop).collect::<Vec<_>>().join(", ").into(),
            ]);
            let is_plain = matches!(judgement.verdict, Verdict::Pass | Verdict::NoRetry);
            if is_verbose || !is_plain || judgement.advice.is_some() {
                table.note(&judgement.detail);
            }
            if let Some(advice) = &judgement.advice {
                table.note(format!("→ {advice}"));
            }
        }
        table
    }

    fn load_chart(&self) -> Option<Chart> {
        let charted = self.checks.iter().filter(|report| {
            matches!(report.check, Check::Spread | Check::Outage | Check::Concurrent)
        });
        let step = (charted.clone().map(|report| report.elapsed).max()? / BINS)
            .max(Duration::from_millis(1));
        let panel = |report: &CheckReport| {
            let line = |name: &str, tone, time: fn(&Attempt) -> Option<Duration>| {
                let mut counts = [0.0; BINS as usize + 2];
                for time in report.calls.iter().flat_map(|call| &call.attempts).filter_map(time) {
                    counts[(time.div_duration_f64(step) as usize).min(BINS as usize)] += 1.0;
                }
                let point = |(bin, count): (u32, f64)| {
                    [bin, bin + 1].map(|edge| {
                        ((step * edge).as_secs_f64(), count / report.calls.len() as f64)
                    })
                };
                let points = (0..).zip(counts).flat_map(point).collect();
                Line { name: name.into(), tone, is_filled: true, points }
            };
            Panel {
                title: report.check.name().into(),
                remark: report.check.description().into(),
                lines: vec![
                    line("load", Tone::Warn, |attempt| Some(attempt.started)),
                    line("goodput", Tone::Good, |attempt| {
                        if attempt.is_success() { Some(attempt.ended) } else { None }
                    }),
                ],
            }
        };
        Some(Chart {
            title: format!(
                "Requests (load) and successes (goodput) per call in each {}, as if all calls had started together. Tall, narrow peaks mean that clients retry at the same time.",
                duration(step)
            ),
            x_unit: " s".into(),
            panels: charted.map(panel).collect(),
            ..Chart::default()
        })
    }

    fn timeline(&self) -> Timeline {
        let timeline_rows = self.checks.iter().flat_map(|report| {
            let every = report.calls.len().div_ceil(MAX_ROWS).max(1);
            let calls = report.calls.iter().step_by(every).enumerate();
            calls.flat_map(|(index, call)| {
                timeline_rows(if index == 0 { report.check.name() } else { "" }, call)
            })
        });
        let key = [
            (Tone::Good, "success"),
            (Tone::Warn, "error status"),
            (Tone::Muted, "no response"),
            (Tone::Bad, "duplicate, or stopped by the drill"),
        ];
        let is_near = self.checks.iter().any(|report| report.elapsed >= self.deadline / 2);
        Timeline {
            title: format!(
                "Each request, from its call's first. A check shows up to {MAX_ROWS} calls."
            ),
            key: key.map(|(tone, name)| (tone, name.into())).into(),
            marks: if is_near { vec![(self.deadline, "deadline".into())] } else { Vec::new() },
            rows: timeline_rows.collect(),
        }
    }
}

/// The timeline's rows for one call. There is one, unless its requests overlapped.
fn timeline_rows(name: &str, call: &Call) -> Vec<TimelineRow> {
    let (mut full, mut row) = (Vec::new(), TimelineRow::new(name));
    let (mut has_created, mut halfway) = (false, Duration::ZERO);
    for attempt in &call.attempts {
        // A hang-up may be noticed a moment after the retry has come.
        if attempt.started < halfway {
            full.push(std::mem::replace(&mut row, TimelineRow::new("")));
        }
        halfway = (attempt.started + attempt.ended) / 2;
        let response = attempt.status.map_or("no response".into(), |status| status.to_string());
        let wrote = attempt.wrote == Some(true);
        let (tone, effect) = match attempt.status {
            _ if wrote && has_created => (Tone::Bad, ", a duplicate"),
            _ if attempt.is_success() => (Tone::Good, ""),
            Some(_) => (Tone::Warn, ""),
            None => (Tone::Muted, ""),
        };
        has_created |= wrote && attempt.facts.effect == Effect::Creates;
        let applied = if wrote { ", applied" } else { "" };
        row.bar(attempt.started..attempt.ended, tone, format!("{response}{applied}{effect}"));
    }
    if call.stopped_by_drill {
        row.bar(call.elapsed..call.elapsed, Tone::Bad, "stopped by the drill");
    }
    full.into_iter().chain([row]).collect()
}
