//! The serving flags, which the proxy and the guard share.

use std::num::NonZero;

use stormless_core::config::file::values::{Count, Limit, Listen, Wait};
use stormless_sidecar::{server::Limits, serving::Serving};

/// More workers than this seldom help a sidecar, and each costs memory.
const DEFAULT_MAX_THREADS: usize = 4;

#[derive(clap::Args)]
#[command(next_help_heading = "Serving")]
pub struct ServingArgs {
    /// Serve /healthz, /readyz and /metrics here
    #[arg(long, value_name = "ADDR")]
    admin: Option<Listen>,
    /// Worker threads [default: one for each core, up to 4]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..=1024))]
    threads: Option<u16>,
    /// How long running requests get to finish after SIGTERM
    #[arg(long, value_name = "DURATION", default_value = "30s")]
    drain_timeout: Wait,
    /// How long a caller may take to send a request's head
    #[arg(long, value_name = "DURATION", default_value = "10s")]
    header_timeout: Limit,
    /// How long a caller may stay idle between requests, or leave a response unread
    #[arg(long, value_name = "DURATION", default_value = "120s")]
    caller_idle_timeout: Limit,
    /// Open connections on each port; one more is closed at once
    #[arg(long, value_name = "N", default_value = "16384")]
    max_connections: Count,
}

impl ServingArgs {
    pub fn threads(&self) -> usize {
        let cores = || std::thread::available_parallelism().map_or(1, NonZero::get);
        self.threads.map_or_else(|| cores().min(DEFAULT_MAX_THREADS), usize::from)
    }

    pub fn serving(&self) -> Serving {
        let limits = Limits {
            header_timeout: self.header_timeout.0,
            idle_timeout: self.caller_idle_timeout.0,
            max_connections: self.max_connections.0 as usize,
        };
        Serving::new(limits, self.admin.as_ref().map(|admin| admin.0), self.drain_timeout.0)
    }
}
