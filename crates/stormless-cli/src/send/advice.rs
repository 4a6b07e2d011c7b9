//! Tells `send`'s caller what to do about an unknown write.

use std::borrow::Cow;

use http::{StatusCode, header};
use stormless::{AttemptRecord, Key, Report, Safety, StatusCheck, StopReason};
use stormless_core::{__private::StatusCheckInternals, config::Template, routing::Route};

use super::{Args, RedirectStep};
use crate::log;

/// The flags that `reconcile` needs as `send` had them. None of their values is a secret.
const CARRIED_OVER: [&str; 7] = [
    "--config",
    "--deadline",
    "--key-retention",
    "--protocol",
    "--ca-file",
    "--client-cert",
    "--client-key",
];

pub struct Advice {
    is_keyed: bool,
    reconcile: Option<ReconcileCommand>,
}

/// The parts of the `reconcile` command that are known before the call. The key and the time of the
/// first attempt are added afterwards.
struct ReconcileCommand {
    words: Vec<String>,
    url: String,
    /// What the user must add. It is not printed, since it may be a secret.
    to_add: Vec<&'static str>,
}

impl ReconcileCommand {
    fn new(args: &Args, hop: &RedirectStep, check: &StatusCheck) -> Self {
        let mut words = vec!["-X".to_owned(), hop.method.to_string()];
        words.extend(carried_over());
        if args.contract.keys.guard {
            words.push("--guard".into());
        }
        if *check == StatusCheck::guard() {
            words.push("--cancel".into());
        }
        let mut to_add = Vec::new();
        if !args.request.headers.is_empty() || hop.headers.contains_key(header::AUTHORIZATION) {
            to_add.push("the same credentials and headers (-H)");
        }
        if check.template().is_ok_and(Template::needs_body) {
            to_add.push("the same body (-d)");
        }
        Self { words, url: format!("{}{}", hop.origin, hop.uri.path()), to_add }
    }
}

impl Advice {
    pub fn new(args: &Args, hop: &RedirectStep, route: &Route<'_>, safety: Safety) -> Self {
        let guard = StatusCheck::guard();
        let check = if args.contract.keys.guard { Some(&guard) } else { route.status_check };
        let reconcile = match check {
            // The guard looks a write up by its key, so it can't help with one that has none.
            Some(check) if *check != guard || safety == Safety::Key => {
                Some(ReconcileCommand::new(args, hop, check))
            }
            _ => None,
        };
        Self { is_keyed: safety == Safety::Key, reconcile }
    }

    /// Prints what to do next. The key and the `reconcile` command go straight to stderr, so that
    /// no log level hides them and no log stores them.
    ///
    /// `must_print_key` is set when the user has no other way to learn the key.
    pub fn print(
        &self,
        report: Option<&Report>,
        first_sent: &str,
        key: Option<&Key>,
        must_print_key: bool,
    ) {
        if let Some(advice) = report.and_then(Report::on_unknown) {
            tracing::error!("the contract says: {advice}");
        }
        let is_unprocessable =
            |attempt: &AttemptRecord| attempt.status() == Some(StatusCode::UNPROCESSABLE_ENTITY);
        if self.is_keyed
            && report.is_some_and(|report| report.attempts().iter().any(is_unprocessable))
        {
            tracing::error!(
                "a 422 can mean that the key was first used for another request; a status check by that key would then report on that other request"
            );
        }
        if let Some(ReconcileCommand { words, url, to_add }) = &self.reconcile {
            let key = key.map(|key| ["--key", key.expose()]);
            let words = words.iter().map(String::as_str).chain(key.into_iter().flatten());
            let words: Vec<_> = words.chain(["--first-sent", first_sent, url]).map(quote).collect();
            let last_check = report.and_then(|report| report.checks().last());
            let when = match last_check {
                // Another check would only say the same.
                Some(check)
                    if check.found() == stormless::Found::Unknown && check.status().is_some() =>
                {
                    "once the guard's operator has resolved the key"
                }
                _ => "to find out",
            };
            let with = if to_add.is_empty() {
                String::new()
            } else {
                format!(", with {}", to_add.join(" and "))
            };
            return log::say(format_args!(
                "stormless: {when}, run this{with}:\n  stormless reconcile {}",
                words.join(" ")
            ));
        }
        let is_keyed = report.map_or(self.is_keyed, |report| report.safety() == Safety::Key);
        match report.and_then(Report::stop_reason) {
            Some(StopReason::KeyExpired) => tracing::error!(
                "the server may have forgotten the key, so look the write up there; if it keeps keys for longer, say so with --key-retention"
            ),
            stop if is_keyed && stop != Some(StopReason::UnknownResult) => tracing::error!(
                "the endpoint has no status check; to resume the write, send it again with the same key and --first-sent {first_sent}, within the key's retention (5m unless the contract or --key-retention states it)"
            ),
            _ => tracing::error!(
                "the endpoint offers no way to find out, as it has no status check; look in the service before you send the write again"
            ),
        }
        if let Some(key) = key
            && must_print_key
        {
            log::say(format_args!("stormless: the key was {}", key.expose()));
        }
    }
}

/// The flags of [`CARRIED_OVER`] that this process was given, with their values as they were typed.
fn carried_over() -> Vec<String> {
    use clap::CommandFactory;

    let matches = crate::Cli::command().try_get_matches().ok();
    let given = |flag: &&str| {
        let id = flag.trim_start_matches('-').replace('-', "_");
        let value = matches.as_ref()?.subcommand()?.1.try_get_raw(&id).ok()??.next()?;
        Some([(*flag).to_owned(), value.to_string_lossy().into_owned()])
    };
    CARRIED_OVER.iter().filter_map(given).flatten().collect()
}

/// Quotes `word` for a POSIX shell, if it needs that.
fn quote(word: &str) -> Cow<'_, str> {
    let is_plain = |c: char| c.is_ascii_alphanumeric() || "%+,-./:=@_".contains(c);
    if !word.is_empty() && word.chars().all(is_plain) {
        word.into()
    } else {
        format!("'{}'", word.replace('\'', r"'\''").replace(char::is_control, " ")).into()
    }
}
