//! `stormless drill`.
