//! `stormless simulate`.
