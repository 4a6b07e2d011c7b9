//! The `overload` scenario of `stormless simulate`, on real sockets with the real sidecars.
//!
//! `cargo bench --bench overload [-- SEED]` takes five minutes. All the arms run at once, on the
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
struct Arm {
    name: &'static str,
    /// Lines for the proxies' upstream.
    settings: &'static str,
    proxies: usize,
    /// Whether the caller retries by itself, out of a budget of 20% of its calls.
    has_ratio_budget: bool,
    has_guard: bool,
}

const STORMLESS: Arm =
    Arm { name: "stormless", settings: "", proxies: 1, has_ratio_budget: false, has_guard: false };
const NO_RETRIES: Arm =
    Arm { name: "no retries", settings: "policy.max_attempts = 1", ..STORMLESS };
/// The first is the peer that the others are measured against.
const ARMS: [Arm; 6] = [
    NO_RETRIES,
    Arm { name: "no budget", settings: "budget = false", ..STORMLESS },
    Arm { name: "20% ratio budget", has_ratio_budget: true, ..NO_RETRIES },
    STORMLESS,
    Arm { name: "stormless, 20 proxies", proxies: 20, ..STORMLESS },
    Arm { name: "stormless and the guard", has_guard: true, ..STORMLESS },
];

/// What an arm's service and its callers share.
#[derive(Clone)]
struct Scene {
    start: Instant,
    free_at: Instant,
    calls: u64,
    /// The calls that got no answer from their proxy.
    broken: u64,
    /// What reached the service.
    requests: u64,
    goodput: [u32; SECONDS],
    /// The ratio budget.
    tokens: f64,
}

impl Scene {
    /// A starved machine loses calls on their way, which sheds load and feigns a recovery.
    fn has_kept_up(&self, arm: &Arm) -> bool {
        let calm = &self.goodput[..STALL_START.as_secs() as usize];
        self.broken == 0
            && recovery(calm, RATE, Duration::ZERO).is_some()
            // Only the guard is meant to drop any.
            && (arm.has_guard || self.requests + self.calls / 1000 >= self.calls)
    }
}

type Shared = Arc<Mutex<Scene>>;

fn lock(scene: &Shared) -> MutexGuard<'_, Scene> {
    scene.lock().unwrap_or_else(PoisonError::into_inner)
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
    let runs = ARMS.map(|arm| tokio::spawn(run(arm, seed, start)));
    let figures = ["calls", "successes", "at the service", "recovery", "ratio"];
    let columns = figures.map(|name| (name, Align::Right));
    let mut table = Table::new([("arm", Align::Left)].into_iter().chain(columns));
    let (mut peer, mut is_valid) = (None, true);
    for (arm, run) in ARMS.iter().zip(runs) {
        let scene = run.await??;
        let took = recovery(&scene.goodput, RATE, STALL_END).map(|time| time.as_secs_f64());
        let ratio = took.zip(*peer.get_or_insert(took)).map(|(took, peer)| took / peer);
        table.row([
            arm.name.to_owned(),
            thousands(scene.calls),
            thousands(scene.goodput.iter().copied().map(u64::from).sum()),
            thousands(scene.requests),
            took.map_or("never".into(), |secs| format!("{secs} s")),
            ratio.map_or("-".into(), |ratio| format!("{ratio:.2}x")),
        ]);
        if !scene.has_kept_up(arm) {
            table.note("It lost calls on their way, so these figures are void.");
            is_valid = false;
        }
    }
    write!(io::stdout(), "seed {seed}\n{}", table.to_text(false))?;
    if is_valid { Ok(()) } else { Err("this needs a free core, and 10,000 open files".into()) }
}

async fn run(arm: Arm, seed: u64, start: Instant) -> Result<Scene> {
    let scene = Scene {
        start,
        free_at: start,
        calls: 0,
        broken: 0,
        requests: 0,
        goodput: [0; SECONDS],
        tokens: 50.0,
    };
    let scene = Arc::new(Mutex::new(scene));
    let (mut upstream, mut sidecars) = (serve(scene.clone())?, Vec::new());
    if arm.has_guard {
        // A few more turns than the service can use keep it busy, and its own queue short.
        let flags = "--store memory --anonymous --max-in-flight 8 --max-queued 100000";
        let args = ["guard", "--listen", "0", "--upstream", &upstream];
        upstream = launch(args.into_iter().chain(flags.split(' ')), &mut sidecars)?;
    }
    let mut config = NamedTempFile::new()?;
    write!(
        config,
        "policy.attempt_timeout = '1s'\n[[upstream]]\nurl = '{upstream}'\nlisten = 0\n{}\n\
         [[upstream.endpoint]]\nmethod = 'POST'\npath = '/orders'\nsafety = 'key'\n",
        arm.settings
    )?;
    let (path, mut urls) = (config.path().to_string_lossy(), Vec::new());
    for _ in 0..arm.proxies {
        urls.push(launch(["proxy", "--config", &path], &mut sidecars)? + "/orders");
    }

    let client = Client::builder(TokioExecutor::new()).build_http();
    let (mut rng, mut at) = (fastrand::Rng::with_seed(seed), 0.0);
    while at < SECONDS as f64 {
        sleep_until(start + Duration::from_secs_f64(at)).await;
        let url = urls[(rng.f64() * urls.len() as f64) as usize].clone();
        let (client, scene) = (client.clone(), scene.clone());
        tokio::spawn(async move {
            if call(arm, client, url, &scene).await.is_err() {
                lock(&scene).broken += 1;
            }
        });
        at -= (1.0 - rng.f64()).ln() / RATE;
    }
    // The calls that are still open break when the sidecars stop.
    Ok(lock(&scene).clone())
}

/// Starts the service, and gives its URL. A request keeps its place in the one queue even if its
/// caller hangs up.
fn serve(scene: Shared) -> Result<String> {
    async fn order(State(scene): State<Shared>, _: Bytes) {
        let turn = {
            let mut scene = lock(&scene);
            let stall = scene.start + STALL_START..scene.start + STALL_END;
            let next = scene.free_at.max(Instant::now());
            let turn = if stall.contains(&next) { stall.end } else { next };
            scene.free_at = turn + Duration::from_secs(1) / CAPACITY;
            scene.requests += 1;
            turn
        };
        sleep_until(turn + LATENCY).await;
    }

    let socket = TcpSocket::new_v4()?;
    socket.bind(([127, 0, 0, 1], 0).into())?;
    let url = format!("http://{}", socket.local_addr()?);
    let service = Router::new().route("/orders", post(order)).with_state(scene);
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
    arm: Arm,
    client: Client<HttpConnector, Full<Bytes>>,
    url: String,
    scene: &Shared,
) -> Result<()> {
    {
        let mut scene = lock(scene);
        scene.calls += 1;
        scene.tokens = (scene.tokens + 0.2).min(50.0);
    }
    for attempt in 1.. {
        let response = client.request(Request::post(&url).body("sku=A1".into())?).await?;
        let is_success = response.status().is_success();
        response.collect().await?;
        let mut scene = lock(scene);
        let second = scene.start.elapsed().as_secs() as usize;
        if let Some(successes) = scene.goodput.get_mut(second) {
            *successes += u32::from(is_success);
        }
        if is_success || !arm.has_ratio_budget || attempt == 4 || scene.tokens < 1.0 {
            break;
        }
        scene.tokens -= 1.0;
    }
    Ok(())
}
