//! The `overload` scenario of `stormless simulate`, on real sockets with the real sidecars.
//!
//! `cargo bench --bench overload [-- SEED]` takes five minutes. All the variants run at once, on the
//! same arrivals, each with its own proxies and its own service.

mod support;

use std::{
    io,
    io::Write,
    process::Command,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::Duration,
};

use axum::{Router, extract::State, routing::post};
use bytes::Bytes;
use http::Request;
use http_body_util::{BodyExt, Full};
use hyper_util::{
    client::legacy::{Client, connect::HttpConnector},
    rt::TokioExecutor,
};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use stormless_lab::simulate::recovery;
use stormless_report::{Align, Table, thousands};
use tempfile::NamedTempFile;
use tokio::{
    net::TcpSocket,
    time::{Instant, sleep_until},
};

use crate::support::{Process, Result, stormless_binary};

const RATE: f64 = 280.0;
const CAPACITY: u32 = 300;
const LATENCY: Duration = Duration::from_millis(10);
const STALL_START: Duration = Duration::from_secs(10);
const STALL_END: Duration = Duration::from_secs(20);
const SECONDS: usize = 300;

#[derive(Clone, Copy)]
struct Variant {
    name: &'static str,
    /// Lines for the proxies' upstream.
    settings: &'static str,
    proxies: usize,
    /// Whether the caller retries by itself, out of a budget of 20% of its calls.
    has_ratio_budget: bool,
    has_guard: bool,
}

const STORMLESS: Variant = Variant {
    name: "stormless",
    settings: "",
    proxies: 1,
    has_ratio_budget: false,
    has_guard: false,
};
const NO_RETRIES: Variant =
    Variant { name: "no retries", settings: "policy.max_attempts = 1", ..STORMLESS };
/// The first variant is the baseline for the others.
const VARIANTS: [Variant; 6] = [
    NO_RETRIES,
    Variant { name: "no budget", settings: "budget = false", ..STORMLESS },
    Variant { name: "20% ratio budget", has_ratio_budget: true, ..NO_RETRIES },
    STORMLESS,
    Variant { name: "stormless, 20 proxies", proxies: 20, ..STORMLESS },
    Variant { name: "stormless and the guard", has_guard: true, ..STORMLESS },
];

/// The counters and the queue that a variant's service and callers share.
#[derive(Clone)]
struct RunState {
    start: Instant,
    free_at: Instant,
    calls: u64,
    /// The calls that got no response from their proxy.
    broken: u64,
    /// What reached the service.
    requests: u64,
    goodput: [u32; SECONDS],
    /// The ratio budget.
    tokens: f64,
}

impl RunState {
    /// Whether the figures are valid. An overloaded machine loses calls, which sheds load and looks
    /// like a recovery.
    fn has_kept_up(&self, variant: &Variant) -> bool {
        let calm = &self.goodput[..STALL_START.as_secs() as usize];
        self.broken == 0
            && recovery(calm, RATE, Duration::ZERO).is_some()
            // Only the guard is meant to drop any.
            && (variant.has_guard || self.requests + self.calls / 1000 >= self.calls)
    }
}

type Shared = Arc<Mutex<RunState>>;

fn lock(state: &Shared) -> MutexGuard<'_, RunState> {
    state.lock().unwrap_or_else(PoisonError::into_inner)
}

#[tokio::main]
async fn main() -> Result<()> {
    // `cargo test --all-targets` runs this too, without that flag.
    if !std::env::args().any(|arg| arg == "--bench") {
        return Ok(());
    }
    let seed = std::env::args().find_map(|arg| arg.parse().ok()).unwrap_or(1);
    let files = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, Rlimit { current: files.maximum, ..files })?;

    let start = Instant::now() + Duration::from_secs(3);
    let runs = VARIANTS.map(|variant| tokio::spawn(run(variant, seed, start)));
    let figures = ["calls", "successes", "at the service", "recovery", "ratio"];
    let columns = figures.map(|name| (name, Align::Right));
    let mut table = Table::new([("arm", Align::Left)].into_iter().chain(columns));
    let (mut baseline, mut is_valid) = (None, true);
    for (variant, run) in VARIANTS.iter().zip(runs) {
        let state = run.await??;
        let took = recovery(&state.goodput, RATE, STALL_END).map(|time| time.as_secs_f64());
        let ratio = match (took, *baseline.get_or_insert(took)) {
            (Some(took), Some(baseline)) => Some(took / baseline),
            _ => None,
        };
        table.row([
            variant.name.to_owned(),
            thousands(state.calls),
            thousands(state.goodput.iter().copied().map(u64::from).sum()),
            thousands(state.requests),
            took.map_or("never".into(), |secs| format!("{secs} s")),
            ratio.map_or("-".into(), |ratio| format!("{ratio:.2}x")),
        ]);
        if !state.has_kept_up(variant) {
            table.note("It lost calls on their way, so these figures are void.");
            is_valid = false;
        }
    }
    write!(io::stdout(), "seed {seed}\n{}", table.to_text(false))?;
    if is_valid { Ok(()) } else { Err("this needs a free core, and 10,000 open files".into()) }
}

async fn run(variant: Variant, seed: u64, start: Instant) -> Result<RunState> {
    let state = RunState {
        start,
        free_at: start,
        calls: 0,
        broken: 0,
        requests: 0,
        goodput: [0; SECONDS],
        tokens: 50.0,
    };
    let state = Arc::new(Mutex::new(state));
    let (mut upstream, mut sidecars) = (serve(state.clone())?, Vec::new());
    if variant.has_guard {
        // Slightly more concurrency than the service can use keeps it busy, and its own queue short.
        let flags = "--store memory --anonymous --max-in-flight 8 --max-queued 100000";
        let args = ["guard", "--listen", "0", "--upstream", &upstream];
        upstream = launch(args.into_iter().chain(flags.split(' ')), &mut sidecars)?;
    }
    let mut config = NamedTempFile::new()?;
    write!(
        config,
        "policy.attempt_timeout = '1s'\n[[upstream]]\nurl = '{upstream}'\nlisten = 0\n{}\n\
         [[upstream.endpoint]]\nmethod = 'POST'\npath = '/orders'\nsafety = 'key'\n",
        variant.settings
    )?;
    let (path, mut urls) = (config.path().to_string_lossy(), Vec::new());
    for _ in 0..variant.proxies {
        urls.push(launch(["proxy", "--config", &path], &mut sidecars)? + "/orders");
    }

    let client = Client::builder(TokioExecutor::new()).build_http();
    let (mut rng, mut at) = (fastrand::Rng::with_seed(seed), 0.0);
    while at < SECONDS as f64 {
        sleep_until(start + Duration::from_secs_f64(at)).await;
        let url = urls[(rng.f64() * urls.len() as f64) as usize].clone();
        let (client, state) = (client.clone(), state.clone());
        tokio::spawn(async move {
            if call(variant, client, url, &state).await.is_err() {
                lock(&state).broken += 1;
            }
        });
        at -= (1.0 - rng.f64()).ln() / RATE;
    }
    // The calls that are still open break when the sidecars stop.
    Ok(lock(&state).clone())
}

/// Starts the service, and gives its URL. A request keeps its place in the one queue even if its
/// caller hangs up.
fn serve(state: Shared) -> Result<String> {
    async fn order(State(state): State<Shared>, _: Bytes) {
        let start_at = {
            let mut state = lock(&state);
            let stall = state.start + STALL_START..state.start + STALL_END;
            let next = state.free_at.max(Instant::now());
            let start_at = if stall.contains(&next) { stall.end } else { next };
            state.free_at = start_at + Duration::from_secs(1) / CAPACITY;
            state.requests += 1;
            start_at
        };
        sleep_until(start_at + LATENCY).await;
    }

    let socket = TcpSocket::new_v4()?;
    socket.bind(([127, 0, 0, 1], 0).into())?;
    let url = format!("http://{}", socket.local_addr()?);
    let service = Router::new().route("/orders", post(order)).with_state(state);
    tokio::spawn(axum::serve(socket.listen(4096)?, service).into_future());
    Ok(url)
}

/// Starts a sidecar that lives as long as `sidecars`, and gives its URL.
fn launch<'a>(
    args: impl IntoIterator<Item = &'a str>,
    sidecars: &mut Vec<Process>,
) -> Result<String> {
    let mut command = Command::new(stormless_binary());
    let sidecar = Process::start_sidecar(command.args(args).args(["--threads", "1"]).env_clear())?;
    let url = format!("http://{}", sidecar.addr);
    sidecars.push(sidecar);
    Ok(url)
}

async fn call(
    variant: Variant,
    client: Client<HttpConnector, Full<Bytes>>,
    url: String,
    state: &Shared,
) -> Result<()> {
    {
        let mut state = lock(state);
        state.calls += 1;
        state.tokens = (state.tokens + 0.2).min(50.0);
    }
    for attempt in 1.. {
        let response = client.request(Request::post(&url).body("sku=A1".into())?).await?;
        let is_success = response.status().is_success();
        response.collect().await?;
        let mut state = lock(state);
        let second = state.start.elapsed().as_secs() as usize;
        if let Some(successes) = state.goodput.get_mut(second) {
            *successes += u32::from(is_success);
        }
        if is_success || !variant.has_ratio_budget || attempt == 4 || state.tokens < 1.0 {
            break;
        }
        state.tokens -= 1.0;
    }
    Ok(())
}
