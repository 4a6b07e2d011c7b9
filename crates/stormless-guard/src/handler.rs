//! The extensions through which the guard and a handler talk.

use std::time::Duration;

use tokio::time::Instant;

/// A request extension: when the caller will stop waiting. It is there if the caller said so, in
/// `Stormless-Timeout-Ms`, `grpc-timeout` or `x-envoy-expected-rq-timeout-ms`.
#[derive(Clone, Copy, Debug)]
pub struct CallerDeadline(pub(crate) Instant);

impl CallerDeadline {
    /// The moment itself, to pass on to the calls that the handler makes.
    pub fn instant(&self) -> std::time::Instant {
        self.0.into_std()
    }

    /// How much of the caller's time is left.
    pub fn remaining(&self) -> Duration {
        self.0.saturating_duration_since(Instant::now())
    }
}

/// A response extension: the handler **changed nothing**. The response is not stored, the key is
/// released, and the caller gets proof that it may send the request again.
#[derive(Clone, Copy, Debug, Default)]
pub struct NotApplied;

/// A response extension: the service behind a sidecar may or may not have run the request.
#[derive(Clone, Copy, Debug)]
pub struct InDoubt;

/// A response extension: the guard made or replayed this response, so the service did not see the request's `Origin`.
#[derive(Clone, Copy, Debug)]
pub struct OwnResponse;
