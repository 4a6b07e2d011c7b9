//! Arithmetic on time that cannot overflow, and durations as people write them.

use std::time::{Duration, Instant};

use jiff::{Span, SpanRelativeTo};

/// Stands for every longer duration. No call lasts this long, and any platform's `Instant` has
/// room for it.
pub const FOREVER: Duration = Duration::from_secs(30 * 365 * 86_400);

/// `start + wait`, for a wait of any size.
#[inline]
pub fn later(start: Instant, wait: Duration) -> Instant {
    start + wait.min(FOREVER)
}

/// The whole milliseconds in `time`.
#[inline]
pub fn millis(time: Duration) -> u64 {
    u64::try_from(time.as_millis()).unwrap_or(u64::MAX)
}

/// A number of seconds as a duration. Negative numbers and NaN are zero.
pub fn from_secs(secs: f64) -> Duration {
    if secs > 0.0 {
        Duration::try_from_secs_f64(secs).map_or(FOREVER, |wait| wait.min(FOREVER))
    } else {
        Duration::ZERO
    }
}

/// Reads a duration with units, such as `2s`, `1.5s`, `500 ms`, `1m0s` or `7d`.
///
/// # Errors
///
/// A sentence that says how to write it. It does not repeat the text.
pub fn parse_duration(text: &str) -> Result<Duration, &'static str> {
    let text = text.trim().to_ascii_lowercase();
    if text.starts_with('-') {
        return Err("a duration cannot be negative");
    }
    match text.parse::<f64>() {
        Ok(0.0) => return Ok(Duration::ZERO),
        Ok(_) => return Err("a duration needs a unit, as in \"5s\" or \"500ms\""),
        Err(_) => {}
    }
    // "1,500s" means two things, depending on who wrote it.
    if text.as_bytes().windows(2).any(|pair| pair[0] == b',' && pair[1].is_ascii_digit()) {
        return Err("write a duration without a comma, as in \"1.5s\" or \"1500ms\"");
    }
    let text = if text.starts_with('.') { format!("0{text}") } else { text };
    text.parse::<Span>()
        .and_then(|span| span.to_duration(SpanRelativeTo::days_are_24_hours()))
        .ok()
        .and_then(|signed| Duration::try_from(signed).ok())
        .map(|duration| duration.min(FOREVER))
        .ok_or("expected a duration such as \"500ms\", \"1.5s\", \"2m\", \"24h\" or \"7d\"")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn durations_are_read_as_people_write_them() {
        for (text, millis) in [
            ("1.5s", 1500),
            ("500 ms", 500),
            (" 2 Seconds ", 2000),
            ("1m0s", 60_000),
            ("1h 30m", 5_400_000),
            (".5s", 500),
            ("7d", 604_800_000),
            ("0", 0),
        ] {
            assert_eq!(parse_duration(text), Ok(Duration::from_millis(millis)), "{text}");
        }
    }

    #[test]
    fn unclear_durations_are_refused() {
        for text in ["", "5", "1.5", "-1s", "1s ago", "1,500s", "1 month", "soon", "NaN", "1e99s"] {
            assert!(parse_duration(text).is_err(), "{text}");
        }
    }

    #[test]
    fn seconds_saturate_at_both_ends() {
        assert_eq!(from_secs(f64::INFINITY), FOREVER);
        assert_eq!(from_secs(1e40), FOREVER);
        assert_eq!(from_secs(f64::NAN), Duration::ZERO);
        assert_eq!(from_secs(-1.0), Duration::ZERO);
    }
}
