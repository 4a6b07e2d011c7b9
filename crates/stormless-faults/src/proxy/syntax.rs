//! Parses and prints a fault in the syntax of `stormless faults --script`.

use std::{fmt, str::FromStr, time::Duration};

use super::fault::{Fault, Hint, Kind};

/// Text that names no [`Fault`]. The message does not repeat the text.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct InvalidFault(&'static str);

impl fmt::Display for InvalidFault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.0)
    }
}

impl std::error::Error for InvalidFault {}

impl FromStr for Fault {
    type Err = InvalidFault;

    fn from_str(text: &str) -> Result<Self, InvalidFault> {
        let text = text.to_ascii_lowercase();
        let mut words = text.split(':').map(str::trim).peekable();
        let name = words.next().unwrap_or_default();
        let time = words.next_if(|word| word.starts_with(|first: char| first.is_ascii_digit()));
        let fault = match (name, time.map(duration).transpose()?) {
            ("pass", None) => Self::pass(),
            ("stall", None) => Self::stall(),
            ("drop", None) => Self::drop_answer(),
            ("reset", None) => Self::reset(),
            ("cut", None) => Self::cut_body(),
            ("stall", Some(time)) => Self::stall_for(time),
            ("refuse", Some(time)) => Self::refuse(time),
            ("delay", Some(time)) => Self::delay(time),
            ("refuse" | "delay", None) => {
                return Err(InvalidFault("say for how long, as in refuse:2s or delay:500ms"));
            }
            ("pass" | "drop" | "reset" | "cut", Some(_)) => {
                return Err(InvalidFault("only stall, refuse and delay take a time"));
            }
            _ => match (name.parse(), time) {
                (Ok(status @ 200..=999), None) => Self::status(status),
                (Ok(200..=999), Some(_)) => {
                    return Err(InvalidFault(
                        "a status takes no time; for a Retry-After, write 429:retry-after=2s",
                    ));
                }
                _ => {
                    return Err(InvalidFault(
                        "expected a status from 200 to 999, pass, refuse, stall, drop, reset, cut or delay",
                    ));
                }
            },
        };
        words.try_fold(fault, with_option)
    }
}

fn with_option(fault: Fault, word: &str) -> Result<Fault, InvalidFault> {
    let takes_hint = matches!(fault.kind, Kind::Status(_, None));
    // A bare number means seconds, as it does in the header.
    let wait = |text: &str| text.parse().map(Duration::from_secs).or_else(|_| duration(text));
    match word.split_once('=').unwrap_or((word, "")) {
        ("after", "") if fault.can_be_before_or_after() => Ok(fault.after_service()),
        ("before", "") if fault.can_be_before_or_after() => Ok(fault.before_service()),
        ("after" | "before", "") => Err(InvalidFault(
            "only a status, drop, reset and a stall with no time take before or after",
        )),
        ("retry-after", text) if takes_hint => Ok(fault.retry_after(wait(text)?)),
        ("retry-after-date", text) if takes_hint => Ok(fault.retry_after_date(wait(text)?)),
        ("retry-after" | "retry-after-date", _) => {
            Err(InvalidFault("only a status takes a Retry-After, and only one"))
        }
        _ => Err(InvalidFault(
            "after the colon, expected before, after, retry-after=TIME or retry-after-date=TIME",
        )),
    }
}

fn duration(text: &str) -> Result<Duration, InvalidFault> {
    let units = [("ms", 0.001), ("s", 1.0), ("m", 60.0), ("h", 3600.0)];
    let read = |(unit, seconds): (&str, f64)| {
        Duration::try_from_secs_f64(text.strip_suffix(unit)?.parse::<f64>().ok()? * seconds).ok()
    };
    units.into_iter().find_map(read).ok_or(InvalidFault("expected a time such as 500ms or 2s"))
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut time = None;
        match self.kind {
            Kind::Pass => f.write_str("pass")?,
            Kind::Stall => f.write_str("stall")?,
            Kind::Drop => f.write_str("drop")?,
            Kind::Reset => f.write_str("reset")?,
            Kind::Cut => f.write_str("cut")?,
            Kind::StallFor(length) => time = Some(("stall:", length)),
            Kind::Refuse(length) => time = Some(("refuse:", length)),
            Kind::Delay(length) => time = Some(("delay:", length)),
            Kind::Status(status, hint) => {
                f.write_str(status.as_str())?;
                time = hint.map(|hint| match hint {
                    Hint::Seconds(wait) => (":retry-after=", wait),
                    Hint::Date(wait) => (":retry-after-date=", wait),
                });
            }
        }
        if self.delivers != Self::new(self.kind).delivers {
            f.write_str(if self.delivers { ":after" } else { ":before" })?;
        }
        time.map_or(Ok(()), |(words, time)| write!(f, "{words}{}s", time.as_secs_f64()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_fault_displays_as_it_parses() {
        let all = "pass 503 503:after 429:retry-after=2s 503:after:retry-after-date=3600s refuse:2s \
                   stall stall:before stall:0.25s drop drop:before reset reset:before cut delay:1.5s";
        for text in all.split(' ') {
            assert_eq!(text.parse::<Fault>().unwrap().to_string(), text);
        }
    }

    #[test]
    fn other_spellings_mean_the_same() {
        for (text, same) in [
            (" 429 : Retry-After=2", "429:retry-after=2s"),
            ("503:retry-after=1m:before", "503:retry-after=60s"),
            ("delay:250ms", "delay:0.25s"),
            ("drop:after", "drop"),
        ] {
            assert_eq!(text.parse::<Fault>().unwrap().to_string(), same);
        }
    }

    #[test]
    fn what_would_be_ignored_is_refused() {
        let all = " 100 1000 dorp refuse delay:2 delay:1e99s delay:-1s cut:1s 429:2s cut:before \
                   stall:1s:before drop:retry-after=1 429:retry-after=1:retry-after=2 429:retry-after 503:";
        for text in all.split(' ') {
            assert!(text.parse::<Fault>().is_err(), "{text}");
        }
    }
}
