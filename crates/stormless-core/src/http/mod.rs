//! Reads and writes the parts of HTTP messages that decisions depend on.

pub mod date;
pub mod hint;
pub mod json;
pub(crate) mod key;
#[cfg(feature = "problem")]
pub mod problem;
pub mod wire;
