//! Why a sidecar cannot start, or cannot take a new configuration.

use std::{io, net::SocketAddr};

use stormless::ConfigError;
use stormless_core::config::network::ListenAddress;
use stormless_guard::{RouteError, store::StoreError};

use crate::client::SetupError;

/// Why a sidecar cannot start, or cannot take a new configuration.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs)]
pub enum StartError {
    #[error("cannot listen on {0}: {1}")]
    Bind(SocketAddr, io::Error),
    #[error("cannot listen on {0}: {1}")]
    BindByUrl(ListenAddress, io::Error),
    #[error("cannot listen for signals: {0}")]
    Signals(io::Error),
    #[error("cannot record metrics: {0}")]
    Metrics(#[from] metrics_exporter_prometheus::BuildError),
    #[error(transparent)]
    Config(#[from] ConfigError),
    #[error(transparent)]
    Client(#[from] SetupError),
    #[error(transparent)]
    Store(#[from] StoreError),
    #[error(transparent)]
    Route(#[from] RouteError),
    #[error(transparent)]
    Journal(#[from] stormless_journal::JournalError),
}
