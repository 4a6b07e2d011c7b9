//! What the drawings share: the frame, the axes and the key.

use std::fmt;

use super::text::{Escaped, Tone, thousands};

/// The colours and strokes of drawings. A page holds them once, and a file of its own a copy.
pub(super) const STYLE: &str = include_str!("drawing.css");
/// The width of every drawing.
pub(super) const WIDTH: f64 = 960.0;
/// The height that the key takes at the top.
pub(super) const KEY_HEIGHT: f64 = 36.0;
/// About the width of one letter.
pub(super) const LETTER_WIDTH: f64 = 7.2;

/// Opens a drawing, which screen readers call `title`.
pub(super) fn open(f: &mut fmt::Formatter<'_>, title: &str, height: f64) -> fmt::Result {
    writeln!(
        f,
        r#"<svg xmlns="http://www.w3.org/2000/svg" class="drawing" viewBox="0 0 {WIDTH} {height}" role="img" aria-label="{}"><rect class="paper" width="{WIDTH}" height="{height}"/>"#,
        Escaped(title)
    )
}

/// Writes `text`. The text is escaped, but `class` is not, so it must be a constant.
pub(super) fn label(
    f: &mut fmt::Formatter<'_>,
    (x, y): (f64, f64),
    class: &str,
    text: &str,
) -> fmt::Result {
    writeln!(f, r#"<text x="{x:.1}" y="{y:.1}" class="{class}">{}</text>"#, Escaped(text))
}

/// Draws a straight line.
pub(super) fn rule(
    f: &mut fmt::Formatter<'_>,
    from: (f64, f64),
    to: (f64, f64),
    class: &str,
) -> fmt::Result {
    writeln!(
        f,
        r#"<path d="M{:.1} {:.1}L{:.1} {:.1}" class="{class}"/>"#,
        from.0, from.1, to.0, to.1
    )
}

/// Draws the key: a swatch with the given class, and a name, for each entry.
pub(super) fn key<'a>(
    f: &mut fmt::Formatter<'_>,
    entries: impl IntoIterator<Item = (&'a str, Tone, &'a str)>,
) -> fmt::Result {
    let mut x = 16.0;
    for (stroke, tone, name) in entries {
        rule(f, (x, 18.0), (x + 22.0, 18.0), &format!("{stroke} {}", tone.class()))?;
        label(f, (x + 28.0, 22.0), "name", name)?;
        x += 46.0 + LETTER_WIDTH * name.chars().count() as f64;
    }
    Ok(())
}

/// A scale from zero, with round ticks.
#[derive(Clone, Copy, Debug)]
pub(super) struct Axis {
    end: f64,
    step: f64,
}

impl Axis {
    /// An axis that ends at the largest of `values`, with at most `ticks` steps.
    pub fn over(values: impl IntoIterator<Item = f64>, ticks: f64) -> Self {
        let end = values.into_iter().filter(|value| value.is_finite()).fold(0.0, f64::max);
        let end = if end > 0.0 { end.max(1e-3) } else { 1.0 };
        let power = 10f64.powf((end / ticks).log10().floor());
        let steps = [1.0, 2.0, 5.0].map(|digit| digit * power);
        let step = steps.into_iter().find(|step| step * ticks >= end).unwrap_or(10.0 * power);
        Self { end, step }
    }

    /// The same, but ending on a tick.
    pub fn rounded_up(self) -> Self {
        Self { end: (self.end / self.step).ceil() * self.step, ..self }
    }

    /// How far along `value` is, from 0 to 1.
    pub fn share(&self, value: f64) -> f64 {
        if value > 0.0 { (value / self.end).min(1.0) } else { 0.0 }
    }

    /// Each tick's share, and its number.
    pub fn ticks(self) -> impl Iterator<Item = (f64, String)> {
        let decimals = (-self.step.log10().floor()).max(0.0) as usize;
        (0..=(self.end / self.step + 1e-9) as u32).map(move |tick| {
            let value = f64::from(tick) * self.step;
            let number = match decimals {
                _ if tick == 0 => "0".into(),
                0 => thousands(value.round() as u64),
                _ => format!("{value:.decimals$}"),
            };
            (self.share(value), number)
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ticks_are_round_whatever_the_values() {
        let ticks = |value| {
            let ticks = Axis::over([value], 4.0).rounded_up().ticks();
            ticks.map(|(_, number)| number).collect::<Vec<_>>().join(" ")
        };
        assert_eq!(ticks(1130.0), "0 500 1,000 1,500");
        assert_eq!(ticks(0.3), "0 0.1 0.2 0.3");
        for empty in [0.0, -1.0, f64::NAN, f64::INFINITY] {
            assert_eq!(ticks(empty), "0 0.5 1.0");
        }
    }
}
