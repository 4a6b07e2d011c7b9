//! Collects findings, and sets aside those that the file allows.

use std::collections::HashSet;

use stormless_core::config::file::{Excerpt, Node, nearest};

use super::{
    Code, Inventory, Severity,
    inventory::{Entry, prose},
};
use crate::text::one_line;

/// One thing that is wrong with a file, or doubtful.
#[derive(Debug)]
pub struct Finding {
    /// Its kind.
    pub code: Code,
    /// What is wrong, on one line.
    pub message: String,
    /// How to mend it, on one line.
    pub help: String,
    /// Where it is.
    pub excerpt: Excerpt,
    /// The name of the upstream that it is about.
    pub upstream: Option<String>,
    /// The method and the path of the endpoint that it is about.
    pub endpoint: Option<String>,
    /// The reason for which the file allows it.
    pub allowed: Option<String>,
}

/// What a finding is about.
#[derive(Clone, Copy)]
pub(super) struct Subject<'a> {
    /// The table whose `allow` covers it.
    pub table: Option<&'a Node>,
    pub upstream: Option<&'a str>,
    pub endpoint: Option<&'a str>,
}

impl<'a> From<&'a Entry<'_>> for Subject<'a> {
    fn from(entry: &'a Entry<'_>) -> Self {
        let upstream = Some(&*entry.route.upstream.name);
        Self { table: Some(entry.table), upstream, endpoint: Some(entry.name()) }
    }
}

pub(super) struct Findings<'a> {
    inventory: &'a Inventory,
    found: Vec<Finding>,
    /// A line that several upstreams inherit is reported once.
    seen: HashSet<(Code, usize, String, bool)>,
    /// Where the entries of `allow` that were needed start.
    used: HashSet<usize>,
    /// Where the tables that have an error start.
    unready: HashSet<usize>,
}

impl<'a> Findings<'a> {
    pub fn new(inventory: &'a Inventory) -> Self {
        let (seen, used, unready) = Default::default();
        Self { inventory, found: Vec::new(), seen, used, unready }
    }

    pub fn add(&mut self, subject: Subject<'_>, code: Code, at: &Node, message: &str, help: &str) {
        let allow = subject.table.and_then(|table| table.get("allow"));
        let allowed = allow.filter(|_| code.can_be_allowed()).and_then(|allow| {
            let (name, entry) =
                allow.entries().find(|(name, _)| Code::named(name) == Some(code))?;
            self.used.insert(entry.span().start);
            prose(allow, name)
        });
        if allowed.is_none() && code.severity() == Severity::Error {
            self.unready.extend(subject.table.map(|table| table.span().start));
        }
        if self.seen.insert((code, at.span().start, message.to_owned(), allowed.is_some())) {
            self.found.push(Finding {
                code,
                message: one_line(message),
                help: one_line(help),
                excerpt: self.inventory.file.excerpt(at),
                upstream: subject.upstream.map(Into::into),
                endpoint: subject.endpoint.map(Into::into),
                allowed: allowed.map(Into::into),
            });
        }
    }

    /// The findings, and the ids of the endpoints that have an error.
    pub fn finish(mut self, has_drift: bool) -> (Vec<Finding>, HashSet<usize>) {
        let inventory = self.inventory;
        for site in inventory.routes.upstreams() {
            let (table, upstream) = (inventory.table_of(site), Some(&*site.name));
            self.audit_allow(Subject { table, upstream, endpoint: None }, has_drift);
            for entry in inventory.entries_of(site) {
                self.audit_allow((&entry).into(), has_drift);
            }
        }
        self.found.sort_by_key(|finding| finding.excerpt.line);
        (self.found, self.unready)
    }

    fn audit_allow(&mut self, subject: Subject<'_>, has_drift: bool) {
        let Some(allow) = subject.table.and_then(|table| table.get("allow")) else { return };
        for (name, entry) in allow.entries() {
            let (code, problem, help) = match Code::named(name) {
                None => {
                    let names: Vec<_> = Code::ALL.iter().map(|code| code.as_str()).collect();
                    let help = match nearest(name, &names) {
                        Some(meant) => format!("did you mean `{meant}`?"),
                        None => "use the code that a finding shows in square brackets".into(),
                    };
                    (Code::BadAllow, "is not a code", help)
                }
                Some(code) if !code.can_be_allowed() => (
                    Code::BadAllow,
                    "cannot be allowed",
                    "mend the finding, and remove this".into(),
                ),
                Some(_) if prose(allow, name).is_none() => {
                    (Code::BadAllow, "is allowed with no reason", "say why it is acceptable".into())
                }
                Some(code) if code.is_drift() && !has_drift => continue,
                Some(_) if self.used.contains(&entry.span().start) => continue,
                Some(_) => {
                    let help =
                        "remove it, or move it to the endpoint or upstream that has the finding";
                    (Code::UnusedAllow, "is allowed, but was not found here", help.into())
                }
            };
            self.add(subject, code, entry, &format!("`{name}` {problem}"), &help);
        }
    }
}
