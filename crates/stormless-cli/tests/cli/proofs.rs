//! What each adapter concludes from a server that refuses a request, or answers it oddly.

use std::{
    net::SocketAddr,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::SeqCst},
    },
};

use hyper_rustls::HttpsConnectorBuilder;
use hyper_util::{client::legacy::Client, rt::TokioExecutor};
use rustls::CertificateError;
use stormless::{Config, Engine, Policy, ResponseExt, hyper::HyperClient, reqwest::ErrorExt};
use stormless_faults::Step;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpStream},
};
use tower::{Layer, ServiceExt};

use crate::support::{Authority, Proxy, Sandbox, ms, noise, server};

#[derive(Clone, Copy, Debug, PartialEq)]
enum Adapter {
    Send,
    Proxy,
    Hyper,
    Reqwest,
}

const ADAPTERS: [Adapter; 4] = [Adapter::Send, Adapter::Proxy, Adapter::Hyper, Adapter::Reqwest];

/// A POST with no contract.
struct Post<'a> {
    url: &'a str,
    body: &'a str,
    is_http2: bool,
    authority: &'a Authority,
}

impl Post<'_> {
    /// The outcome, and the adapter's account of the call.
    async fn through(&self, adapter: Adapter) -> (String, String) {
        let Self { url, body, is_http2, authority } = *self;
        let (cert, key) = authority.client();
        let sandbox = Sandbox::new().file("ca.pem", authority.pem()).file("me.pem", cert + &key);
        let protocol = if is_http2 { "http2" } else { "http1" };
        let flags = ["--protocol", protocol, "--ca-file", "ca.pem", "--client-cert", "me.pem"];
        let engine = Engine::new(Config::new().policy(Policy::new().base(ms(5)))).unwrap();
        let mut tls = authority.client_config();
        let report = match adapter {
            Adapter::Send => {
                let ran = sandbox.send(&[&flags[..], &["-d", body, url]].concat()).await;
                return (ran.report["outcome"].as_str().unwrap().into(), ran.stderr);
            }
            Adapter::Proxy => {
                let flags = [&flags[..], &["--upstream", url, "--listen", "0"]].concat();
                let proxy = Proxy::start(sandbox, &flags).await;
                let answer = proxy.call(proxy.request("POST", "/"), body.to_owned()).await;
                let outcome = answer.header("stormless-outcome").unwrap_or("answered");
                return (outcome.into(), answer.body.escape_ascii().to_string());
            }
            Adapter::Hyper => {
                let https = HttpsConnectorBuilder::new().with_tls_config(tls).https_or_http();
                let https = if is_http2 {
                    https.enable_http2().build()
                } else {
                    https.enable_http1().build()
                };
                let client =
                    Client::builder(TokioExecutor::new()).http2_only(is_http2).build(https);
                let request = http::Request::post(url).body(body.to_owned()).unwrap();
                match engine.layer().layer(HyperClient::new(client)).oneshot(request).await {
                    Ok(response) => response.report().unwrap().clone(),
                    Err(error) => error.report().clone(),
                }
            }
            Adapter::Reqwest => {
                tls.alpn_protocols = vec![if is_http2 { "h2" } else { "http/1.1" }.into()];
                let client = reqwest::Client::builder().no_proxy().tls_backend_preconfigured(tls);
                let client = if is_http2 { client.http2_prior_knowledge() } else { client };
                let request = engine.reqwest(client).unwrap().build().post(url);
                let request = if body.is_empty() { request } else { request.body(body.to_owned()) };
                match request.send().await {
                    Ok(response) => response.report().unwrap().clone(),
                    Err(error) => error.into_stormless().unwrap().report().clone(),
                }
            }
        };
        (report.outcome().to_string(), report.to_string())
    }
}

/// Serves each connection, with its number from 0, until the test ends.
async fn listen<F: Future<Output = std::io::Result<()>> + Send + 'static>(
    serve: impl Fn(TcpStream, usize) -> F + Send + 'static,
) -> SocketAddr {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let addr = listener.local_addr().unwrap();
    tokio::spawn(async move {
        for number in 0.. {
            let (socket, _) = listener.accept().await.unwrap();
            tokio::spawn(serve(socket, number));
        }
    });
    addr
}

fn frame(kind: u8, flags: u8, stream: u32, payload: &[u8]) -> Vec<u8> {
    let length = (payload.len() as u32).to_be_bytes();
    [&length[1..], &[kind, flags], &stream.to_be_bytes(), payload].concat()
}

/// An HTTP/2 server whose first connection meets a whole request with a GOAWAY and no response.
/// Later ones answer 201. It counts the whole requests.
async fn going_away(last_stream: u32, code: u32) -> (String, Arc<AtomicUsize>) {
    let requests = Arc::new(AtomicUsize::new(0));
    let counted = requests.clone();
    let addr = listen(move |mut socket, number| {
        let counted = counted.clone();
        async move {
            socket.read_exact(&mut [0; 24]).await?;
            socket.write_all(&frame(4, 0, 0, &[])).await?;
            let mut head = [0; 9];
            // Until DATA or HEADERS that end the stream.
            while !(head[3] <= 1 && head[4] & 1 == 1) {
                socket.read_exact(&mut head).await?;
                let length = usize::from(u16::from_be_bytes([head[1], head[2]]));
                socket.read_exact(&mut vec![0; length]).await?;
            }
            counted.fetch_add(1, SeqCst);
            let answer = match number {
                0 => frame(7, 0, 0, &[last_stream.to_be_bytes(), code.to_be_bytes()].concat()),
                _ => frame(1, 5, 1, b"\x08\x03201"),
            };
            socket.write_all(&answer).await?;
            socket.shutdown().await?;
            socket.read_to_end(&mut Vec::new()).await.map(drop)
        }
    });
    (format!("http://{}/", addr.await), requests)
}

#[tokio::test]
async fn a_go_away_is_proof_only_for_a_stream_above_its_last_id() {
    const REFUSED_STREAM: u32 = 7;
    let authority = &Authority::new();
    for (last_stream, code, expected) in [
        (0, 0, ("answered", 2)),
        (0, 2, ("answered", 2)),
        (1, 0, ("unknown", 1)),
        (1, REFUSED_STREAM, ("unknown", 1)),
        (u32::MAX >> 1, 0, ("unknown", 1)),
    ] {
        for (adapter, body) in ADAPTERS.into_iter().flat_map(|it| [(it, ""), (it, "a=1")]) {
            let (url, requests) = going_away(last_stream, code).await;
            let post = Post { url: &url, body, is_http2: true, authority };
            let (outcome, account) = post.through(adapter).await;
            let case = format!("{adapter:?}, {body:?}, last stream {last_stream}: {account}");
            assert_eq!((outcome.as_str(), requests.load(SeqCst)), expected, "{case}");
        }
    }
}

/// reqwest's own retries would resend this, without the engine knowing, even if its head had run.
#[tokio::test]
async fn a_client_that_the_user_built_cannot_resend_an_empty_post_by_itself() {
    let (url, requests) = going_away(0, 0).await;
    let client = reqwest::Client::builder().no_proxy().http2_prior_knowledge().build().unwrap();
    let client =
        reqwest_middleware::ClientBuilder::new(client).with(Engine::default().middleware());
    assert!(client.build().post(url).send().await.unwrap_err().is_unknown());
    assert_eq!(requests.load(SeqCst), 1);
}

#[tokio::test]
async fn a_refused_client_certificate_has_failed_whatever_the_alert() {
    let authority = &Authority::new();
    for (error, alert) in [
        (CertificateError::ApplicationVerificationFailure, "AccessDenied"),
        (CertificateError::BadSignature, "DecryptError"),
        (CertificateError::UnknownIssuer, "UnknownCA"),
    ] {
        let tls = tokio_rustls::TlsAcceptor::from(authority.server_refusing_clients(error));
        let addr = listen(move |socket, _| {
            let accepted = tls.accept(socket).into_fallible();
            async move {
                let (_, mut socket) = accepted.await.unwrap_err();
                socket.read_to_end(&mut Vec::new()).await.map(drop)
            }
        });
        let url = format!("https://{}/", addr.await);
        for (adapter, is_http2) in ADAPTERS.into_iter().flat_map(|it| [(it, false), (it, true)]) {
            let post = Post { url: &url, body: "a=1", is_http2, authority };
            let (outcome, account) = post.through(adapter).await;
            // The library's clients present no certificate here.
            let has_certificate = matches!(adapter, Adapter::Send | Adapter::Proxy);
            let alert = if has_certificate { alert } else { "CertificateRequired" };
            let is_explained = account.contains("client certificate") && account.contains(alert);
            assert!(outcome == "failed" && is_explained, "{adapter:?} {is_http2}: {account}");
        }
    }
}

#[tokio::test]
async fn an_answer_that_comes_before_a_large_body_is_read_is_not_lost() {
    let addr = listen(async |mut socket: TcpStream, _| {
        socket.read_exact(&mut [0; 16]).await?;
        socket
            .write_all(b"HTTP/1.1 401 No\r\ncontent-length: 2\r\nconnection: close\r\n\r\nno")
            .await
    });
    let (url, body) = (format!("http://{}", addr.await), bytes::Bytes::from(noise(5 << 20)));
    let guard = ["guard", "--upstream", &url, "--listen", "0", "--store", "memory", "--anonymous"];
    let guard = Proxy::launch(Sandbox::new(), &guard).await;
    let (proxy, sandbox) = (Proxy::to_url(&url, &[]).await, Sandbox::new().file("large", &body));
    for _ in 0..20 {
        for sidecar in [&guard, &proxy] {
            let request = sidecar.request("POST", "/").header("idempotency-key", "k");
            let answer = sidecar.call(request, body.clone()).await;
            assert_eq!((answer.status, &answer.body[..]), (401, &b"no"[..]));
        }
        let ran = sandbox.send(&["-d", "@large", &url]).await;
        assert_eq!((ran.summary().as_str(), ran.text()), ("exit 1 answered - x1", "no"));
    }
}

#[tokio::test]
async fn a_caller_that_reads_only_after_its_upload_gets_an_early_answer() {
    let service = server([]);
    let guard = ["guard", "--upstream", &service.url(""), "--listen", "0", "--store", "memory"];
    let guard = Proxy::launch(Sandbox::new(), &guard).await;
    let mut caller = guard
        .raw("POST / HTTP/1.1\r\nidempotency-key: k\r\ncontent-length: 30000000\r\n\r\n")
        .await;
    caller.write(vec![0; 30_000_000]).await;
    assert!(caller.read_through("\r\n").await.starts_with("HTTP/1.1 400"));
}

#[tokio::test]
async fn a_slip_in_a_responses_head_does_not_lose_the_response() {
    for slip in ["location : /orders/1", "x-note: a\r\n b"] {
        let response = format!("HTTP/1.1 201 Created\r\n{slip}\r\ncontent-length: 0\r\n\r\n");
        let (server, authority) = (server([Step::raw(response)]), &Authority::new());
        let post = Post { url: &server.url("/"), body: "a=1", is_http2: false, authority };
        // The user builds hyper's client, and so chooses what it takes.
        for adapter in [Adapter::Send, Adapter::Proxy, Adapter::Reqwest] {
            assert_eq!(post.through(adapter).await.0, "answered", "{adapter:?}: {slip}");
        }
    }
}

#[tokio::test]
async fn a_transfer_coding_that_cannot_be_passed_on_is_an_error() {
    let coded =
        "HTTP/1.1 200 OK\r\ntransfer-encoding: gzip, chunked\r\n\r\n2\r\n\x1f\x0b\r\n0\r\n\r\n";
    let server = server([Step::raw(coded)]);
    let proxy = Proxy::to(&server, &[]).await;
    assert_eq!(proxy.get("/").await.summary(), "502 failed not-transient x1");
    assert_eq!(proxy.post("/").await.summary(), "502 unknown unknown-result x1");
}
