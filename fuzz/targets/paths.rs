//! A request's path, and on each later line an endpoint's path template.

#![no_main]

use http::Method;
use stormless_core::{
    Config, Endpoint, Safety, Upstream, routing,
    routing::{Routes, Target, path},
};

libfuzzer_sys::fuzz_target!(|input: &str| {
    let mut lines = input.split('\n');
    let asked = lines.next().unwrap_or_default();
    assert!(path::loosen(asked).starts_with('/'));
    assert!(!asked.starts_with("/../") || path::climbs_out(asked));

    let endpoints: Vec<_> =
        lines.map(|path| Endpoint::new(Method::POST, path).safety(Safety::Key)).collect();
    let are_all_fit = routing::refusals(&endpoints).iter().all(Option::is_none);
    let upstream = Upstream::new("orders", "http://orders.example/v1");
    let upstream = endpoints.into_iter().fold(upstream, Upstream::endpoint);
    let routes = Routes::new(&Config::new().upstream(upstream));
    assert_eq!(routes.is_ok(), are_all_fit);
    if let Ok(routes) = routes {
        let route = routes.route(&Method::POST, Target { origin: None, home: None, path: asked });
        // Only a contract makes a POST repeatable.
        assert!(route.safety == Safety::Never || route.contract.name.is_some());
    }
});
