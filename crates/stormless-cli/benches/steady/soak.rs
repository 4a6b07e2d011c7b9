//! Ten minutes of calls through the proxy, mixed faults and the guard.

use std::{net::SocketAddr, time::Duration};

use rusqlite::{Connection, OpenFlags};
use stormless_faults::Fault;
use tokio::{
    task::JoinSet,
    time::{Instant, sleep, sleep_until, timeout},
};

use crate::{
    Findings, Result,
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
    ("files", 15.0),
    ("tasks", 15.0),
    ("guard MiB", 2.0),
    ("files", 15.0),
    ("tasks", 15.0),
    ("keys", 200.0),
    ("store MiB", 0.5),
];

type Sample = [f64; LEVELS.len()];

pub async fn run() -> Result<Findings> {
    let service = Service::start()?;
    let flags = &format!("--retention {RETENTION_SECONDS}s");
    let guard = Sidecar::start("guard", service.addr, Setup { flags, ..Setup::default() }).await?;
    let chances = FAULTS.iter().map(|(chance, fault)| Ok((*chance, fault.parse::<Fault>()?)));
    let faults = stormless_faults::Proxy::builder()
        .random(1, chances.collect::<Result<Vec<_>>>()?)
        .start(&format!("http://{}", guard.addr))?;
    let setup = Setup {
        upstream: "policy = { attempt_timeout = '1s', deadline = '5s' }",
        endpoint: &format!("status_check = 'guard'\nkey.retention = '{RETENTION_SECONDS}s'"),
        ..Setup::default()
    };
    let proxy = Sidecar::start("proxy", faults.addr(), setup).await?;

    let columns: Vec<_> = ["minute"].into_iter().chain(LEVELS.map(|(name, _)| name)).collect();
    let mut findings = Findings::new(&columns);
    let (before, start) = (sample(&proxy, &guard).await?, Instant::now());
    let load = tokio::spawn(load(proxy.addr, start));
    let (mut minutes, mut most_keys) = (Vec::new(), 0.0);
    for minute in 0..MINUTES {
        let mut samples = Vec::new();
        for second in 1..=60 {
            sleep_until(start + Duration::from_secs((minute * 60 + second).into())).await;
            samples.push(sample(&proxy, &guard).await?);
        }
        most_keys = samples.iter().map(|[.., keys, _]| *keys).fold(most_keys, f64::max);
        minutes.push(medians(&mut samples));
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
    let after = sample(&proxy, &guard).await?;

    let rows = (1..).map(|minute: u32| minute.to_string()).zip(&minutes);
    for (name, sample) in
        [("before".into(), &before)].into_iter().chain(rows).chain([("after".into(), &after)])
    {
        let cell = |(value, (level, _)): (&f64, (&str, f64))| {
            format!("{value:.*}", usize::from(level.ends_with("MiB")))
        };
        findings.table.row([name].into_iter().chain(sample.iter().zip(LEVELS).map(cell)));
    }
    findings.table.note(format!(
        "{calls} calls, {successes} successes, {} requests at the faults, {} writes, {} run twice, at most {most_keys} keys",
        faults.request_count(),
        service.keys(),
        service.repeats()
    ));
    // The first minute is for warming up.
    let (early, late) = (medians(&mut minutes[1..4].to_vec()), medians(&mut minutes[7..].to_vec()));
    for (at, (level, slack)) in LEVELS.into_iter().enumerate() {
        findings.expect(late[at] <= early[at] * 1.1 + slack, level, "it stays flat");
    }
    // A key is purged at most one retention after it has expired.
    let needed = f64::from(2 * RETENTION_SECONDS * RATE);
    findings.expect(most_keys <= needed, "store", "it holds only what its retention needs");
    findings.expect(has_rested, "afterwards", "files, tasks, keys and buffers are as before");
    findings.expect(successes * 2 > calls, "calls", "most succeed");
    findings.expect(service.repeats() == 0, "writes", "none runs twice");
    Ok(findings)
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
    let answer = timeout(patience, caller.answer()).await.ok().transpose()?;
    Ok(answer.is_some_and(|answer| answer.status == 200))
}

async fn sample(proxy: &Sidecar, guard: &Sidecar) -> Result<Sample> {
    let store = Connection::open_with_flags(guard.path(STORE), OpenFlags::SQLITE_OPEN_READ_ONLY)?;
    let keys: u32 = store.query_row("SELECT count(*) FROM keys", [], |row| row.get(0))?;
    drop(store);
    let size = |end| guard.path(&format!("{STORE}{end}")).metadata().map(|file| file.len());
    Ok([
        proxy.resident_mib()?,
        proxy.open_files()? as f64,
        proxy.metric("stormless_tasks").await?,
        guard.resident_mib()?,
        guard.open_files()? as f64,
        guard.metric("stormless_tasks").await?,
        keys.into(),
        (size("")? + size("-wal")?) as f64 / f64::from(1 << 20),
    ])
}

fn medians(samples: &mut [Sample]) -> Sample {
    std::array::from_fn(|at| {
        samples.sort_by(|a, b| a[at].total_cmp(&b[at]));
        samples[samples.len() / 2][at]
    })
}
