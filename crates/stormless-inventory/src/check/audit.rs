//! The rules that a file is held to.

use http::Method;
use stormless_core::{
    __private::{KeyTermsInternals, StatusCheckInternals},
    Budget, Jitter, Safety, StopReason,
    config::{CheckKind, file::Node},
    routing::{ResolvedUpstream, Route, UNLISTED},
};
use stormless_report::plural;

use super::{
    Code, Inventory,
    findings::{Findings, Subject},
    inventory::{Entry, Layers, method_of, prose},
    rehearsal,
};
use crate::text::duration;

/// A finding about a policy: its code, its place, its message and its help.
type PolicyFinding<'a> = (Code, &'a Node, String, &'static str);

pub(super) fn audit(inventory: &Inventory, findings: &mut Findings<'_>) {
    let upstreams = inventory.routes.upstreams();
    let only_the_policy = upstreams.is_empty().then(|| inventory.routes.upstream_named(UNLISTED));
    for site in upstreams.iter().chain(only_the_policy) {
        let table = inventory.table_of(site);
        let subject = Subject { table, upstream: table.map(|_| &*site.name), endpoint: None };
        let layers = inventory.layers(site, None, None);
        let inherited = policy(site.unlisted_route(Safety::Read), &layers);
        for (code, at, message, help) in &inherited {
            findings.add(subject, *code, at, message, help);
        }
        if let Some(table) = table {
            upstream(site, table, subject, findings);
        }
        for entry in inventory.entries_of(site) {
            for (code, at, message, help) in policy(entry.route, &entry.layers) {
                if !inherited.iter().any(|old| old.0 == code && old.1.span() == at.span()) {
                    findings.add((&entry).into(), code, at, &message, help);
                }
            }
            method(&entry, findings);
            record(&entry, findings);
            key(&entry, findings);
            status_check(&entry, findings);
        }
    }
    for clash in &inventory.clashes {
        let site = &upstreams[clash.upstream];
        let table = inventory.table_of(site).and_then(|it| it.list("endpoint").get(clash.endpoint));
        let Some((method, path)) = table.and_then(|it| method_of(it).zip(it.get("path"))) else {
            continue;
        };
        let name = format!("{method} {}", path.text().trim());
        let subject = Subject { table, upstream: Some(&site.name), endpoint: Some(&name) };
        let help = "merge the two, and keep the stricter safety; until then the file does not load";
        findings.add(
            subject,
            Code::EndpointClash,
            path,
            &format!("`{name}` {}", clash.reason),
            help,
        );
    }
}

fn policy<'a>(route: Route<'_>, layers: &Layers<'a>) -> Vec<PolicyFinding<'a>> {
    let (limits, mut found) = (&route.contract.policy, Vec::new());
    if let (Jitter::None, Some(at)) = (limits.backoff.jitter, layers.own(&["policy.jitter"])) {
        let message = "with no jitter, clients that fail together retry together";
        found.push((Code::NoJitter, at, message.into(), "remove this, or set `jitter = \"full\"`"));
    }
    let deadline = duration(limits.deadline);
    if let Some(timeout) = limits.attempt_timeout.filter(|timeout| *timeout > limits.deadline)
        && let Some(at) = layers.own(&["policy.attempt_timeout", "policy.deadline"])
    {
        let message = format!(
            "an attempt of {} can never fit in the deadline of {deadline}",
            duration(timeout)
        );
        let help = "lower `attempt_timeout` or raise `deadline`, so that a stall can be retried";
        found.push((Code::AttemptsDoNotFit, at, message, help));
    }
    let run = rehearsal::refused_at_once(route);
    let shaping = ["max_attempts", "deadline", "base", "cap", "min_attempt_time", "jitter"]
        .map(|key| format!("policy.{key}"));
    if run.ending.is_some_and(|ending| ending.stop == Some(StopReason::DeadlineExhausted))
        && let Some(at) = layers.own(&shaping.each_ref().map(String::as_str))
    {
        let message = format!(
            "with average pauses, the deadline of {deadline} has room for {} of {}, even if each fails at once",
            run.attempts,
            plural(limits.max_attempts as usize, "attempt"),
        );
        let help = "lower `max_attempts`, `base` or `cap`, or raise `deadline`";
        found.push((Code::AttemptsDoNotFit, at, message, help));
    }
    found
}

fn upstream(
    site: &ResolvedUpstream,
    table: &Node,
    subject: Subject<'_>,
    findings: &mut Findings<'_>,
) {
    let mut add = |code, key, problem, help| {
        let at = table.get(key).unwrap_or(table);
        findings.add(subject, code, at, &format!("upstream `{}` {problem}", site.name), help);
    };
    if site.control.budget == Budget::unlimited() {
        let problem = "has no retry budget, so in an outage every call makes all its attempts";
        add(Code::NoBudget, "budget", problem, "remove this, or give the budget more `tokens`");
    }
    match &site.url {
        Some(url) if url.userinfo().is_some() => add(
            Code::CredentialsInUrl,
            "url",
            "has credentials in its URL",
            "remove them from this file, and have callers send an `Authorization` header",
        ),
        None if !table.list("endpoint").is_empty() => add(
            Code::MissingUrl,
            "name",
            "has endpoints but no URL, so no request to a host matches them",
            "add its `url`, such as \"https://orders.example/v1\"",
        ),
        _ => {}
    }
}

/// Any word is a valid method, so a slip loads, and its contract never applies.
fn method(entry: &Entry<'_>, findings: &mut Findings<'_>) {
    let method = &entry.method;
    if Safety::of_method(method) == Safety::Never
        && !matches!(*method, Method::POST | Method::PATCH)
    {
        let at = entry.table.get("method").unwrap_or(entry.path);
        let message = format!("`{method}` is not one of HTTP's usual methods");
        let help = "correct it, or allow this if the API has such a method";
        findings.add(entry.into(), Code::UnknownMethod, at, &message, help);
    }
}

/// What the people who run an endpoint need to know.
fn record(entry: &Entry<'_>, findings: &mut Findings<'_>) {
    let (name, safety) = (entry.name(), entry.route.safety);
    let mut need = |code, key, at: &Node, problem: &str, example| {
        if prose(entry.table, key).is_none() {
            let (at, help) = (entry.table.get(key).unwrap_or(at), format!("say {example}"));
            findings.add(entry.into(), code, at, &format!("`{name}` {problem} no `{key}`"), &help);
        }
    };
    if safety.is_write() {
        for (code, key, example) in [
            (
                Code::MissingEffect,
                "effect",
                "what a repeat would do twice, as in `effect = \"creates an order\"`",
            ),
            (Code::MissingOwner, "owner", "who answers for it, as in `owner = \"orders team\"`"),
            (
                Code::MissingOnUnknown,
                "on_unknown",
                "what to do when it may have happened, as in `on_unknown = \"look the order up\"`",
            ),
        ] {
            need(code, key, entry.path, "is a write with", example);
        }
    }
    let is_laxer_than_its_method = matches!(
        (Safety::of_method(&entry.method), safety),
        (Safety::Never, Safety::Read | Safety::Idempotent) | (Safety::Idempotent, Safety::Read)
    );
    if is_laxer_than_its_method {
        let at = entry.table.get("safety").unwrap_or(entry.path);
        let example = "what makes a repeat harmless, as in `why = \"it only searches\"`";
        need(Code::MissingWhy, "why", at, &format!("is declared `{safety}` with"), example);
    }
}

fn key(entry: &Entry<'_>, findings: &mut Findings<'_>) {
    let (name, route, table) = (entry.name(), entry.route, entry.table.get("key"));
    if route.safety != Safety::Key {
        let is_looked_up = route.status_check.is_some();
        if let (Some(at), Safety::Never, false) = (table, route.safety, is_looked_up) {
            let message = format!("`{name}` has a `key`, which protects nothing under `never`");
            let help = "set `safety = \"key\"` if the server honours it, or else remove it";
            findings.add(entry.into(), Code::UnusedKey, at, &message, help);
        }
        return;
    }
    let at = table.or(entry.table.get("safety")).unwrap_or(entry.path);
    let (retention, scope, concurrent) = route.contract.key.promises();
    for (is_stated, code, term, question) in [
        (
            retention.is_some(),
            Code::MissingRetention,
            "retention",
            "how long the server remembers a key, as in `retention = \"24h\"`",
        ),
        (
            scope.is_some(),
            Code::MissingScope,
            "scope",
            "among whose requests the server looks for it: \"account\", \"credential\" or \"global\"",
        ),
        (
            concurrent.is_some(),
            Code::MissingConcurrent,
            "concurrent",
            "whether two requests with one key can run at once: \"excluded\" or \"may-run\"",
        ),
    ] {
        if !is_stated {
            let message = format!("the key of `{name}` has no `{term}`");
            let help = format!("in this `key` or the upstream's, say {question}");
            findings.add(entry.into(), code, at, &message, &help);
        }
    }
    let deadline = route.contract.policy.deadline;
    if let Some(retention) = retention.filter(|retention| *retention < deadline) {
        let at = entry.layers.own(&["key.retention", "policy.deadline"]).unwrap_or(at);
        let message = format!(
            "the key of `{name}` is forgotten after {}, before the deadline of {}",
            duration(retention),
            duration(deadline)
        );
        let help = "lower `deadline`, or have the server keep keys for longer";
        findings.add(entry.into(), Code::ShortRetention, at, &message, help);
    }
}

fn status_check(entry: &Entry<'_>, findings: &mut Findings<'_>) {
    let (name, route) = (entry.name(), entry.route);
    let mut add = |code, key, message: String, help| {
        findings.add(
            entry.into(),
            code,
            entry.table.get(key).unwrap_or(entry.path),
            &message,
            help,
        );
    };
    if route.safety == Safety::StatusCheck && route.status_check.is_none() {
        let message = format!("`{name}` has the safety `status-check`, but no `status_check`");
        let help =
            "add one, as in `status_check = { path = \"/orders/{json:/id}\", settle = \"2s\" }`";
        add(Code::MissingStatusCheck, "safety", message, help);
    }
    if entry.table.get("status_check.path").is_some_and(|path| has_credentials(path.text())) {
        let message = format!("the status check of `{name}` has credentials in its query");
        let help = "remove them; a status check is sent with the call's own credentials";
        add(Code::CredentialsInUrl, "status_check.path", message, help);
    }
    let Some(CheckKind::Status { settle }) = route.status_check.map(|check| check.kind()) else {
        return;
    };
    let (settle, deadline) = (duration(settle), duration(route.contract.policy.deadline));
    let (code, when, help) = match rehearsal::settles(route) {
        (false, _) => (
            Code::SettleTooLong,
            "can never fit",
            "raise `deadline`; lower `settle` only if a write is sure to show sooner",
        ),
        (true, false) => (
            Code::SettleAfterTimeout,
            "does not fit after a timeout",
            "set a shorter `attempt_timeout`, or raise `deadline`",
        ),
        (true, true) => return,
    };
    let message =
        format!("the `settle` of `{name}`, {settle}, {when} in the deadline of {deadline}");
    add(code, "status_check.settle", message, help);
}

/// Whether the query of `path` has a fixed value under a secret's name.
fn has_credentials(path: &str) -> bool {
    let query = path.split_once('?').map_or("", |(_, query)| query).to_ascii_lowercase();
    query.split('&').filter_map(|pair| pair.split_once('=')).any(|(name, value)| {
        let secrets = ["key", "token", "secret", "password", "signature", "sig", "auth"];
        secrets.iter().any(|end| name.ends_with(end)) && !value.is_empty() && !value.contains('{')
    })
}
