//! Tells `send`'s caller what to do about an unknown write.

use std::borrow::Cow;

use http::{StatusCode, header};
use stormless::{AttemptRecord, Key, Report, Safety, StatusCheck, StopReason};
use stormless_core::{__private::StatusCheckInternals, config::Template, routing::Route};

use super::{Args, Hop};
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
    look_up: Option<LookUp>,
}

/// The `reconcile` command, but for what only the call can tell.
struct LookUp {
    words: Vec<String>,
    url: String,
    /// What is left out, as it may be a secret.
    to_add: Vec<&'static str>,
}

impl Advice {
    pub fn new(args: &Args, hop: &Hop, route: &Route<'_>, safety: Safety) -> Self {
        let guard = StatusCheck::guard();
        let is_usable = |check: &&StatusCheck| **check != guard || safety == Safety::Key;
        let check =
            args.contract.keys.guard.then_some(&guard).or(route.status_check).filter(is_usable);
        let look_up = check.map(|check| {
            let mut words = vec!["-X".to_owned(), hop.method.to_string()];
            words.extend(carried_over());
            words.extend(args.contract.keys.guard.then(|| "--guard".into()));
            words.extend((*check == guard).then(|| "--cancel".into()));
            let has_credentials =
                !args.request.headers.is_empty() || hop.headers.contains_key(header::AUTHORIZATION);
            let to_add = [
                has_credentials.then_some("the same credentials and headers (-H)"),
                check.template().is_ok_and(Template::needs_body).then_some("the same body (-d)"),
            ];
            LookUp {
                words,
                url: format!("{}{}", hop.origin, hop.uri.path()),
                to_add: to_add.into_iter().flatten().collect(),
            }
        });
        Self { is_keyed: safety == Safety::Key, look_up }
    }

    /// The key and the command are part of the result, so they go past the log. A key that
    /// `must_be_told` is one that the caller has no other way to learn.
    pub fn give(
        &self,
        report: Option<&Report>,
        first_sent: &str,
        key: Option<&Key>,
        must_be_told: bool,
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
                "a 422 can mean that the key was first used for another request; a look-up by that key would then tell of the other"
            );
        }
        if let Some(LookUp { words, url, to_add }) = &self.look_up {
            let key = key.map(|key| ["--key", key.expose()]);
            let words = words.iter().map(String::as_str).chain(key.into_iter().flatten());
            let words: Vec<_> = words.chain(["--first-sent", first_sent, url]).map(quote).collect();
            let with = if to_add.is_empty() {
                String::new()
            } else {
                format!(", with {}", to_add.join(" and "))
            };
            return log::say(format_args!(
                "stormless: to find out, run this{with}:\n  stormless reconcile {}",
                words.join(" ")
            ));
        }
        let is_keyed = report.map_or(self.is_keyed, |report| report.safety() == Safety::Key);
        match report.and_then(Report::stop_reason) {
            Some(StopReason::KeyExpired) => tracing::error!(
                "the server may have forgotten the key, so look the write up there; if it keeps keys for longer, say so with --key-retention"
            ),
            stop if is_keyed && stop != Some(StopReason::UnknownResult) => tracing::error!(
                "the endpoint has no status check; to take the write up, send it again with the same key and --first-sent {first_sent}, within the key's retention (5m unless the contract or --key-retention states it)"
            ),
            _ => tracing::error!(
                "the endpoint offers no way to find out, as it has no status check; look in the service before you send the write again"
            ),
        }
        if let Some(key) = key.filter(|_| must_be_told) {
            log::say(format_args!("stormless: the key was {}", key.expose()));
        }
    }
}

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

/// One word for a POSIX shell.
fn quote(word: &str) -> Cow<'_, str> {
    let is_plain = |c: char| c.is_ascii_alphanumeric() || "%+,-./:=@_".contains(c);
    if !word.is_empty() && word.chars().all(is_plain) {
        word.into()
    } else {
        format!("'{}'", word.replace('\'', r"'\''").replace(char::is_control, " ")).into()
    }
}
