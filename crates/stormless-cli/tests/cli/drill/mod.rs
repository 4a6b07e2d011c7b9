//! `stormless drill`. Each check meets a client or a server that passes it, and one that fails it.

mod commands;
mod own;
mod peers;
mod servers;

use serde_json::Value;

use crate::support::Sandbox;

/// A drill's exit code and JSON report.
struct Drilled {
    code: i32,
    report: Value,
}

async fn drill(sandbox: &Sandbox, args: &[&str]) -> Drilled {
    // A busy machine takes a while to start some dozens of programs.
    let output = sandbox.command(&[&["drill", "--json"], args].concat()).output();
    let output = tokio::time::timeout(crate::support::PATIENCE * 6, output).await.unwrap().unwrap();
    let stderr = String::from_utf8_lossy(&output.stderr);
    let report = serde_json::from_slice(&output.stdout).expect(&stderr);
    Drilled { code: output.status.code().unwrap(), report }
}

impl Drilled {
    fn findings(&self) -> impl Iterator<Item = &Value> {
        let sections = self.report["sections"].as_array().unwrap();
        sections.iter().flat_map(|section| section["checks"].as_array().unwrap())
    }

    /// The checks that have this verdict.
    fn with(&self, verdict: &str) -> String {
        let found = self.findings().filter(|finding| finding["verdict"] == verdict);
        found.map(|finding| finding["check"].as_str().unwrap()).collect::<Vec<_>>().join(" ")
    }

    /// A check's verdict, and its requests, writes and duplicates.
    fn line(&self, section: usize, check: &str) -> String {
        let finding = self.finding(section, check);
        let numbers = ["requests", "writes", "duplicates"].map(|name| finding[name].to_string());
        format!("{} {}", finding["verdict"].as_str().unwrap(), numbers.join(" "))
    }

    fn detail(&self, section: usize, check: &str) -> &str {
        self.finding(section, check)["detail"].as_str().unwrap()
    }

    fn finding(&self, section: usize, check: &str) -> &Value {
        let checks = self.report["sections"][section]["checks"].as_array().unwrap();
        checks.iter().find(|finding| finding["check"] == check).expect(check)
    }

    #[track_caller]
    fn assert_fails(&self, checks: &str) {
        let details: Vec<_> = self.findings().map(|finding| finding["detail"].as_str()).collect();
        assert_eq!(
            (self.with("fail"), self.code),
            (checks.into(), i32::from(!checks.is_empty())),
            "{details:#?}"
        );
        assert!(self.findings().all(|it| it["verdict"] != "fail" || it["advice"].is_string()));
    }
}
