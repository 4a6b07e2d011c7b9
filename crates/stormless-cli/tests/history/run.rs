//! Sets one arm up, makes its writes while its processes crash, and has the history checked.

use std::{
    net::SocketAddr,
    path::Path,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::SeqCst},
    },
    time::SystemTime,
};

use stormless::Outcome;
use tokio::{sync::watch, task::JoinSet, time::sleep};

use crate::{
    arms::{Adapter, Arm, Hop, Wire},
    callers::Callers,
    certs::Authority,
    checker::{Event, History, Tally},
    hops, listener, ms, network,
    processes::{Process, private_address},
    service::Service,
    store_faults,
    store_server::StoreServer,
    writes,
    writes::{Protection, Write, dice},
};

/// Longer than a request can be held up, by the network, a frozen process and the service together.
const DRAIN_MS: u64 = 3500;

pub fn arm(arm: &Arm, seed: u64, writes: u64) -> Tally {
    let runtime = |threads| {
        let mut builder = tokio::runtime::Builder::new_multi_thread();
        builder.worker_threads(threads).enable_all().build().unwrap()
    };
    // The service and the network run apart from the callers, whose threads are the arm's to choose.
    let (world, callers) = (runtime(1), runtime(arm.threads));
    let (folder, authority) = (tempfile::tempdir().unwrap(), Authority::new());
    let service = Service::new(arm, seed);
    let mut path = world.block_on(Route::start(&service, &authority, folder.path()));

    let (is_done, until_done) = watch::channel(false);
    let mut sidecars = std::mem::take(&mut path.sidecars);
    let has_crashes = arm.has_crashes;
    let crashes = world.spawn(async move {
        if has_crashes {
            crash_until(until_done, &mut sidecars, seed).await;
        }
        sidecars
    });
    // With a faulty store, the writes go on until it has had all of its faults.
    let limit = Arc::new(AtomicU64::new(writes));
    let store_faults = path.store.take().zip(arm.faulty_store).map(|(mut store, (_, count))| {
        let (admins, limit) = (path.admins.clone(), limit.clone());
        limit.store(u64::MAX, SeqCst);
        world.spawn(async move {
            let faults =
                async move { (store_faults::cause(&mut store, &admins, count, seed).await, store) };
            let ended = tokio::spawn(faults).await;
            limit.store(0, SeqCst);
            ended.unwrap()
        })
    });
    let histories = callers.block_on(async {
        let callers = Callers::new(arm, folder.path().into(), path.urls, authority.client_config());
        make_writes(Arc::new(callers), service.clone(), limit).await
    });
    is_done.send_replace(true);
    let sidecars = world.block_on(crashes).unwrap();
    std::thread::sleep(ms(DRAIN_MS));
    for sidecar in &sidecars {
        assert!(!sidecar.log().contains("panicked"), "{}", sidecar.log());
    }

    let mut ledger = service.take_ledger();
    let mut tally = Tally::default();
    if let Some(store_faults) = store_faults {
        tally.violations = world.block_on(store_faults).unwrap().0;
    }
    for (write, events) in histories {
        let runs = ledger.remove(&write.id).unwrap_or_default();
        tally.judge(arm.name, &History { write, events, runs });
    }
    // A path that fails every write would pass every check.
    if tally.count(Outcome::Answered) * 4 < tally.calls() {
        tally.violations.push(format!("{}: too few calls were answered", arm.name));
    }
    tally
}

/// All that stands between the callers and the service.
struct Route {
    /// The upstream's URL, and the proxy's.
    urls: (String, String),
    sidecars: Vec<Process>,
    _hop: Option<Process>,
    /// The store, if it is to have faults, and its guards' admin ports.
    store: Option<StoreServer>,
    admins: Vec<SocketAddr>,
}

impl Route {
    async fn start(service: &Arc<Service>, authority: &Authority, folder: &Path) -> Self {
        let Service { arm, seed, .. } = &**service;
        let has_tls = arm.wire == Wire::Http2OverTls;
        let is_http2 = arm.wire != Wire::Http1 && arm.hop.is_none();
        let tls = (has_tls && arm.hop.is_none()).then(|| authority.server(&["h2"]).into());
        let mut next = vec![listener::start(service.clone(), is_http2, tls)];
        // One piece of data carries many HTTP/2 streams, and a reset ends them all.
        let rarity = if arm.wire == Wire::Http1 { 100 } else { 600 };
        let with_faults = |to: SocketAddr, rarity| {
            if arm.only_go_aways { to } else { network::relay(to, *seed, rarity) }
        };
        let threads = arm.threads.to_string();
        let common = ["--threads", &threads, "--log-level", "off"];

        let (mut sidecars, mut admins, mut store) = (Vec::new(), Vec::new(), None);
        if let Some((engine, _)) = arm.faulty_store {
            store = Some(StoreServer::start(engine).await);
        }
        if arm.guards > 0 {
            let service = format!("http://{}", next.remove(0));
            for _ in 0..arm.guards {
                let addr = private_address();
                let listen = addr.to_string();
                let mut own_store = Vec::new();
                if let Some(store) = &store {
                    let admin = private_address();
                    own_store =
                        vec![format!("--store={}", store.url()), format!("--admin={admin}")];
                    admins.push(admin);
                }
                let args = [
                    &["guard", "--upstream", &service, "--listen", &listen][..],
                    &["--protocol", if is_http2 { "http2" } else { "http1" }, "--lease", "600ms"],
                    &common,
                    &own_store.iter().map(String::as_str).collect::<Vec<_>>(),
                ];
                sidecars
                    .push(Process::start(&arm.guard_binary, &args.concat(), folder, addr).await);
                next.push(if arm.hop_retries { with_faults(addr, 60) } else { addr });
            }
        }
        let mut hop = None;
        if let Some(kind) = arm.hop {
            std::fs::write(folder.join(hops::IDENTITY), authority.server_pem()).unwrap();
            let (process, addr) = kind.start(arm, &next, folder).await;
            (hop, next) = (Some(process), vec![addr]);
        }

        let (scheme, base) = (if has_tls { "https" } else { "http" }, arm.hop.map(Hop::base_path));
        let url =
            format!("{scheme}://{}{}", with_faults(next[0], rarity), base.unwrap_or_default());
        let proxy = private_address();
        let lines = format!("listen = '{proxy}'\nca_file = 'ca.pem'");
        std::fs::write(folder.join("ca.pem"), authority.pem()).unwrap();
        std::fs::write(folder.join("stormless.toml"), writes::config(arm, &url, &lines)).unwrap();
        if arm.adapter == Adapter::Proxy {
            let args = [&["proxy"][..], &common].concat();
            sidecars.push(Process::start(&arm.proxy_binary, &args, folder, proxy).await);
        }
        Self { urls: (url, format!("http://{proxy}")), sidecars, _hop: hop, store, admins }
    }
}

/// Kills or freezes one of `sidecars` now and then.
async fn crash_until(mut is_done: watch::Receiver<bool>, sidecars: &mut [Process], seed: u64) {
    let mut dice = dice(seed, 0, u64::MAX - 2);
    // The pauses grow, so that a short run has crashes and a long one has more than crashes.
    for round in 1.. {
        tokio::select! {
            () = sleep(ms(dice.u64(300..900) * round.min(6))) => {}
            _ = is_done.wait_for(|is_done| *is_done) => return,
        }
        let victim = &mut sidecars[dice.usize(..sidecars.len())];
        if round % 2 == 0 {
            victim.kill_and_restart().await;
        } else {
            // Some of these are longer than an attempt, and than a guard's lease.
            victim.freeze_for(dice.u64(300..900)).await;
        }
    }
}

async fn make_writes(
    callers: Arc<Callers>,
    service: Arc<Service>,
    limit: Arc<AtomicU64>,
) -> Vec<(Write, Vec<Event>)> {
    let at_once = match service.arm.adapter {
        Adapter::Send => 16,
        _ if service.arm.faulty_store.is_some() => 32,
        _ if limit.load(SeqCst) > 10_000 => 160,
        _ => 64,
    };
    let (next, mut tasks) = (Arc::new(AtomicU64::new(0)), JoinSet::new());
    for _ in 0..at_once {
        let (callers, service, next) = (callers.clone(), service.clone(), next.clone());
        let limit = limit.clone();
        tasks.spawn(async move {
            let mut histories = Vec::new();
            loop {
                let id = next.fetch_add(1, SeqCst);
                if id >= limit.load(SeqCst) {
                    return histories;
                }
                let write = Write::new(&service.arm, service.seed, id);
                let events = make_write(&callers, &service, &write).await;
                histories.push((write, events));
            }
        });
    }
    tasks.join_all().await.concat()
}

/// Makes one write as an application would: it follows a redirect, and reconciles an unknown.
async fn make_write(callers: &Callers, service: &Service, write: &Write) -> Vec<Event> {
    let (first_sent, mut dice) = (SystemTime::now(), dice(service.seed, write.id, u64::MAX - 3));
    let event = |path: &str, is_look_up, verdict| Event {
        path: path.to_owned(),
        is_look_up,
        verdict,
        at_ms: service.started.elapsed().as_millis(),
    };
    let mut path = write.path().to_owned();
    let mut verdict = callers.call(write, &path).await;
    let mut events = Vec::new();
    let is_redirected = verdict.outcome == Outcome::Answered && verdict.status == Some(307);
    if is_redirected && dice.u8(..4) > 0 {
        events.push(event(&path, false, verdict));
        path = format!("/moved{path}");
        verdict = callers.call(write, &path).await;
    }
    let is_unknown = verdict.outcome == Outcome::Unknown;
    events.push(event(&path, false, verdict));
    if is_unknown && write.protection != Protection::None {
        events.push(event(&path, true, callers.reconcile(write, &path, first_sent).await));
    }
    // Someone who has lost the caller's verdict asks later, and knows only the first URL.
    if write.protection == Protection::Key && (is_redirected || dice.u8(..20) == 0) {
        let verdict = callers.reconcile(write, write.path(), first_sent).await;
        events.push(event(write.path(), true, verdict));
    }
    events
}
