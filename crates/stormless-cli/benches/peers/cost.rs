//! The instructions and the allocations of one request, counted by callgrind. Unlike a time, they are
//! nearly the same on every run, so they show what a change costs.

use std::fs;

use stormless_report::{Align, Table, thousands};

use crate::{
    Result, load,
    load::Requests,
    setup::{Bench, Upstream, pinned_command},
    support::{number_after, stormless_binary},
};

pub fn count(bench: &Bench) -> Result<String> {
    let columns = [
        ("one request", Align::Left),
        ("instructions", Align::Right),
        ("allocations", Align::Right),
    ];
    let mut table = Table::new(columns);
    for (name, args, upstream, requests) in [
        ("proxy, GET", &["proxy"][..], Upstream::Http1, Requests::Get),
        ("proxy, POST", &["proxy"], Upstream::Http1, Requests::Post),
        ("proxy, GET, HTTP/2", &["proxy"], Upstream::Http2, Requests::Get),
        (
            "guard on SQLite, keyed POST",
            &["guard", "--store", "sqlite:cost.db"],
            Upstream::Http1,
            Requests::KeyedPost,
        ),
    ] {
        // The difference between two runs leaves out starting and stopping.
        let short = profile(bench, args, upstream, (requests, 2))?;
        let long = profile(bench, args, upstream, (requests, 7))?;
        let [requests, instructions, allocations] = [0, 1, 2].map(|at| long[at] - short[at]);
        table.row([
            name.to_owned(),
            thousands((instructions / requests) as u64),
            format!("{:.1}", allocations / requests),
        ]);
    }
    Ok(table.to_text(false))
}

/// The requests, instructions and allocations of a sidecar that is under load for `secs`.
fn profile(
    bench: &Bench,
    args: &[&str],
    upstream: Upstream,
    (requests, secs): (Requests, u32),
) -> Result<[f64; 3]> {
    let mut command = pinned_command(None, "valgrind");
    command.args(["--tool=callgrind", "--callgrind-out-file=cost.out", "--compress-strings=no"]);
    command.arg(stormless_binary());
    let sidecar = bench.start_sidecar(command.args(args).args(["--threads", "1"]), upstream)?;
    let ran = load::run(bench, None, &sidecar, requests, secs)?;
    sidecar.stop()?;
    let profile = fs::read_to_string(bench.path("cost.out"))?;
    Ok([ran.requests, number_after(&profile, "totals:")?, allocations(&profile)?])
}

/// The calls that enter mimalloc to allocate. Rust's own allocator functions are inlined, so they
/// cannot be counted. In a profile, a `calls=` line counts the calls from the last `fn` to the last `cfn`.
fn allocations(profile: &str) -> Result<f64> {
    let in_mimalloc = |function: &str| function.trim_start_matches('_').starts_with("mi_");
    let (mut caller, mut callee, mut calls) = ("", "", 0.0);
    for line in profile.lines() {
        if let Some(function) = line.strip_prefix("fn=") {
            caller = function;
        } else if let Some(function) = line.strip_prefix("cfn=") {
            callee = function;
        } else if line.starts_with("calls=")
            && !in_mimalloc(caller)
            && in_mimalloc(callee)
            && callee.contains("alloc")
        {
            calls += number_after(line, "calls=")?;
        }
    }
    if calls == 0.0 {
        return Err(
            "the profile has no allocation; valgrind may be too old to read the binary".into()
        );
    }
    Ok(calls)
}
