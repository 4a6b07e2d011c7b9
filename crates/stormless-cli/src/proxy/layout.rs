//! Works out, from the flags and the file, which port leads to which upstream.

use std::net::{Ipv4Addr, SocketAddr};

use http::Method;
use stormless::{Config, Upstream};
use stormless_core::{
    __private::{ConfigInternals, UpstreamInternals},
    config::{network::Network, url::BaseUrl},
    routing::{Origin, Routes, Target},
};

use super::Args;
use crate::exit::Usage;

const DEFAULT_LISTEN: SocketAddr = SocketAddr::new(std::net::IpAddr::V4(Ipv4Addr::LOCALHOST), 7400);

/// One port, and where it leads.
pub struct Door {
    pub listen: SocketAddr,
    pub upstream: String,
    pub url: BaseUrl,
    pub network: Network,
}

impl Door {
    /// Whether both stand for one port. Port 0 is a new one for each upstream.
    pub fn has_port_of(&self, other: &Self) -> bool {
        self.listen == other.listen && (self.listen.port() != 0 || self.upstream == other.upstream)
    }
}

pub struct Layout {
    /// With the flags' policy laid over each upstream's.
    pub config: Config,
    pub doors: Vec<Door>,
}

impl Layout {
    pub fn new(args: &mut Args) -> Result<Self, Usage> {
        let flags = args.policy.layer()?;
        let url = args.upstream.as_deref().map(|text| Ok((text, text.parse::<BaseUrl>()?)));
        let url = url
            .transpose()
            .map_err(|error: stormless::ConfigError| Usage::of("--upstream", error))?;
        let config = args.config.load()?;
        let mut upstreams = config.upstreams().to_vec();
        let listen = args.listen.as_ref().map(|listen| listen.0);
        let door = |upstream: &Upstream, url: &BaseUrl| Door {
            listen: listen.or(upstream.network().listen).unwrap_or(DEFAULT_LISTEN),
            upstream: upstream.name().to_owned(),
            url: url.clone(),
            network: args.network.over(upstream.network().clone()),
        };

        let doors = if let Some((text, url)) = url {
            // The file's contracts hold for this URL too, wherever the file has one that covers it.
            let target = Target { origin: Some(Origin::of(&url)), home: None, path: url.path() };
            let listed = Routes::new(&config)?.route(&Method::GET, target).upstream.index;
            let index = listed.unwrap_or_else(|| {
                let name = url.authority().to_string();
                let is_taken = upstreams.iter().any(|upstream| upstream.name() == name);
                upstreams.push(Upstream::new(if is_taken { url.to_string() } else { name }, text));
                upstreams.len() - 1
            });
            vec![door(&upstreams[index], &url)]
        } else {
            let served = upstreams
                .iter()
                .filter(|upstream| listen.is_some() || upstream.network().listen.is_some());
            served.filter_map(|upstream| Some(door(upstream, upstream.base_url()?))).collect()
        };
        if doors.is_empty() {
            return Err(Usage::new(
                "there is nothing to serve: give --upstream URL, or a configuration in which an upstream has `listen`",
            ));
        }
        if listen.is_some() && doors.len() > 1 {
            return Err(Usage::of(
                "--listen",
                "the configuration has several upstreams; choose one with --upstream",
            ));
        }
        let upstreams = upstreams.into_iter().map(|upstream| upstream.policy(flags.clone()));
        Ok(Self { config: config.with_upstreams(upstreams.collect()), doors })
    }
}
