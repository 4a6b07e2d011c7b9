//! Ten thousand open connections, each of which has made a keyed write, and then some too many.

use tokio::task::JoinSet;

use crate::{
    CONNECTIONS, MAX_MIB, PartReport, Result,
    caller::Caller,
    mib,
    service::Service,
    sidecar::{BOTH, Setup, Sidecar},
    until,
};

const AT_ONCE: usize = 50;
const TOO_MANY: usize = 100;

pub async fn run() -> Result<PartReport> {
    let mut report =
        PartReport::new(&["sidecar", "open", "at the start", "peak", "refused", "second crowd"]);
    for kind in BOTH {
        let flags = &format!("--max-connections {CONNECTIONS}");
        let setup = Setup { flags, ..Setup::default() };
        let sidecar = Sidecar::start(kind, Service::start()?.addr, setup)?;
        let (at_start, files) = (sidecar.process.resident_mib()?, sidecar.process.open_files()?);
        let callers = open_connections(&sidecar).await?;
        let (peak, is_held) =
            (sidecar.process.peak_mib()?, sidecar.process.open_files()? >= files + CONNECTIONS);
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
        let open = open_connections(&sidecar).await?.len();
        let again = sidecar.process.peak_mib()?;

        report.table.row([
            kind.to_owned(),
            open.to_string(),
            mib(at_start),
            mib(peak),
            format!("{refused} of {TOO_MANY}"),
            mib(again),
        ]);
        report.expect(is_held, kind, "every connection stays open");
        report.expect(again <= MAX_MIB, kind, "the connections fit in 300 MiB");
        report.expect(refused == TOO_MANY, kind, "callers past the limit are refused");
    }
    Ok(report)
}

async fn open_connections(sidecar: &Sidecar) -> Result<Vec<Caller>> {
    let (addr, mut callers) = (sidecar.process.addr, Vec::new());
    while callers.len() < CONNECTIONS {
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
