//! The four questions, answered for one endpoint.

use std::time::Duration;

use http::Method;
use stormless_core::{
    __private::{KeyTermsInternals, StatusCheckInternals},
    Concurrent, KeyTerms, Safety,
    config::CheckKind,
};

use super::{
    WorstCase,
    inventory::{Entry, prose},
};
use crate::{openapi::Carrier, text::duration};

/// How ready one endpoint is.
#[derive(Debug)]
pub struct Row {
    /// Its upstream's name.
    pub upstream: String,
    /// Its method.
    pub method: Method,
    /// Its path's template.
    pub path: String,
    /// The line of that path.
    pub line: usize,
    /// Which effect a repeat would have.
    pub effect: Option<String>,
    /// Who answers for it.
    pub owner: Option<String>,
    /// Its safety.
    pub safety: Safety,
    /// Why its retries are safe.
    pub why: String,
    /// The time that a call is allowed.
    pub deadline: Duration,
    /// The attempts that a call is allowed.
    pub max_attempts: u32,
    /// The most that a call can cost.
    pub worst_case: WorstCase,
    /// What to do when the result is unknown.
    pub on_unknown: Option<String>,
    /// Whether it has no error, but for those that are allowed.
    pub is_ready: bool,
}

impl Row {
    pub(super) fn of(entry: &Entry<'_>, is_ready: bool) -> Self {
        let (route, said) = (entry.route, |key| prose(entry.table, key).map(str::to_owned));
        Self {
            upstream: route.upstream.name.to_string(),
            method: entry.method.clone(),
            path: entry.template().to_owned(),
            line: entry.layers.file.line(entry.path),
            effect: said("effect"),
            owner: said("owner"),
            safety: route.safety,
            why: why(entry),
            deadline: route.contract.policy.deadline,
            max_attempts: route.contract.policy.max_attempts,
            worst_case: WorstCase::of(route),
            on_unknown: said("on_unknown"),
            is_ready,
        }
    }
}

/// Where `terms` put a key.
pub(super) fn carrier(terms: &KeyTerms) -> Carrier {
    match terms.pointer() {
        Some(pointer) => Carrier::Json(pointer.to_string()),
        None => Carrier::Header(terms.header_name().to_string()),
    }
}

fn why(entry: &Entry<'_>) -> String {
    const NOT_REPEATED: &str = "not repeated once it may have arrived";
    let route = entry.route;
    let (retention, _, concurrent) = route.contract.key.promises();
    let mut reasons = Vec::from_iter(prose(entry.table, "why").map(str::to_owned));
    match route.safety {
        Safety::Read | Safety::Idempotent if !reasons.is_empty() => {}
        safety @ (Safety::Read | Safety::Idempotent)
            if safety == Safety::of_method(&entry.method) =>
        {
            let what = if safety == Safety::Read { "changes nothing" } else { "is idempotent" };
            reasons.push(format!("{} {what}", entry.method));
        }
        Safety::Read | Safety::Idempotent => reasons.push("no reason is given".into()),
        Safety::Key if concurrent == Some(Concurrent::MayRun) => {
            reasons.push(format!("{NOT_REPEATED}, as two requests with its key may both run"));
        }
        Safety::Key => {
            let kept = retention.map(|time| format!(", kept for {}", duration(time)));
            let scope = entry
                .layers
                .find("key.scope")
                .map(|(_, scope)| format!(", {} scope", scope.text().trim().to_ascii_lowercase()));
            reasons.push(format!(
                "one key in {}{}{}",
                carrier(&route.contract.key),
                kept.unwrap_or_default(),
                scope.unwrap_or_default()
            ));
        }
        Safety::StatusCheck if route.status_check.is_some() => {
            reasons.push("repeated only once it is shown to be absent".into());
        }
        _ => reasons.push(NOT_REPEATED.into()),
    }
    let checking = route.status_check.filter(|_| route.safety.is_write()).map(|it| it.kind());
    reasons.extend(checking.map(|checking| match checking {
        CheckKind::Guard => "looked up at the guard".into(),
        CheckKind::Status { settle } => {
            format!("a status check settles it in {}", duration(settle))
        }
    }));
    if route.safety.is_write() && route.not_applied != Default::default() {
        reasons
            .push(format!("{:?} taken as not applied", route.not_applied).replace(['[', ']'], ""));
    }
    reasons.join("; ")
}
