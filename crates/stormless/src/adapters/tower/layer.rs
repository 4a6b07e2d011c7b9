//! The layer's settings.

use crate::{ConfigError, Engine};

impl Engine {
    /// This engine as a tower layer.
    pub fn layer(&self) -> RetryLayer {
        RetryLayer { engine: self.clone(), buffer_limit: 0, home: None }
    }
}

/// Wraps a service in [`Retry`](super::Retry). Made by [`Engine::layer`].
#[derive(Clone, Debug)]
#[must_use]
pub struct RetryLayer {
    pub(super) engine: Engine,
    pub(super) buffer_limit: u64,
    /// The index of the upstream that a request with no host is meant for.
    pub(super) home: Option<usize>,
}

impl RetryLayer {
    /// Says which upstream the inner service is connected to, for requests whose URI has no host.
    /// It is not needed if the configuration has only one.
    ///
    /// # Errors
    ///
    /// If the configuration has no upstream of that name.
    pub fn upstream(self, name: &str) -> Result<Self, ConfigError> {
        Ok(Self { home: self.engine.0.routes.listed_upstream(name)?.index, ..self })
    }

    /// Reads the last response, if its length is known and up to `limit` bytes, inside the attempt, so that a
    /// cut in it is retried if safety permits. By default every response streams, and a cut is an
    /// error from its body.
    pub fn buffer_responses(self, limit: u64) -> Self {
        Self { buffer_limit: limit, ..self }
    }
}
