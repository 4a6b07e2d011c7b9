//! Ten thousand open connections, each of which has made a keyed write, and then some too many.

use tokio::task::JoinSet;

use crate::{
    CROWD, CROWD_MIB, Findings, Result,
    caller::Caller,
    mib,
    service::Service,
    sidecar::{BOTH, Setup, Sidecar},
    until,
};

const AT_ONCE: usize = 50;
const TOO_MANY: usize = 100;

pub async fn run() -> Result<Findings> {
    let mut findings =
        Findings::new(&["sidecar", "open", "at the start", "peak", "refused", "second crowd"]);
    for kind in BOTH {
        let flags = &format!("--max-connections {CROWD}");
        let setup = Setup { flags, ..Setup::default() };
        let sidecar = Sidecar::start(kind, Service::start()?.addr, setup)?;
        let (at_start, files) = (sidecar.process.resident_mib()?, sidecar.process.open_files()?);
        let callers = crowd(&sidecar).await?;
        let (peak, is_held) =
            (sidecar.process.peak_mib()?, sidecar.process.open_files()? >= files + CROWD);
        let mut refused = 0;
        for _ in 0..TOO_MANY {
            let status = Caller::connect(sidecar.process.addr).await?.order("/orders").await?;
            refused += usize::from(status == 0);
        }
        drop(callers);
        // The proxy keeps its idle connections to the service.
        until("they are closed", async || Ok(sidecar.process.open_files()? <= files + 2 * AT_ONCE))
            .await?;
        until("their tasks have ended", async || {
            Ok(sidecar.metric("stormless_tasks").await? <= sidecar.process.open_files()? as f64)
        })
        .await?;
        let open = crowd(&sidecar).await?.len();
        let again = sidecar.process.peak_mib()?;

        findings.table.row([
            kind.to_owned(),
            open.to_string(),
            mib(at_start),
            mib(peak),
            format!("{refused} of {TOO_MANY}"),
            mib(again),
        ]);
        findings.expect(is_held, kind, "every connection stays open");
        findings.expect(again <= CROWD_MIB, kind, "the connections fit in 300 MiB");
        findings.expect(refused == TOO_MANY, kind, "callers past the limit are refused");
    }
    Ok(findings)
}

async fn crowd(sidecar: &Sidecar) -> Result<Vec<Caller>> {
    let (addr, mut callers) = (sidecar.process.addr, Vec::new());
    while callers.len() < CROWD {
        let open = move |_| async move {
            let mut caller = Caller::connect(addr).await?;
            match caller.order("/orders").await? {
                200 => Result::Ok(caller),
                status => Err(format!("a caller within the limit got {status}").into()),
            }
        };
        for caller in (0..AT_ONCE).map(open).collect::<JoinSet<_>>().join_all().await {
            callers.push(caller?);
        }
    }
    Ok(callers)
}
