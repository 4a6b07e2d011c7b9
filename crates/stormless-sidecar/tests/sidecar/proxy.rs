//! What the proxy tells its caller, and how it is reloaded.

use std::{net::SocketAddr, time::Duration};

use stormless::{Config, Engine, Policy, Upstream};
use stormless_faults::{Server, Step};
use stormless_sidecar::{
    StartError,
    proxy::{Layout, Listener, Proxy},
};

use crate::support::{LIMITS, any_port, assert_has, post, url_of};

/// A port for each of the `upstreams`.
fn layout(upstreams: &[(&str, &Server, SocketAddr)]) -> Layout {
    let mut layout = Layout { config: Config::new(), listeners: Vec::new(), by_url: None };
    for &(name, server, listen) in upstreams {
        let policy = Policy::new().base(Duration::from_millis(1));
        layout.config = layout.config.upstream(Upstream::new(name, &server.url("")).policy(policy));
        layout.listeners.push(Listener {
            listen,
            upstream: name.into(),
            url: url_of(server),
            network: Default::default(),
        });
    }
    layout
}

fn proxy_for(server: &Server) -> Proxy {
    let Layout { config, listeners, .. } = layout(&[("shop", server, any_port())]);
    Proxy::start(Engine::new(config).unwrap(), listeners, LIMITS).unwrap()
}

#[tokio::test]
async fn a_post_whose_response_is_lost_is_unknown_and_is_sent_once() {
    let service = Server::start([Step::close(), Step::status(201)]).unwrap();
    let proxy = proxy_for(&service);
    let response = post(proxy.addrs()[0], "stormless-attempt-id: a1\r\n").await;
    assert_has(
        &response,
        &["502 Bad Gateway", "stormless-outcome: unknown", "x-should-retry: false"],
    );
    assert!(!response.contains("stormless-not-applied"), "{response}");
    assert_eq!(service.request_count(), 1);
}

#[tokio::test]
async fn a_post_that_was_never_sent_is_retried_and_fails_with_proof() {
    let service = Server::builder().closed().start([]).unwrap();
    let proxy = proxy_for(&service);
    let response = post(proxy.addrs()[0], "stormless-attempt-id: a1\r\n").await;
    assert_has(
        &response,
        &["stormless-outcome: failed", "stormless-attempts: 4", "stormless-not-applied: a1"],
    );
}

#[tokio::test]
async fn a_reload_changes_everything_or_nothing() {
    let [old, new] =
        ["old", "new"].map(|body| Server::start([Step::status(201).body(body)]).unwrap());
    let mut proxy = proxy_for(&old);
    let addr = proxy.addrs()[0];

    let taken_port = old.addr();
    let refused = proxy.reload(layout(&[("shop", &new, any_port()), ("other", &new, taken_port)]));
    assert!(matches!(refused, Err(StartError::Bind(at, _)) if at == taken_port));
    assert!(post(addr, "").await.ends_with("old"));

    proxy.reload(layout(&[("shop", &new, any_port())])).unwrap();
    assert_eq!(proxy.addrs(), [addr]);
    assert!(post(addr, "").await.ends_with("new"));
}
