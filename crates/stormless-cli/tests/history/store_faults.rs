//! What happens to the guards' store while the writes go on.

use std::{net::SocketAddr, time::Instant};

use tokio::time::sleep;

use crate::{
    ms,
    store_server::{Engine, StoreServer},
    writes::dice,
};

/// How soon after a fault has ended each guard must take writes again.
const RECOVERY_MS: u64 = 10_000;

#[derive(Clone, Copy, Debug)]
enum Fault {
    Killed,
    Paused,
    FailedOver,
    Silent,
    OutOfDisk,
}

/// Causes `count` faults, one after the other. `admins` are the guards' admin ports. Returns a
/// line for each fault from which a guard recovered too late.
pub async fn cause(
    store: &mut StoreServer,
    admins: &[SocketAddr],
    count: u64,
    seed: u64,
) -> Vec<String> {
    let mut faults = match store.engine {
        // Killing its guards is how SQLite is killed, and other arms do that.
        Engine::Sqlite => vec![Fault::Paused],
        _ => vec![Fault::Killed, Fault::Paused, Fault::FailedOver, Fault::Silent],
    };
    if store.has_own_disk() {
        faults.push(Fault::OutOfDisk);
    } else {
        println!("{:?} is not run out of disk, as this user may not mount one", store.engine);
    }
    let (mut dice, mut late, mut slowest) = (dice(seed, 0, u64::MAX - 4), Vec::new(), ms(0));
    for fault in faults.into_iter().cycle().take(count as usize) {
        sleep(ms(dice.u64(500..1000))).await;
        // One pause in four outlasts the time limit of an operation.
        let time = ms(if dice.u8(..4) == 0 { 6000 } else { dice.u64(300..1500) });
        match fault {
            Fault::Killed => {
                store.node().process.kill().await;
                sleep(time / 4).await;
                store.revive().await;
            }
            Fault::Paused => store.pause(time).await,
            Fault::FailedOver => store.fail_over().await,
            Fault::Silent => store.silence(),
            Fault::OutOfDisk => store.fill_disk(time).await,
        }
        let ended = Instant::now();
        // A guard gives the result of its last test write for half a second.
        sleep(ms(500)).await;
        for admin in admins {
            while !is_ready(admin).await && ended.elapsed() < ms(RECOVERY_MS) {
                sleep(ms(50)).await;
            }
        }
        slowest = slowest.max(ended.elapsed());
        if ended.elapsed() >= ms(RECOVERY_MS) {
            late.push(format!(
                "{:?}: a guard did not recover in time from {fault:?}",
                store.engine
            ));
        }
    }
    println!(
        "{:?}: {count} store faults, and the slowest recovery took {slowest:.1?}",
        store.engine
    );
    late
}

async fn is_ready(admin: &SocketAddr) -> bool {
    let client = reqwest::Client::builder().no_proxy().tls_certs_only([]).build().unwrap();
    let asked = client.get(format!("http://{admin}/readyz")).send().await;
    asked.is_ok_and(|answer| answer.status() == 200)
}
