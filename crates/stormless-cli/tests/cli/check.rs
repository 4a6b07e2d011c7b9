//! `stormless check`.
