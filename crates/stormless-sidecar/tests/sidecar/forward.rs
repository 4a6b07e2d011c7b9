//! How a request is rewritten for the next hop.

use http::Request;
use stormless_sidecar::forward::Gateway;

/// The forwarded request, or the status with which it is refused.
fn forward(url: &str, request: http::request::Builder) -> Result<http::request::Parts, u16> {
    let gateway = Gateway::new(&url.parse().unwrap()).unwrap();
    match gateway.request(request.body(String::new()).unwrap()) {
        Ok((request, _)) => Ok(request.into_parts().0),
        Err(problem) => Err(problem.into_response().status().as_u16()),
    }
}

#[test]
fn a_request_goes_below_the_base_path_without_its_hop_by_hop_headers() {
    let request = Request::post("/orders?page=2")
        .header("host", "localhost:7400")
        .header("connection", "x-private")
        .header("x-private", "1")
        .header("keep-alive", "timeout=5")
        .header("x-account", "7");
    let head = forward("http://user:pw@shop.example/v1", request).unwrap();
    assert_eq!(head.uri, "/v1/orders?page=2");
    let mut headers: Vec<_> = head
        .headers
        .iter()
        .map(|(name, value)| format!("{name}: {}", value.to_str().unwrap()))
        .collect();
    headers.sort();
    assert_eq!(
        headers,
        [
            "authorization: Basic dXNlcjpwdw==",
            "host: shop.example",
            "via: 1.1 stormless",
            "x-account: 7"
        ]
    );
}

#[test]
fn a_request_that_cannot_be_forwarded_safely_is_refused() {
    for (request, status) in [
        (Request::get("/../admin"), 400),
        (Request::get("/%2e%2e/admin"), 400),
        (Request::connect("other.example:443"), 405),
        (Request::post("/orders").header("transfer-encoding", "gzip, chunked"), 400),
        (Request::get("/orders").header("via", ["1.1 stormless"; 8].join(", ")), 508),
    ] {
        assert_eq!(forward("http://shop.example/v1", request).unwrap_err(), status);
    }
}
