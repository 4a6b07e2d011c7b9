//! Drills: real faults on real sockets, and a verdict on what came of each.
//!
//! [`client`] tries a command or our own engine against an order service. [`server`] tries a
//! server's `Idempotency-Key` contract. Both judge only from the wire.

mod check;
pub mod client;
mod findings;
mod orders;
pub mod own;
pub mod server;
mod show;
mod stage;

pub use check::Check;
pub use findings::{Findings, Overall, Section};

/// Told how many calls are done, and of how many.
pub type Progress<'a> = &'a dyn Fn(usize, usize);

/// Why a drill has no verdicts.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// What was to be drilled cannot be, as it was given.
    #[error("{0}")]
    Unfit(String),
    /// A real write has no clear answer.
    #[error("{0}; the write may have happened")]
    InDoubt(String),
    /// The system has no socket to spare.
    #[error("cannot start the order service: {0}")]
    Stage(#[from] std::io::Error),
}

impl Error {
    fn unfit(problem: impl ToString) -> Self {
        Self::Unfit(problem.to_string())
    }
}

/// A random UUID.
fn new_key() -> Result<String, Error> {
    let mut bytes = [0; 16];
    getrandom::fill(&mut bytes).map_err(Error::unfit)?;
    (bytes[6], bytes[8]) = (bytes[6] & 0x0f | 0x40, bytes[8] & 0x3f | 0x80);
    let hex = format!("{:032x}", u128::from_be_bytes(bytes));
    Ok([&hex[..8], &hex[8..12], &hex[12..16], &hex[16..20], &hex[20..]].join("-"))
}
