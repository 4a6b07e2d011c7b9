//! Ten minutes of calls through the proxy, mixed faults and the guard.

use std::{net::SocketAddr, time::Duration};

use rusqlite::{Connection, OpenFlags};
use stormless_faults::Fault;
use tokio::{
    task::JoinSet,
    time::{Instant, sleep, sleep_until, timeout},
};

use crate::{
    PartReport, Result,
    caller::{Caller, ORDER},
    service::Service,
    sidecar::{Setup, Sidecar},
    until,
};

const MINUTES: u32 = 10;
const RATE: u32 = 100;
const RETENTION_SECONDS: u32 = 15;
const STORE: &str = "stormless-keys.db";
const FAULTS: [(f64, &str); 11] = [
    (0.04, "503"),
    (0.02, "503:after"),
    (0.002, "429:retry-after=1s"),
    (0.02, "drop"),
    (0.02, "reset"),
    (0.01, "reset:before"),
    (0.02, "cut"),
    (0.01, "stall"),
    (0.01, "stall:before"),
    (0.01, "delay:1500ms"),
    (0.0005, "refuse:500ms"),
];
/// Each with the amount by which it may rise, beyond a tenth, and still count as flat.
const LEVELS: [(&str, f64); 8] = [
    ("proxy MiB", 2.0),
    ("files", 30.0),
    ("tasks", 30.0),
    ("guard MiB", 2.0),
    ("files", 15.0),
    ("tasks", 15.0),
    ("keys", 200.0),
    ("store MiB", 0.5),
];

type Sample = [f64; LEVELS.len()];

pub async fn run() -> Result<PartReport> {
    let service = Service::start()?;
    let flags = &format!("--retention {RETENTION_SECONDS}s");
    let guard = Sidecar::start("guard", service.addr, Setup { flags, ..Setup::default() })?;
    let chances = FAULTS.iter().map(|(chance, fault)| Ok((*chance, fault.parse::<Fault>()?)));
    let faults = stormless_faults::Proxy::builder()
        .random(1, chances.collect::<Result<Vec<_>>>()?)
        .start(&format!("http://{}", guard.process.addr))?;
    let setup = Setup {
        upstream: "policy = { attempt_timeout = '1s', deadline = '5s' }",
        endpoint: &format!("status_check = 'guard'\nkey.retention = '{RETENTION_SECONDS}s'"),
        ..Setup::default()
    };
    let proxy = Sidecar::start("proxy", faults.addr(), setup)?;

    let columns: Vec<_> = ["minute"].into_iter().chain(LEVELS.map(|(name, _)| name)).collect();
    let mut report = PartReport::new(&columns);
    let (before, start) = (sample(&proxy, &guard).await?, Instant::now());
    let load = tokio::spawn(load(proxy.process.addr, start));
    let mut samples = Vec::new();
    for second in 1..=MINUTES * 60 {
        sleep_until(start + Duration::from_secs(second.into())).await;
        samples.push(sample(&proxy, &guard).await?);
    }
    let (calls, successes) = load.await??;
    // Idle connections and keys expire by themselves.
    let is_at_rest = async || {
        sleep(Duration::from_secs(1)).await;
        let now = sample(&proxy, &guard).await?;
        let counts = (0..LEVELS.len()).filter(|at| !LEVELS[*at].0.ends_with("MiB"));
        Ok(counts.into_iter().all(|at| now[at] <= before[at])
            && proxy.metric("stormless_buffered_bytes").await? == 0.0)
    };
    let has_rested = until("all is at rest", is_at_rest).await.is_ok();
    // The last look at the metrics has to close first.
    sleep(Duration::from_secs(1)).await;
    let after = sample(&proxy, &guard).await?;

    report.table.row(row("before".into(), &[before]));
    for (minute, samples) in (1..=MINUTES).zip(samples.chunks(60)) {
        report.table.row(row(minute.to_string(), samples));
    }
    report.table.row(row("after".into(), &[after]));
    let [.., most_keys, _] = extreme(&samples, f64::max);
    report.table.note(format!(
        "{calls} calls, {successes} successes, {} requests at the faults, {} writes, {} run twice, at most {most_keys} keys",
        faults.request_count(),
        service.keys(),
        service.repeats()
    ));
    // Each wave of calls leaves idle connections for a while, but only a leak raises the low points.
    // The first minute is for warming up.
    let (early, late) = (extreme(&samples[60..240], f64::min), extreme(&samples[420..], f64::min));
    for (at, (level, slack)) in LEVELS.into_iter().enumerate() {
        report.expect(late[at] <= early[at] * 1.1 + slack, level, "it stays flat");
    }
    // A key is purged at most one retention after it has expired.
    let needed = f64::from(2 * RETENTION_SECONDS * RATE);
    report.expect(most_keys <= needed, "store", "it holds only what its retention needs");
    report.expect(has_rested, "afterwards", "files, tasks, keys and buffers are as before");
    report.expect(successes * 2 > calls, "calls", "most succeed");
    report.expect(service.repeats() == 0, "writes", "none runs twice");
    Ok(report)
}

/// Gives the calls and the successes.
async fn load(proxy: SocketAddr, start: Instant) -> Result<(u32, u32)> {
    let (calls, mut successes, mut running) = (MINUTES * 60 * RATE, 0, JoinSet::new());
    for number in 0..calls {
        sleep_until(start + Duration::from_secs(number.into()) / RATE).await;
        running.spawn(call(proxy, number));
        while let Some(ended) = running.try_join_next() {
            successes += u32::from(ended??);
        }
    }
    for ended in running.join_all().await {
        successes += u32::from(ended?);
    }
    Ok((calls, successes))
}

/// Reads and writes, small and large. One caller in seven hangs up if it has to wait.
async fn call(proxy: SocketAddr, number: u32) -> Result<bool> {
    let mut caller = Caller::connect(proxy).await?;
    match number % 20 {
        0 => caller.send("GET /down/400000", "", b"").await,
        1..4 => caller.send("GET /down/30000", "", b"").await,
        4..6 => caller.post("/orders", &ORDER.repeat(100)).await,
        _ => caller.post("/orders", &ORDER).await,
    }?;
    let patience = Duration::from_millis(if number.is_multiple_of(7) { 50 } else { 60_000 });
    let response = timeout(patience, caller.response()).await.ok().transpose()?;
    Ok(response.is_some_and(|response| response.status == 200))
}

async fn sample(proxy: &Sidecar, guard: &Sidecar) -> Result<Sample> {
    let store = Connection::open_with_flags(guard.path(STORE), OpenFlags::SQLITE_OPEN_READ_ONLY)?;
    let keys: u32 = store.query_row("SELECT count(*) FROM keys", [], |row| row.get(0))?;
    drop(store);
    let size = |end| guard.path(&format!("{STORE}{end}")).metadata().map(|file| file.len());
    Ok([
        proxy.process.resident_mib()?,
        proxy.process.open_files()? as f64,
        proxy.metric("stormless_tasks").await?,
        guard.process.resident_mib()?,
        guard.process.open_files()? as f64,
        guard.metric("stormless_tasks").await?,
        keys.into(),
        (size("")? + size("-wal")?) as f64 / f64::from(1 << 20),
    ])
}

fn extreme(samples: &[Sample], pick: fn(f64, f64) -> f64) -> Sample {
    std::array::from_fn(|at| samples.iter().map(|sample| sample[at]).fold(f64::NAN, pick))
}

/// The lowest and the highest of each level.
fn row(name: String, samples: &[Sample]) -> impl Iterator<Item = String> {
    let ranges = extreme(samples, f64::min).into_iter().zip(extreme(samples, f64::max));
    let cells = ranges.zip(LEVELS).map(|((low, high), (level, _))| {
        let digits = usize::from(level.ends_with("MiB"));
        let [low, high] = [low, high].map(|value| format!("{value:.digits$}"));
        if low == high { low } else { format!("{low}-{high}") }
    });
    [name].into_iter().chain(cells)
}
