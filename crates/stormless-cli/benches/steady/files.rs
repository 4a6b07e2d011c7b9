//! Three times as many callers as the process may have files, all at once, to a slow service.

use tokio::{task::JoinSet, time::Instant};

use crate::{
    PartReport, Result,
    caller::{Caller, ORDER},
    service::Service,
    sidecar::{BOTH, Setup, Sidecar},
    until,
};

const FILES: usize = 1024;

pub async fn run() -> Result<PartReport> {
    let mut report = PartReport::new(&[
        "sidecar",
        "served",
        "502, unsent",
        "closed",
        "other",
        "serves again after",
    ]);
    for kind in BOTH {
        let setup = Setup { max_files: Some(FILES), ..Setup::default() };
        let sidecar = Sidecar::start(kind, Service::start()?.addr, setup)?;
        let addr = sidecar.process.addr;
        let call = move |key: usize| async move {
            let mut caller = Caller::connect(addr).await?;
            let headers = format!("idempotency-key: k{key}\r\nstormless-attempt-id: mine\r\n");
            // A connection that is refused may be gone already.
            let _ = caller.send("POST /slow", &headers, &ORDER).await;
            let response = caller.response().await?;
            Result::Ok(match response.status {
                200 => 0,
                502 if response.head.contains("stormless-not-applied: mine") => 1,
                0 => 2,
                _ => 3,
            })
        };
        let mut counts = [0; 4];
        for end in (0..3 * FILES).map(call).collect::<JoinSet<_>>().join_all().await {
            counts[end?] += 1;
        }
        let ended = Instant::now();
        let serves = async || Ok(Caller::connect(addr).await?.order("/orders").await? == 200);
        until("it serves again", serves).await?;

        let took = format!("{} ms", ended.elapsed().as_millis());
        let counted = counts.map(|count: usize| count.to_string());
        report.table.row([kind.to_owned()].into_iter().chain(counted).chain([took]));
        report.expect(counts[0] > 0, kind, "some callers are served");
        report.expect(counts[1] + counts[2] > 0, kind, "the files run out");
        report.expect(counts[3] == 0, kind, "every other caller is refused");
    }
    Ok(report)
}
