//! Status checks and `stormless reconcile`.
