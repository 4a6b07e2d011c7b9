//! The real sidecars under many connections, huge bodies and long-running faults, on loopback. It reads `/proc`, and
//! fails if a target is missed.
//!
//! `cargo bench --bench steady [-- PART...]` runs `connections`, `files`, `backoff` and `transfers`,
//! in three minutes. `soak` takes eleven, and runs only if it is named.

mod backoff;
mod caller;
mod connections;
mod files;
mod pattern;
mod service;
mod sidecar;
mod soak;
#[path = "../support/mod.rs"]
mod support;
mod transfers;

use std::{io, io::Write, time::Duration};

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use stormless_report::{Align, Table};
use tokio::time::{Instant, sleep, timeout};

use crate::support::Result;

const PARTS: [&str; 5] = ["connections", "files", "backoff", "transfers", "soak"];
const CONNECTIONS: usize = 10_000;
const MAX_MIB: f64 = 300.0;
const TIMEOUT: Duration = Duration::from_secs(90);
const MAX_PART_TIME: Duration = Duration::from_secs(15 * 60);

/// A part's figures, and the targets that they miss.
struct PartReport {
    table: Table,
    misses: Vec<String>,
}

impl PartReport {
    fn new(columns: &[&str]) -> Self {
        let align = |at| if at == 0 { Align::Left } else { Align::Right };
        let columns = columns.iter().enumerate().map(|(at, name)| (*name, align(at)));
        Self { table: Table::new(columns), misses: Vec::new() }
    }

    fn expect(&mut self, holds: bool, subject: &str, target: &str) {
        if !holds {
            self.misses.push(format!("{subject}: {target}"));
        }
    }
}

#[tokio::main]
async fn main() -> Result<()> {
    // `cargo test --all-targets` runs this too, without that flag.
    if !std::env::args().any(|arg| arg == "--bench") {
        return Ok(());
    }
    let named: Vec<_> = std::env::args().skip(1).filter(|arg| !arg.starts_with('-')).collect();
    if named.iter().any(|name| !PARTS.contains(&name.as_str())) {
        return Err(format!("the parts are {}", PARTS.join(", ")).into());
    }
    let files = getrlimit(Resource::Nofile);
    if files.maximum.is_some_and(|most| most < 2 * CONNECTIONS as u64) {
        return Err("this needs a hard limit of 20,000 open files; see `ulimit -Hn`".into());
    }
    setrlimit(Resource::Nofile, Rlimit { current: files.maximum, ..files })?;

    let mut misses = Vec::new();
    for part in PARTS {
        if !(named.iter().any(|name| name == part) || (named.is_empty() && part != "soak")) {
            continue;
        }
        let run = async {
            match part {
                "connections" => connections::run().await,
                "files" => files::run().await,
                "backoff" => backoff::run().await,
                "transfers" => transfers::run().await,
                _ => soak::run().await,
            }
        };
        let report = timeout(MAX_PART_TIME, run).await??;
        writeln!(io::stdout(), "{part}\n{}", report.table.to_text(false))?;
        misses.extend(report.misses);
    }
    if misses.is_empty() { Ok(()) } else { Err(format!("missed: {}", misses.join("; ")).into()) }
}

async fn until(what: &str, mut holds: impl AsyncFnMut() -> Result<bool>) -> Result<()> {
    let started = Instant::now();
    while !holds().await? {
        if started.elapsed() > TIMEOUT {
            return Err(format!("gave up waiting until {what}").into());
        }
        sleep(Duration::from_millis(5)).await;
    }
    Ok(())
}

fn mib(value: f64) -> String {
    format!("{value:.1} MiB")
}
