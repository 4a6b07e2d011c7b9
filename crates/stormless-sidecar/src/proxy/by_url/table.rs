//! Which forwarder a URL belongs to.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex},
};

use http::{Method, StatusCode, Uri, uri::Scheme};
use stormless::{__private::routes, Engine};
use stormless_core::{
    config::{network::Network, url::BaseUrl},
    routing::{Origin, Target, path},
};
use stormless_journal::Journal;

use crate::{
    Problem, StartError,
    client::Client,
    journal::Listed,
    lock,
    proxy::{layout::ByUrl, service::Forwarder},
};

/// With more unlisted origins than this, their clients are made anew. The engine keeps their budgets.
const MAX_UNLISTED: usize = 256;

/// The forwarders under one configuration.
pub(super) struct Table {
    engine: Engine,
    pub journal: Option<Journal>,
    /// In the configuration's order. An upstream with no URL has none.
    listed: Vec<Option<Destination>>,
    any_origin: Option<Network>,
    /// By whether they have TLS, and then by their authority.
    unlisted: Mutex<[HashMap<Box<str>, Destination>; 2]>,
}

#[derive(Clone)]
pub(super) struct Destination {
    pub forwarder: Arc<Forwarder>,
    pub preserves_case: bool,
    /// Whether another upstream has the same URL.
    is_ambiguous: bool,
}

fn misdirected(detail: &str) -> Problem {
    let title = "The URL is not one that this proxy serves";
    Problem::new(StatusCode::MISDIRECTED_REQUEST, "misdirected", title).with("detail", detail)
}

impl Table {
    pub(super) fn new(
        engine: &Engine,
        ByUrl { networks, any_origin, .. }: ByUrl,
        journal: Option<&Journal>,
    ) -> Result<Self, StartError> {
        let (upstreams, mut counts) = (routes(engine).upstreams(), HashMap::new());
        for url in upstreams.iter().filter_map(|upstream| upstream.url.as_ref()) {
            *counts.entry(url.to_string()).or_insert(0) += 1;
        }
        let mut listed = Vec::new();
        for (upstream, network) in upstreams.iter().zip(&networks) {
            let Some(url) = &upstream.url else {
                listed.push(None);
                continue;
            };
            let client = Client::new(url, network)?;
            listed.push(Some(Destination {
                forwarder: Arc::new(Forwarder::new((engine, upstream), url, client, journal)?),
                preserves_case: network.preserve_header_case,
                is_ambiguous: counts.get(&url.to_string()) > Some(&1),
            }));
        }
        let (engine, journal) = (engine.clone(), journal.cloned());
        Ok(Self { engine, journal, listed, any_origin, unlisted: Mutex::default() })
    }

    /// The client of each listed upstream.
    pub(super) fn clients(&self) -> Vec<Listed> {
        let pairs = routes(&self.engine).upstreams().iter().zip(&self.listed);
        let clients = pairs.filter_map(|(upstream, destination)| {
            let Forwarder { gateway, client, .. } = &*destination.as_ref()?.forwarder;
            let (name, url) = (upstream.name.to_string(), gateway.url().clone());
            Some(Listed { name, url, client: client.clone() })
        });
        clients.collect()
    }

    pub(super) fn find(&self, uri: &Uri) -> Result<Destination, Problem> {
        let is_http = |scheme: &Scheme| *scheme == Scheme::HTTP || *scheme == Scheme::HTTPS;
        let (Some(origin), Some(authority), true) =
            (Origin::of_uri(uri), uri.authority(), uri.scheme().is_some_and(is_http))
        else {
            return Err(misdirected("the request line must have a whole http or https URL"));
        };
        // A port that is no number would be read as the scheme's own.
        let has_port = authority.as_str().rsplit('@').next() != Some(authority.host());
        if has_port && authority.port_u16().is_none() {
            return Err(Problem::bad_request(
                StatusCode::BAD_REQUEST,
                "the URL's port is not valid",
            ));
        }
        let target = Target { origin: Some(origin), home: None, path: uri.path() };
        let index = routes(&self.engine).route(&Method::GET, target).upstream.index;
        let Some(destination) = index.and_then(|index| self.listed.get(index)?.as_ref()) else {
            return self.find_unlisted(origin, authority.as_str());
        };
        // They may stand for different accounts, each with its own `headers`.
        if destination.is_ambiguous {
            return Err(misdirected(
                "several upstreams have this URL; give each a port of its own",
            ));
        }
        let base = destination.forwarder.gateway.url().path();
        if !base.is_empty() && path::below(uri.path(), base).is_none_or(path::climbs_out) {
            return Err(misdirected("the path may or may not be under an upstream's base path"));
        }
        Ok(destination.clone())
    }

    fn find_unlisted(&self, origin: Origin<'_>, authority: &str) -> Result<Destination, Problem> {
        let Some(network) = &self.any_origin else {
            return Err(misdirected("no upstream in the configuration covers it"));
        };
        let by_scheme = usize::from(origin.tls);
        if let Some(known) = lock(&self.unlisted)[by_scheme].get(authority) {
            return Ok(known.clone());
        }
        let destination = self
            .connect(origin, network)
            .map_err(|error| Problem::bad_request(StatusCode::BAD_REQUEST, error.to_string()))?;
        let known = &mut lock(&self.unlisted)[by_scheme];
        if known.len() >= MAX_UNLISTED {
            known.clear();
        }
        Ok(known.entry(authority.into()).or_insert(destination).clone())
    }

    fn connect(&self, origin: Origin<'_>, network: &Network) -> Result<Destination, StartError> {
        let scheme = if origin.tls { "https" } else { "http" };
        let url: BaseUrl = format!("{scheme}://{}:{}", origin.host, origin.port).parse()?;
        // Certificates and addresses belong to an origin, whichever of its paths are listed.
        let mut listed = self.listed.iter().flatten();
        let sibling = listed.find(|it| origin.is(Origin::of(it.forwarder.gateway.url())));
        let (client, preserves_case) = match sibling {
            Some(sibling) => (sibling.forwarder.client.clone(), sibling.preserves_case),
            None => (Client::new(&url, network)?, network.preserve_header_case),
        };
        let upstream = (&self.engine, &**routes(&self.engine).unlisted());
        let forwarder = Forwarder::new(upstream, &url, client, self.journal.as_ref())?;
        Ok(Destination { forwarder: Arc::new(forwarder), preserves_case, is_ambiguous: false })
    }
}
