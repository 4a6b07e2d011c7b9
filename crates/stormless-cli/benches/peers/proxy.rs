//! The proxy, with its defaults and one worker, beside nginx and HAProxy.

use stormless_report::{Align, Table};

use crate::{
    ROUNDS, Result, load,
    load::Requests,
    median, ratio,
    setup::{Bench, OTHER_CORE, OWN_CORE, Upstream},
    support::Process,
};

/// A round is busy if the peer took this much more CPU than in its best round.
const BUSY: f64 = 1.25;

/// Requests a second mostly measure the load generator, so this goes by the proxy's CPU time.
pub fn compare(bench: &Bench) -> Result<String> {
    let columns =
        ["CPU µs", "× peer", "quiet", "busy", "in kernel", "p99 ms", "× peer", "peak MiB"];
    let columns = columns.map(|name| (name, Align::Right));
    let mut table = Table::new([("proxy", Align::Left)].into_iter().chain(columns));
    for (upstream, protocol) in
        [(Upstream::Http1, ""), (Upstream::Http2, ", HTTP/2"), (Upstream::Tls, ", TLS")]
    {
        for (method, requests) in [("GET", Requests::Get), ("POST", Requests::Post)] {
            // The first is the peer. nginx cannot speak HTTP/2 to an upstream.
            let mut proxies = Vec::new();
            if upstream == Upstream::Http1 {
                proxies.push(("nginx", bench.nginx_proxy()?));
            }
            proxies.push(("HAProxy", bench.haproxy(upstream)?));
            proxies.push((
                "stormless",
                bench.sidecar_for(upstream, Some(OWN_CORE), &["proxy", "--threads", "1"])?,
            ));
            let samples = measure(bench, &proxies, requests)?;
            let peer = &samples[0];
            for ((name, proxy), own) in proxies.iter().zip(&samples) {
                table.row([
                    format!("{name}, {method}{protocol}"),
                    format!("{:.1}", median(own.cpu.clone())),
                    ratio(&own.cpu, &peer.cpu),
                    ratio_in_rounds(&own.cpu, &peer.cpu, false),
                    ratio_in_rounds(&own.cpu, &peer.cpu, true),
                    format!("{:.0}%", proxy.kernel_share()? * 100.0),
                    format!("{:.1}", median(own.p99.clone())),
                    ratio(&own.p99, &peer.p99),
                    format!("{:.1}", proxy.peak_mib()?),
                ]);
            }
        }
    }
    Ok(table.to_text(false))
}

/// One proxy's figures, for each round.
#[derive(Clone, Default)]
struct Samples {
    cpu: Vec<f64>,
    p99: Vec<f64>,
}

fn measure(bench: &Bench, proxies: &[(&str, Process)], requests: Requests) -> Result<Vec<Samples>> {
    let mut samples = vec![Samples::default(); proxies.len()];
    for round in 0..ROUNDS {
        for index in (0..proxies.len()).map(|index| (index + round) % proxies.len()) {
            let proxy = &proxies[index].1;
            // This opens the connections. Ours replaces those that were idle before it sends a write.
            load::run(bench, Some(OTHER_CORE), proxy, requests, 1)?;
            let before = proxy.cpu_micros()?;
            let ran = load::run(bench, Some(OTHER_CORE), proxy, requests, 1)?;
            samples[index].cpu.push((proxy.cpu_micros()? - before) / ran.requests);
            samples[index].p99.push(ran.p99_ms);
        }
    }
    Ok(samples)
}

/// The ratio over the busy rounds or the quiet ones, and how many those were.
fn ratio_in_rounds(ours: &[f64], peers: &[f64], is_busy: bool) -> String {
    let best = peers.iter().copied().fold(f64::INFINITY, f64::min);
    let rounds = ours.iter().zip(peers).filter(|(_, peer)| (**peer > best * BUSY) == is_busy);
    let (ours, peers): (Vec<f64>, Vec<f64>) = rounds.unzip();
    if ours.is_empty() { "-".into() } else { format!("{} ({})", ratio(&ours, &peers), ours.len()) }
}
