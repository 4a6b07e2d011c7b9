//! Points in time as servers and people write them.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use jiff::{Timestamp, civil::DateTime, fmt::rfc2822, tz::Offset};

const EPOCH: DateTime = DateTime::constant(1970, 1, 1, 0, 0, 0, 0);

/// Reads an HTTP date in any of its three forms, or an RFC 2822 or RFC 3339 time.
///
/// The weekday may be wrong or missing, since it adds nothing. `now` decides the century of a
/// two-digit year. Times before 1970 read as 1970.
pub fn parse(text: &str, now: SystemTime) -> Option<SystemTime> {
    let text = text.trim();
    let dated = without_weekday(text);
    let utc = dated.trim_end_matches("GMT").trim_end_matches("UTC").trim_end();
    let civil = DateTime::strptime("%d %b %Y %H:%M:%S", utc)
        .ok()
        .filter(|date| date.year() >= 1000)
        .or_else(|| DateTime::strptime("%b %e %H:%M:%S %Y", utc).ok())
        .or_else(|| in_nearest_century(DateTime::strptime("%d-%b-%y %H:%M:%S", utc).ok()?, now));
    let since_epoch = match civil {
        Some(civil) => civil.duration_since(EPOCH),
        None => rfc2822::DateTimeParser::new()
            .parse_timestamp(dated)
            .or_else(|_| text.parse::<Timestamp>())
            .ok()?
            .as_duration(),
    };
    // The calendar has no second 60 and reads it as 59, which would be early.
    let leap = Duration::from_secs(text.contains(":59:60").into());
    UNIX_EPOCH.checked_add(Duration::try_from(since_epoch).unwrap_or_default() + leap)
}

/// Writes a time as RFC 3339 in UTC, rounded down to the millisecond.
pub fn format(time: SystemTime) -> String {
    format!("{:.3}", Timestamp::try_from(time).unwrap_or(Timestamp::MAX))
}

/// Writes a time as an HTTP date, rounded down to the second.
pub fn format_http(time: SystemTime) -> String {
    let time = Offset::UTC.to_datetime(Timestamp::try_from(time).unwrap_or(Timestamp::MAX));
    time.strftime("%a, %d %b %Y %H:%M:%S GMT").to_string()
}

fn without_weekday(text: &str) -> &str {
    const DAYS: [&str; 7] = ["mon", "tue", "wed", "thu", "fri", "sat", "sun"];
    let starts_with = |day: &&str| text.get(..3).is_some_and(|s| s.eq_ignore_ascii_case(day));
    if DAYS.iter().any(starts_with) {
        text.trim_start_matches(char::is_alphabetic).trim_start_matches([',', ' '])
    } else {
        text
    }
}

/// RFC 9110 section 5.6.7: a two-digit year is the latest one that is at most 50 years ahead.
fn in_nearest_century(date: DateTime, now: SystemTime) -> Option<DateTime> {
    let latest = Offset::UTC.to_datetime(Timestamp::try_from(now).ok()?).year() + 50;
    date.with().year(latest - (latest - date.year()).rem_euclid(100)).build().ok()
}

/// Whether a first-sent `time` is in the future, which would extend its key's retention. One minute
/// of clock skew is allowed.
pub fn is_future(time: SystemTime, now: SystemTime) -> bool {
    time.duration_since(now).is_ok_and(|ahead| ahead.as_secs() >= 60)
}

/// Reads a time that a caller says has passed, such as when a write was first sent.
///
/// # Errors
///
/// A sentence that says what is wrong. It does not repeat the text.
pub fn parse_past(text: &str, now: SystemTime) -> Result<SystemTime, &'static str> {
    match parse(text, now) {
        None => Err("expected a time with a zone, such as 2026-03-01T12:00:00Z"),
        Some(time) if is_future(time, now) => Err("this time is in the future; check its zone"),
        Some(time) => Ok(time),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(text: &str) -> Option<String> {
        parse(text, UNIX_EPOCH + Duration::from_secs(1_800_000_000)).map(format)
    }

    #[test]
    fn every_form_of_one_instant_reads_the_same() {
        for text in [
            "Sun, 06 Nov 1994 08:49:37 GMT",
            "Sunday, 06-Nov-94 08:49:37 GMT",
            "Sun Nov  6 08:49:37 1994",
            "Wed, 06 Nov 1994 08:49:37 GMT",
            "Sun, 6 Nov 1994 08:49:37 UTC",
            "Sun, 06 Nov 1994 09:49:37 +0100",
            "1994-11-06T10:49:37+02:00",
        ] {
            assert_eq!(read(text).as_deref(), Some("1994-11-06T08:49:37.000Z"), "{text}");
        }
    }

    #[test]
    fn a_two_digit_year_is_at_most_fifty_years_ahead() {
        assert_eq!(read("Monday, 01-Jan-77 00:00:00 GMT").unwrap()[..4], *"2077");
        assert_eq!(read("Monday, 01-Jan-78 00:00:00 GMT").unwrap()[..4], *"1978");
    }

    #[test]
    fn a_leap_second_is_not_read_early() {
        assert_eq!(read("Thu, 31 Dec 2026 23:59:60 GMT").unwrap(), "2027-01-01T00:00:00.000Z");
    }

    #[test]
    fn a_time_without_a_zone_is_not_guessed() {
        assert_eq!(read("2026-11-06T10:49:37"), None);
    }
}
