//! `stormless plan`: applies the retry rule to each line of JSON, and prints its decision.

use std::{
    collections::BTreeMap,
    fs::File,
    io,
    io::{BufRead, BufReader, BufWriter, Read, Write},
    path::PathBuf,
};

use encoding_rs_io::DecodeReaderBytesBuilder;
use serde_json::{Value, json, value::RawValue};
use stormless::{Safety, StopReason};
use stormless_core::{
    call::rule::{Situation, decide},
    config::file::{NotText, nearest, values::MethodName},
    control::backoff,
};

use crate::{
    exit::{Exit, Usage},
    log,
};

const MAX_LINE: u64 = 1 << 20;

const FIELDS: [&str; 13] = [
    "method",
    "status",
    "transportError",
    "attempt",
    "nowMs",
    "deadlineMs",
    "baseMs",
    "capMs",
    "maxAttempts",
    "randomUnit",
    "retryAfterMs",
    "idempotencyKey",
    "statusEndpoint",
];

#[derive(clap::Args)]
#[command(after_help = r#"Examples:
  echo '{"method":"GET","status":503,"attempt":2,"nowMs":0,"deadlineMs":3000}' |
      stormless plan    # {"retry":true,"delayMs":200,"backoffMs":400}"#)]
pub struct Args {
    /// One JSON object a line [default: standard input]
    file: Option<PathBuf>,
}

pub fn run(args: &Args) -> Result<Exit, Usage> {
    let file = args.file.as_ref().filter(|path| path.as_os_str() != "-");
    let name = file.map_or("the input".into(), |path| path.display().to_string());
    let unreadable = |error: io::Error| Usage::new(format!("cannot read {name}: {error}"));
    let source: Box<dyn Read> = match file {
        Some(path) => Box::new(File::open(path).map_err(unreadable)?),
        None => Box::new(io::stdin()),
    };
    // UTF-16 is converted as it streams. Anything else passes through, and is checked line by line.
    let decoded = DecodeReaderBytesBuilder::new().utf8_passthru(true).build(source);
    let mut input = BufReader::new(decoded);
    let mut output = BufWriter::new(io::stdout());
    let (mut line, mut exit) = (Vec::new(), Exit::Success);
    for number in 1.. {
        line.clear();
        let length =
            input.by_ref().take(MAX_LINE).read_until(b'\n', &mut line).map_err(unreadable)?;
        if length == 0 {
            break;
        }
        let result = if length as u64 == MAX_LINE && !line.ends_with(b"\n") {
            input.skip_until(b'\n').map_err(unreadable)?;
            Err("longer than 1 MiB".to_owned())
        } else {
            decide_line(&line, number)
        };
        let mut written = match result {
            Ok(None) => Ok(()),
            Ok(Some(decision)) => writeln!(output, "{decision}"),
            // A bad line gets a line of output too, so that the output stays in step with the input.
            Err(problem) => {
                log::say(format_args!("error: line {number}: {problem}"));
                exit = Exit::Usage;
                writeln!(output, "{}", json!({ "error": problem, "line": number }))
            }
        };
        // Flush before a read that may block: the caller may be waiting for this decision before it
        // writes the next line.
        if !input.buffer().contains(&b'\n') {
            written = written.and_then(|()| output.flush());
        }
        if written.is_err() {
            return Ok(Exit::after_output(written));
        }
    }
    Ok(exit)
}

/// Returns the decision for one line of input, or `None` if the line is blank.
fn decide_line(line: &[u8], number: usize) -> Result<Option<Value>, String> {
    let not_text = || NotText { line: number }.to_string();
    let line = str::from_utf8(line).map_err(|_| not_text())?;
    // Input that was joined with `cat` has a byte order mark at the start of each of its files.
    let line = line.trim_start_matches('\u{feff}').trim_ascii();
    if line.is_empty() {
        return Ok(None);
    }
    match Input::parse(line) {
        Ok(input) => input.decision().map(Some),
        // The decoder puts this character where UTF-16 is malformed.
        Err(_) if line.contains(char::REPLACEMENT_CHARACTER) => Err(not_text()),
        Err(problem) => Err(problem),
    }
}

/// One line's fields. They stay text until they are needed, since `1e999` is valid JSON that must
/// read as "not finite", and not as a bad line.
struct Input<'a>(BTreeMap<String, &'a RawValue>);

impl<'a> Input<'a> {
    fn parse(line: &'a str) -> Result<Self, String> {
        let fields: BTreeMap<String, &RawValue> = serde_json::from_str(line).map_err(|error| {
            // serde's message is not used, because it can quote the line.
            if error.is_data() {
                "expected one JSON object".to_owned()
            } else {
                format!("not valid JSON, at column {}", error.column())
            }
        })?;
        // A test vector holds its input beside the expected answer.
        if let (Some(inner), None) = (fields.get("input"), fields.get("method")) {
            let inner =
                serde_json::from_str(inner.get()).map_err(|_| "`input` must be an object")?;
            return Self::reject_typos(inner);
        }
        Self::reject_typos(fields)
    }

    /// Unknown fields are ignored, unless one looks like a typo of a missing field. Ignoring a
    /// misspelt `retryAfterMs` would give a wrong decision.
    fn reject_typos(fields: BTreeMap<String, &'a RawValue>) -> Result<Self, String> {
        let absent: Vec<_> =
            FIELDS.into_iter().filter(|known| !fields.contains_key(*known)).collect();
        for name in fields.keys().filter(|name| !FIELDS.contains(&name.as_str())) {
            if let Some(meant) = nearest(name, &absent) {
                return Err(format!(
                    "unknown field `{}`; did you mean `{meant}`?",
                    name.escape_debug()
                ));
            }
        }
        Ok(Self(fields))
    }

    fn text(&self, name: &str) -> Option<&str> {
        self.0.get(name).map(|value| value.get())
    }

    /// The field, or `default` where it is left out; nothing if it is not a finite number.
    fn number(&self, name: &str, default: Option<f64>) -> Option<f64> {
        self.text(name)
            .map_or(default, |text| text.parse().ok())
            .filter(|number| number.is_finite())
    }

    fn whole_number(&self, name: &str, default: Option<f64>, least: f64) -> Option<f64> {
        self.number(name, default).filter(|number| number.fract() == 0.0 && *number >= least)
    }

    fn is_null(&self, name: &str) -> bool {
        matches!(self.text(name), None | Some("null"))
    }

    fn flag(&self, name: &str) -> Result<bool, String> {
        match self.text(name) {
            None | Some("null" | "false") => Ok(false),
            Some("true") => Ok(true),
            Some(_) => Err(format!("`{name}` must be true or false")),
        }
    }

    fn decision(&self) -> Result<Value, String> {
        let method = self.text("method").and_then(|text| serde_json::from_str::<String>(text).ok());
        let MethodName(method) = method
            .and_then(|name| name.parse().ok())
            .ok_or("`method` must be an HTTP method, such as \"GET\"")?;
        let status = self.number("status", None);
        if status.is_none() && !self.is_null("status") {
            return Err("`status` must be a number or null".into());
        }
        let is_protected = self.flag("idempotencyKey")? | self.flag("statusEndpoint")?;
        let attempt = self.whole_number("attempt", None, 0.0);
        let attempts = match (attempt, self.whole_number("maxAttempts", Some(3.0), 1.0)) {
            (Some(attempt), Some(max_attempts)) => Some((attempt, max_attempts)),
            _ => None,
        };
        let timing = self.timing(attempts.map_or(0.0, |(attempt, _)| attempt));
        let hint = self.number("retryAfterMs", None).filter(|hint| *hint >= 0.0);

        // An invalid value gets a harmless default here, and is reported below. The order of the
        // arms decides which reason wins when there are several.
        let Timing { now, deadline, backoff, jitter } = timing.unwrap_or_default();
        let decision = decide(Situation {
            repeatable: is_protected || Safety::of_method(&method) != Safety::Never,
            transient: self.flag("transportError")? || matches!(status, Some(429.0 | 503.0)),
            attempts_left: attempts.is_none_or(|(attempt, most)| attempt < most),
            now,
            deadline,
            jitter,
            hint,
        });
        let reason = match decision {
            Err(
                stop @ (StopReason::UnknownResult
                | StopReason::NotTransient
                | StopReason::MaxAttempts),
            ) => stop.as_str(),
            _ if attempts.is_none() => "invalid-attempt",
            _ if timing.is_none() => "invalid-delay",
            _ if hint.is_none() && !self.is_null("retryAfterMs") => "invalid-retry-after",
            Err(stop) => stop.as_str(),
            Ok(delay) => {
                return Ok(
                    json!({ "retry": true, "delayMs": json_number(delay), "backoffMs": json_number(backoff) }),
                );
            }
        };
        Ok(json!({ "retry": false, "reason": reason }))
    }

    fn timing(&self, attempt: f64) -> Option<Timing> {
        let base = self.number("baseMs", Some(100.0)).filter(|base| *base >= 0.0)?;
        let cap = self.number("capMs", Some(2000.0)).filter(|cap| *cap >= base)?;
        let backoff = backoff::ceiling(base, cap, attempt);
        Some(Timing {
            now: self.number("nowMs", None)?,
            deadline: self.number("deadlineMs", None)?,
            backoff,
            jitter: (backoff * self.number("randomUnit", Some(0.5))?.clamp(0.0, 1.0)).floor(),
        })
    }
}

#[derive(Clone, Copy, Default)]
struct Timing {
    now: f64,
    deadline: f64,
    backoff: f64,
    jitter: f64,
}

/// A whole number is written as `200`, not `200.0`.
fn json_number(number: f64) -> Value {
    if number.fract() == 0.0 && number < 2f64.powi(53) {
        (number as u64).into()
    } else {
        number.into()
    }
}
