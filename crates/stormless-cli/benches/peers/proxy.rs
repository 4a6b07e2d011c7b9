//! The proxy, with its defaults and one worker, beside nginx and HAProxy.

use stormless_report::{Align, Table};

use crate::{
    ROUNDS, Result, load,
    load::Requests,
    median, ratio,
    setup::{Bench, OTHER_CORE, OWN_CORE},
};

/// Requests a second mostly measure the load generator, so this goes by the proxy's CPU time.
pub fn compare(bench: &Bench) -> Result<String> {
    let columns = ["CPU µs", "× nginx", "in kernel", "p99 ms", "× nginx", "peak MiB"];
    let columns = columns.map(|name| (name, Align::Right));
    let mut table = Table::new([("proxy", Align::Left)].into_iter().chain(columns));
    for (method, requests) in [("GET", Requests::Get), ("POST", Requests::Post)] {
        let proxies = [
            ("nginx", bench.nginx_proxy()?),
            ("HAProxy", bench.haproxy()?),
            ("stormless", bench.sidecar(Some(OWN_CORE), &["proxy", "--threads", "1"])?),
        ];
        let mut samples = [(); 3].map(|()| (Vec::new(), Vec::new()));
        // The first round only warms them up.
        for round in 0..=ROUNDS {
            for turn in (0..3).map(|turn| (turn + round) % 3) {
                let (proxy, (cpu, p99)) = (&proxies[turn].1, &mut samples[turn]);
                let before = proxy.cpu_micros()?;
                let ran = load::run(bench, Some(OTHER_CORE), proxy, requests, 1)?;
                if round > 0 {
                    cpu.push((proxy.cpu_micros()? - before) / ran.requests);
                    p99.push(ran.p99_ms);
                }
            }
        }
        for ((name, proxy), (cpu, p99)) in proxies.iter().zip(&samples) {
            table.row([
                format!("{name}, {method}"),
                format!("{:.1}", median(cpu.clone())),
                ratio(cpu, &samples[0].0),
                format!("{:.0}%", proxy.kernel_share()? * 100.0),
                format!("{:.1}", median(p99.clone())),
                ratio(p99, &samples[0].1),
                format!("{:.1}", proxy.peak_mib()?),
            ]);
        }
    }
    Ok(table.to_text(false))
}
