//! `stormless init`.
