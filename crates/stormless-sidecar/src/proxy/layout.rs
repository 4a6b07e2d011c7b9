//! Which port leads to which upstream.

use std::net::SocketAddr;

use stormless::Config;
use stormless_core::config::{
    network::{ListenAddress, Network},
    url::BaseUrl,
};

/// What a proxy serves.
#[derive(Debug)]
pub struct Layout {
    /// The contracts and policies.
    pub config: Config,
    /// The ports.
    pub listeners: Vec<Listener>,
    /// The address that serves every upstream, in place of those.
    pub by_url: Option<ByUrl>,
}

/// One address for all upstreams, which picks by each request's URL.
#[derive(Debug)]
pub struct ByUrl {
    /// Where it listens. A reload does not change that.
    pub listen: ListenAddress,
    /// How connections to each upstream are made, in the configuration's order.
    pub networks: Vec<Network>,
    /// How connections to any other origin are made, if those are served.
    pub any_origin: Option<Network>,
}

/// One port, and the upstream that it leads to.
#[derive(Debug)]
pub struct Listener {
    /// Where it listens.
    pub listen: SocketAddr,
    /// The upstream's name in the configuration.
    pub upstream: String,
    /// Where requests are sent.
    pub url: BaseUrl,
    /// How connections to the upstream are made.
    pub network: Network,
}

impl Listener {
    /// Whether both stand for one port. Port 0 means a port of its own for each upstream.
    pub(super) fn has_port_of(&self, other: &Self) -> bool {
        self.listen == other.listen && (self.listen.port() != 0 || self.upstream == other.upstream)
    }
}
