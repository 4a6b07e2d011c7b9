//! A huge body each way, against a far smaller one. Every run has a new process.

use http::Request;
use http_body_util::BodyExt;
use hyper_util::{client::legacy::Client, rt::TokioExecutor};

use crate::{
    PartReport, Result, mib, pattern,
    pattern::Pattern,
    service::Service,
    sidecar::{BOTH, Setup, Sidecar},
};

const SMALL: u64 = 64 << 20;
const HUGE: u64 = 2 << 30;
/// What the allocator's own ups and downs may add.
const SLACK_MIB: f64 = 12.0;

pub async fn run() -> Result<PartReport> {
    let mut report = PartReport::new(&["transfer", "peak for 64 MiB", "for 2 GiB", "slow reader"]);
    let service = Service::start()?;
    for kind in BOTH {
        for way in ["upload", "download"] {
            let mut peaks = Vec::new();
            for (size, is_slow) in [(SMALL, false), (HUGE, false), (HUGE, true)] {
                let setup = Setup { upstream: "policy.deadline = '5m'", ..Setup::default() };
                let sidecar = Sidecar::start(kind, service.addr, setup)?;
                let arrived = transfer(&sidecar, way == "upload", size, is_slow).await?;
                report.expect(arrived == size, kind, "every byte arrives");
                peaks.push(sidecar.process.peak_mib()?);
            }
            let name = format!("{kind}, {way}");
            let is_constant = peaks.iter().all(|peak| *peak <= peaks[0] + SLACK_MIB);
            report.expect(is_constant, &name, "memory does not grow with the size");
            report.table.row([name].into_iter().chain(peaks.into_iter().map(mib)));
        }
    }
    Ok(report)
}

/// Gives the bytes that arrived. The upload states no length and the download has a key, so that a
/// sidecar begins to keep each.
async fn transfer(sidecar: &Sidecar, is_upload: bool, size: u64, is_slow: bool) -> Result<u64> {
    let (client, addr) = (Client::builder(TokioExecutor::new()).build_http(), sidecar.process.addr);
    if is_upload {
        let url = format!("http://{addr}/up/{}", if is_slow { "slow" } else { "fast" });
        let request = Request::put(url).body(Pattern { left: size, states_length: false })?;
        let said = client.request(request).await?.collect().await?.to_bytes();
        let said = String::from_utf8_lossy(&said);
        said.parse().map_err(|_| format!("the upload failed: {said}").into())
    } else {
        let request = Request::post(format!("http://{addr}/down/{size}"))
            .header("idempotency-key", "export")
            .body(Pattern { left: 0, states_length: true })?;
        pattern::read(client.request(request).await?.into_body(), is_slow).await
    }
}
