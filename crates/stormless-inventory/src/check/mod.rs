//! Audits an inventory.
