//! Keyed writes that all wait in the proxy at once, and are then sent again.

use crate::{
    CONNECTIONS, MAX_MIB, PartReport, Result,
    caller::{Caller, ORDER},
    mib,
    service::Service,
    sidecar::{Setup, Sidecar},
    until,
};

const AT_ONCE: usize = 50;
/// The default of `--max-buffered`.
const CAP: usize = 256 << 20;
/// The budget would end all but 50 of the calls, and a shared pause would keep them from being sent.
const NO_STORM_CONTROL: &str = "budget = false\nshared_pause = false\npolicy.deadline = '80s'";

pub async fn run() -> Result<PartReport> {
    let mut report =
        PartReport::new(&["calls", "buffered", "while waiting", "peak", "retried", "sent once"]);
    for (calls, size) in [(CONNECTIONS, ORDER.len()), (1000, 1 << 20)] {
        let (service, body) = (Service::start()?, vec![b'x'; size]);
        let setup = Setup { upstream: NO_STORM_CONTROL, ..Setup::default() };
        let proxy = Sidecar::start("proxy", service.addr, setup)?;
        let mut callers = Vec::new();
        while callers.len() < calls {
            for _ in 0..AT_ONCE {
                let mut caller = Caller::connect(proxy.process.addr).await?;
                caller.post("/busy", &body).await?;
                callers.push(caller);
            }
            until("they have been sent", async || Ok(service.keys() == callers.len())).await?;
        }
        let (waiting, are_all_waiting) = (proxy.process.resident_mib()?, service.repeats() == 0);
        let buffered = proxy.metric("stormless_buffered_bytes").await?;
        let (mut retried, mut sent_once) = (0, 0);
        for mut caller in callers {
            let response = caller.response().await?;
            retried += usize::from(response.status == 200);
            sent_once += usize::from(response.head.contains("stormless-stop: body-not-replayable"));
        }
        let (name, peak) = (format!("{calls} of {} KiB", size >> 10), proxy.process.peak_mib()?);
        let is_empty = async || Ok(proxy.metric("stormless_buffered_bytes").await? == 0.0);
        until("the buffers are given back", is_empty).await?;

        report.table.row([
            name.clone(),
            mib(buffered / f64::from(1 << 20)),
            mib(waiting),
            mib(peak),
            retried.to_string(),
            sent_once.to_string(),
        ]);
        report.expect(are_all_waiting, &name, "all wait at once");
        report.expect(service.repeats() == retried, &name, "only whole bodies are sent again");
        if calls * size <= CAP {
            report.expect(retried == calls, &name, "all succeed");
            report.expect(peak <= MAX_MIB, &name, "the calls fit in 300 MiB");
        } else {
            report.expect(retried + sent_once == calls, &name, "the rest are sent once");
            report.expect(peak <= 1.5 * (CAP >> 20) as f64, &name, "memory stays near the cap");
        }
    }
    Ok(report)
}
