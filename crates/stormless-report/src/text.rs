//! Text that is safe to show, and numbers as people read them.

use std::{fmt, fmt::Write, time::Duration};

use unicode_width::UnicodeWidthStr;

/// What a piece of a report means, which sets its colour.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Tone {
    /// Neither good nor bad.
    #[default]
    Plain,
    /// A pass, or a success.
    Good,
    /// Something to look at.
    Warn,
    /// A fault, or a failure.
    Bad,
    /// Background.
    Muted,
}

impl Tone {
    pub(super) fn class(self) -> &'static str {
        match self {
            Self::Plain => "plain",
            Self::Good => "good",
            Self::Warn => "warn",
            Self::Bad => "bad",
            Self::Muted => "muted",
        }
    }

    /// `text` for a terminal, in this tone if `colour` is allowed.
    pub fn paint(self, text: &str, colour: bool) -> String {
        let text = printable(text);
        let code = match self {
            Self::Good if colour => 32,
            Self::Warn if colour => 33,
            Self::Bad if colour => 31,
            Self::Muted if colour => 2,
            _ => return text,
        };
        format!("\x1b[{code}m{text}\x1b[0m")
    }
}

/// Whether `c` could break a line, move a terminal's cursor, reorder the text around it, or make
/// XML ill-formed.
pub fn is_unprintable(c: char) -> bool {
    c.is_control()
        || matches!(c, '\u{61c}' | '\u{200e}' | '\u{200f}' | '\u{2028}'..='\u{202e}')
        || matches!(c, '\u{2066}'..='\u{2069}' | '\u{feff}' | '\u{fffe}' | '\u{ffff}')
}

/// `text` on one line, with each control character spelt out, as in `\n` and `\u{1b}`.
pub fn printable(text: &str) -> String {
    let mut shown = String::with_capacity(text.len());
    for c in text.chars() {
        if is_unprintable(c) { shown.extend(c.escape_default()) } else { shown.push(c) }
    }
    shown
}

/// `text` as printable lines of at most `width` columns. A longer word stays whole.
pub fn wrap(text: &str, width: usize) -> Vec<String> {
    let mut lines: Vec<String> = Vec::new();
    for word in text.split_ascii_whitespace().map(printable) {
        match lines.last_mut() {
            Some(line) if line.width() + 1 + word.width() <= width => line.extend([" ", &word]),
            _ => lines.push(word),
        }
    }
    lines
}

/// Text for an element or a quoted attribute of HTML or SVG.
pub(super) struct Escaped<'a>(pub &'a str);

impl fmt::Display for Escaped<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.chars().try_for_each(|c| match c {
            '&' | '<' | '>' | '"' | '\'' => write!(f, "&#{};", u32::from(c)),
            '\n' | '\t' => f.write_char(c),
            _ if is_unprintable(c) => write!(f, "{}", c.escape_default()),
            _ => f.write_char(c),
        })
    }
}

/// A number with its noun, as in `1 call` and `2 calls`.
pub fn plural(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// A count, as in `12,440`.
pub fn thousands(count: u64) -> String {
    match count {
        0..1000 => count.to_string(),
        _ => format!("{},{:03}", thousands(count / 1000), count % 1000),
    }
}

/// A time in about three digits, as in `3.3 ms`, `250 ms`, `1.25 s` and `3,600 s`.
pub fn duration(time: Duration) -> String {
    let secs = time.as_secs_f64();
    match secs {
        0.0 => "0 s".into(),
        ..0.009_95 => format!("{:.1} ms", secs * 1e3),
        ..0.999_5 => format!("{:.0} ms", secs * 1e3),
        ..9.995 => format!("{secs:.2} s"),
        ..99.95 => format!("{secs:.1} s"),
        _ => format!("{} s", thousands(secs.round() as u64)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn control_characters_are_spelt_out() {
        assert_eq!(printable("é\x1b[2J\r\n\u{9b}\u{202e}"), r"é\u{1b}[2J\r\n\u{9b}\u{202e}");
        assert_eq!(Tone::Bad.paint("\x07", true), "\x1b[31m\\u{7}\x1b[0m");
        assert_eq!(Escaped("<a b='\0'>&\n").to_string(), "&#60;a b=&#39;\\u{0}&#39;&#62;&#38;\n");
    }

    #[test]
    fn lines_break_between_words() {
        assert_eq!(wrap("a bb\nccc unbreakable d", 6), ["a bb", "ccc", "unbreakable", "d"]);
    }

    #[test]
    fn numbers_are_rounded_before_their_unit_is_chosen() {
        assert_eq!([0, 999, 1000, 12_003_004].map(thousands), ["0", "999", "1,000", "12,003,004"]);
        assert_eq!(
            [0, 3333, 9990, 999_900, 9_999_000, 3_600_000_000]
                .map(|micros| duration(Duration::from_micros(micros))),
            ["0 s", "3.3 ms", "10 ms", "1.00 s", "10.0 s", "3,600 s"]
        );
    }
}
