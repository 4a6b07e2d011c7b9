//! The signals with which an operator steers a process.

use std::io;

/// What a signal asks for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Signal {
    /// SIGTERM or SIGINT.
    Stop,
    /// SIGHUP.
    HangUp,
}

/// From its creation on, these signals no longer kill the process.
#[derive(Debug)]
pub struct Signals {
    #[cfg(unix)]
    handlers: [tokio::signal::unix::Signal; 3],
}

#[cfg(unix)]
impl Signals {
    /// Starts listening.
    ///
    /// # Errors
    ///
    /// If the system refuses the handlers.
    pub fn listen() -> io::Result<Self> {
        use tokio::signal::unix::{SignalKind, signal};
        Ok(Self {
            handlers: [
                signal(SignalKind::terminate())?,
                signal(SignalKind::interrupt())?,
                signal(SignalKind::hangup())?,
            ],
        })
    }

    /// Waits for the next one.
    pub async fn next(&mut self) -> Signal {
        let [terminate, interrupt, hang_up] = &mut self.handlers;
        tokio::select! {
            _ = terminate.recv() => Signal::Stop,
            _ = interrupt.recv() => Signal::Stop,
            _ = hang_up.recv() => Signal::HangUp,
        }
    }
}

#[cfg(not(unix))]
impl Signals {
    /// Starts listening for Ctrl-C.
    ///
    /// # Errors
    ///
    /// Never, on this platform.
    pub fn listen() -> io::Result<Self> {
        Ok(Self {})
    }

    /// Waits for the next one.
    pub async fn next(&mut self) -> Signal {
        match tokio::signal::ctrl_c().await {
            Ok(()) => Signal::Stop,
            Err(_) => std::future::pending().await,
        }
    }
}

impl Signals {
    /// Waits for a signal to stop, and passes over the others.
    pub async fn stop(&mut self) {
        while self.next().await != Signal::Stop {}
    }
}

/// Whether the process was started with SIGHUP ignored, as by `nohup`. Ask before listening. Where
/// the system does not tell, this returns true.
pub fn ignores_hang_up() -> bool {
    let mask = || {
        let status = std::fs::read_to_string("/proc/self/status").ok()?;
        u64::from_str_radix(
            status.lines().find_map(|line| line.strip_prefix("SigIgn:"))?.trim(),
            16,
        )
        .ok()
    };
    mask().is_none_or(|mask| mask & 1 != 0)
}
