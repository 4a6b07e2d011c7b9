//! Formats text and durations for messages and for `stormless.toml`.

use std::{fmt::Write, time::Duration};

use stormless_report::{is_unprintable, printable};

/// Collapses white space and escapes unprintable characters, so that `text` is safe in a terminal
/// or a TOML comment.
pub fn one_line(text: &str) -> String {
    let words: Vec<_> = text.split_whitespace().collect();
    printable(&words.join(" "))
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

/// Formats a duration in the syntax of `stormless.toml`, rounded to the millisecond.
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
