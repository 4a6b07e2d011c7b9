//! Drills inject real faults on real sockets, and give a verdict on how each was handled.
//!
//! [`client`] tests a command or our own engine against a stand-in order service. [`server`] tests
//! a server's `Idempotency-Key` contract. Both judge only by what they see on the wire.

mod check;
pub mod client;
mod fault_server;
mod orders;
pub mod own;
mod render;
mod report;
pub mod server;

pub use check::Check;
pub use report::{DrillReport, Overall, Section};

/// A callback that gets the number of finished calls and the total.
pub type Progress<'a> = &'a dyn Fn(usize, usize);

/// Why a drill has no verdicts.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The command, server or configuration cannot be drilled as it was given.
    #[error("{0}")]
    Unusable(String),
    /// A real write got no clear response, so it may have been applied.
    #[error("{0}; the write may have happened")]
    InDoubt(String),
    /// The system has no socket to spare.
    #[error("cannot start the order service: {0}")]
    Listen(#[from] std::io::Error),
}

impl Error {
    fn unusable(problem: impl ToString) -> Self {
        Self::Unusable(problem.to_string())
    }
}

/// A random UUID.
fn new_key() -> Result<String, Error> {
    let mut bytes = [0; 16];
    getrandom::fill(&mut bytes).map_err(Error::unusable)?;
    (bytes[6], bytes[8]) = (bytes[6] & 0x0f | 0x40, bytes[8] & 0x3f | 0x80);
    let hex = format!("{:032x}", u128::from_be_bytes(bytes));
    Ok([&hex[..8], &hex[8..12], &hex[12..16], &hex[16..20], &hex[20..]].join("-"))
}
