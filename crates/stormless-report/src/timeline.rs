//! A timeline: a row for each call, and a bar for each attempt.

use std::{fmt, ops::Range, time::Duration};

use super::{
    svg,
    svg::{Axis, KEY_HEIGHT, LETTER_WIDTH, WIDTH},
    text::{Escaped, Tone, duration},
};

const ROW_HEIGHT: f64 = 20.0;
const BAR_HEIGHT: f64 = 12.0;
/// An attempt that took no time must still show.
const NARROWEST_BAR: f64 = 3.0;
/// The letters of a row's name that are shown.
const LONGEST_NAME: usize = 32;

/// Rows over one time axis, which starts at zero.
#[derive(Clone, Debug, Default)]
pub struct Timeline {
    /// What it shows. A page puts this above it.
    pub title: String,
    /// What each colour means.
    pub key: Vec<(Tone, String)>,
    /// Moments to mark across all rows, such as a deadline, and their names.
    pub marks: Vec<(Duration, String)>,
    /// The rows, from the top.
    pub rows: Vec<TimelineRow>,
}

/// One row of a [`Timeline`]. A thin line joins its bars, so that pauses show.
#[derive(Clone, Debug)]
pub struct TimelineRow {
    name: String,
    bars: Vec<(Range<Duration>, Tone, String)>,
}

impl TimelineRow {
    /// A row with no bars yet.
    pub fn new(name: impl Into<String>) -> Self {
        Self { name: name.into(), bars: Vec::new() }
    }

    /// Adds an attempt. Its `detail` and its times show under the pointer.
    pub fn bar(&mut self, time: Range<Duration>, tone: Tone, detail: impl Into<String>) {
        self.bars.push((time, tone, detail.into()));
    }

    fn short_name(&self) -> String {
        match self.name.chars().nth(LONGEST_NAME) {
            Some(_) => self.name.chars().take(LONGEST_NAME - 1).chain(['…']).collect(),
            None => self.name.clone(),
        }
    }
}

impl Timeline {
    pub(super) fn write(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let longest = self.rows.iter().map(|row| row.short_name().chars().count()).max();
        let left = 28.0 + LETTER_WIDTH * longest.unwrap_or(0) as f64;
        let top = KEY_HEIGHT + if self.marks.is_empty() { 0.0 } else { 16.0 };
        let (width, bottom) = (WIDTH - left - 32.0, top + ROW_HEIGHT * self.rows.len() as f64);
        let ends = self.rows.iter().flat_map(|row| &row.bars).map(|(time, ..)| time.end);
        let times = ends.chain(self.marks.iter().map(|(time, _)| *time));
        let axis = Axis::over(times.map(|time| time.as_secs_f64()), 10.0).rounded_up();
        let x = |time: Duration| left + width * axis.share(time.as_secs_f64());

        svg::open(f, &self.title, bottom + 28.0)?;
        svg::key(f, self.key.iter().map(|(tone, name)| ("swatch", *tone, name.as_str())))?;
        for (share, number) in axis.ticks() {
            let x = left + width * share;
            svg::rule(f, (x, top), (x, bottom), "grid")?;
            svg::label(f, (x, bottom + 17.0), "tick middle", &(number + " s"))?;
        }
        for (time, name) in &self.marks {
            svg::rule(f, (x(*time), top), (x(*time), bottom), "level muted")?;
            let class = if x(*time) > WIDTH - 120.0 { "tick end" } else { "tick middle" };
            svg::label(f, (x(*time), top - 5.0), class, name)?;
        }
        for (index, row) in self.rows.iter().enumerate() {
            let y = top + ROW_HEIGHT * (index as f64 + 0.5);
            svg::label(f, (left - 10.0, y + 4.0), "tick end", &row.short_name())?;
            let starts = || row.bars.iter().map(|(time, ..)| time.start);
            if let (Some(first), Some(last)) = (starts().min(), starts().max()) {
                svg::rule(f, (x(first), y), (x(last), y), "pause muted")?;
            }
            for (time, tone, detail) in &row.bars {
                writeln!(
                    f,
                    r#"<rect x="{:.1}" y="{:.1}" width="{:.1}" height="{BAR_HEIGHT}" class="bar {}"><title>{} (at {}, for {})</title></rect>"#,
                    x(time.start),
                    y - BAR_HEIGHT / 2.0,
                    (x(time.end) - x(time.start)).max(NARROWEST_BAR),
                    tone.class(),
                    Escaped(detail),
                    duration(time.start),
                    duration(time.end.saturating_sub(time.start)),
                )?;
            }
        }
        f.write_str("</svg>\n")
    }
}
