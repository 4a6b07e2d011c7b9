//! Audits a `stormless.toml`, and says how ready each endpoint is.

mod audit;
mod code;
mod drift;
mod explain;
mod findings;
mod inventory;
mod readiness;
mod rehearsal;

pub use self::{
    code::{Code, Severity},
    drift::Drift,
    explain::{Explanation, Reaction, Setting},
    findings::Finding,
    inventory::Inventory,
    readiness::Row,
    rehearsal::{First, Run, WorstCase},
};

/// What an audit found.
#[derive(Debug)]
pub struct Report {
    /// In the order of their lines, the allowed ones too.
    pub findings: Vec<Finding>,
    /// One for each endpoint that does not clash with an earlier one.
    pub rows: Vec<Row>,
}

impl Report {
    /// Audits `inventory`, and reports its `drift` from a document too.
    pub fn of(inventory: &Inventory, drift: Option<&Drift<'_>>) -> Self {
        let mut findings = findings::Findings::new(inventory);
        audit::audit(inventory, &mut findings);
        if let Some(drift) = drift {
            drift.report(&mut findings);
        }
        let (findings, unready) = findings.finish(drift.is_some());
        let row = |entry: inventory::Entry<'_>| {
            Row::of(&entry, !(unready.contains(&entry.id()) || inventory.is_contested(&entry)))
        };
        Self { findings, rows: inventory.entries().map(row).collect() }
    }

    /// The findings that are not allowed.
    pub fn standing(&self) -> impl Iterator<Item = &Finding> {
        self.findings.iter().filter(|finding| finding.allowed.is_none())
    }

    /// How many of those have `severity`.
    pub fn count(&self, severity: Severity) -> usize {
        self.standing().filter(|finding| finding.code.severity() == severity).count()
    }
}
