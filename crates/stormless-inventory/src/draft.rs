//! Writes a first `stormless.toml`.
