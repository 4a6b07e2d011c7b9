//! Text as it is shown: other people's made safe for its place, and numbers made readable.

use std::{fmt::Write, time::Duration};

/// Whether `c` could break a line, drive a terminal or reorder what is shown.
fn is_unprintable(c: char) -> bool {
    c.is_control() || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}' | '\u{feff}')
}

/// `text` on one line, for a terminal or a comment.
pub fn one_line(text: &str) -> String {
    let words: Vec<_> = text.split_whitespace().collect();
    words.join(" ").replace(is_unprintable, "\u{fffd}")
}

/// `text` as a TOML string, on one line.
pub fn toml_string(text: &str) -> String {
    let mut quoted = String::from('"');
    for c in text.chars() {
        match c {
            '"' | '\\' => quoted.extend(['\\', c]),
            '\n' => quoted.push_str("\\n"),
            _ if is_unprintable(c) => drop(write!(quoted, "\\u{:04X}", u32::from(c))),
            _ => quoted.push(c),
        }
    }
    quoted + "\""
}

/// A number with its noun.
pub fn count(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

/// A time as the file would write it, to the millisecond.
pub fn duration(time: Duration) -> String {
    let millis = (time.as_micros() + 500) / 1000;
    let whole = |unit: u128, least: u128| millis >= unit * least && millis.is_multiple_of(unit);
    match millis {
        _ if whole(86_400_000, 2) => format!("{}d", millis / 86_400_000),
        _ if whole(3_600_000, 1) => format!("{}h", millis / 3_600_000),
        _ if whole(60_000, 2) => format!("{}m", millis / 60_000),
        1..1000 => format!("{millis}ms"),
        _ => format!("{}s", millis as f64 / 1000.0),
    }
}
