//! A payment through an SDK that takes an idempotency key, and whose first response never comes.
//!
//! ```sh
//! cargo run -p stormless-examples --bin with-closure
//! ```

use std::{collections::HashSet, sync::Mutex, time::Duration};

use stormless::{Engine, Fault, Key, Overrides, Policy, Safety, Signal};

#[derive(Debug)]
enum SdkError {
    Declined,
    NoKey,
}

/// Stands in for a vendor's client.
#[derive(Default)]
struct Sdk {
    charged: Mutex<HashSet<String>>,
}

impl Sdk {
    async fn charge(&self, cents: u32, key: Option<&str>) -> Result<usize, SdkError> {
        if cents > 10_000 {
            return Err(SdkError::Declined);
        }
        let key = key.ok_or(SdkError::NoKey)?;
        let is_new = self.charged.lock().unwrap().insert(key.to_owned());
        if is_new {
            std::future::pending::<()>().await;
        }
        Ok(self.charged.lock().unwrap().len())
    }
}

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let (engine, sdk) = (Engine::default(), &Sdk::default());
    let policy = Policy::new().attempt_timeout(Duration::from_millis(200));

    let charges = engine
        .operation("payments", Safety::Key)
        .overrides(Overrides::new().policy(policy))
        .run(
            |attempt| async move { sdk.charge(1999, attempt.key().map(Key::expose)).await },
            |result, _| match result {
                Ok(_) => Signal::success(),
                Err(SdkError::Declined) => Signal::rejection(),
                Err(SdkError::NoKey) => Signal::from_fault(Fault::Request).not_applied(),
            },
        )
        .await?;
    println!("{}; the customer was charged {} time", charges.report(), charges.value());
    Ok(())
}
