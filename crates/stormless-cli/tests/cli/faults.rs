//! `stormless faults`.
