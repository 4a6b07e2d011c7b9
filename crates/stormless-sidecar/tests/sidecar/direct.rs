//! Direct connections beside hyper's client: both must send the same bytes, and read any response
//! in the same way.

use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use bytes::Bytes;
use http::{Method, Request};
use http_body_util::{BodyExt, Full};
use hyper::ext::ReasonPhrase;
use stormless_core::{__private::ProbeInternals, Probe};
use stormless_sidecar::client::{Client, WholeRequest};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpListener,
    task::JoinHandle,
    time::sleep,
};
use tower::ServiceExt;

use crate::support::any_port;

/// A server that sends the same bytes for each request, in pieces of a given size.
struct RawServer {
    client: Client,
    /// The bytes of each request, and the number of its connection.
    received: Arc<Mutex<Vec<(String, usize)>>>,
    task: JoinHandle<()>,
}

impl RawServer {
    /// With `closes`, a connection ends after one response. The requests must be small.
    async fn start(response: &[u8], piece: usize, closes: bool) -> Self {
        let listener = TcpListener::bind(any_port()).await.unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        let (response, received) =
            (Bytes::copy_from_slice(response), Arc::new(Mutex::new(Vec::new())));
        let log = received.clone();
        let task = tokio::spawn(async move {
            for number in 0.. {
                let (mut stream, _) = listener.accept().await.unwrap();
                stream.set_nodelay(true).unwrap();
                let (response, log) = (response.clone(), log.clone());
                tokio::spawn(async move {
                    let mut request = [0; 4096];
                    while let Ok(length @ 1..) = stream.read(&mut request).await {
                        log.lock().unwrap().push((
                            String::from_utf8_lossy(&request[..length]).into_owned(),
                            number,
                        ));
                        for bytes in response.chunks(piece) {
                            let _ = stream.write_all(bytes).await;
                            tokio::task::yield_now().await;
                        }
                        if closes {
                            break;
                        }
                    }
                });
            }
        });
        Self {
            client: Client::local(&url.parse().unwrap(), &Default::default()).unwrap(),
            received,
            task,
        }
    }

    /// Everything that a caller can see of the response.
    async fn send(&self, is_direct: bool, request: Request<Bytes>) -> String {
        let sent = if is_direct {
            let (method, uri, headers, body) =
                (request.method(), request.uri(), request.headers(), request.body());
            let request = WholeRequest { method, uri, headers, body, wants_own_connection: false };
            self.client.send_whole(request, &Probe::unwatched()).await
        } else {
            self.client.clone().oneshot(request.map(Full::new)).await
        };
        let (head, body) = match sent {
            Ok(response) => response.into_parts(),
            Err(error) => return format!("no response: {}", error.fault()),
        };
        let reason = head
            .extensions
            .get::<ReasonPhrase>()
            .map(|it| it.as_bytes().escape_ascii().to_string());
        // A direct connection drops this line, which no caller gets in any case.
        let is_kept = |(name, value): &(&http::HeaderName, &http::HeaderValue)| {
            *name != "connection" || !value.as_bytes().eq_ignore_ascii_case(b"keep-alive")
        };
        let mut headers: Vec<_> = head.headers.iter().filter(is_kept).collect();
        headers.sort_by_key(|(name, _)| name.as_str());
        let body = match body.collect().await {
            Ok(body) => format!("{:?} {:?}", body.trailers().cloned(), body.to_bytes()),
            Err(_) => "cut".into(),
        };
        format!("{:?} {} {reason:?} {headers:?} {body}", head.version, head.status.as_u16())
    }

    fn connections(&self) -> Vec<usize> {
        self.received.lock().unwrap().iter().map(|(_, number)| *number).collect()
    }
}

impl Drop for RawServer {
    fn drop(&mut self) {
        self.task.abort();
    }
}

fn request(method: Method) -> Request<Bytes> {
    Request::builder().method(method).uri("/orders").body(Bytes::new()).unwrap()
}

/// What hyper and a direct connection each make of `response`.
async fn read_both_ways(method: Method, response: &[u8], piece: usize) -> (String, String) {
    let read = async |is_direct| {
        RawServer::start(response, piece, true).await.send(is_direct, request(method.clone())).await
    };
    (read(false).await, read(true).await)
}

/// Each response, and how what is read of it ends.
const RESPONSES: &[(&str, &str)] = &[
    ("HTTP/1.1 200 OK\r\ncontent-length: 5\r\nconnection: keep-alive\r\n\r\nhello", r#"b"hello""#),
    ("HTTP/1.1 201 Made It\r\nContent-Length: 0\r\nx-empty:\r\nx-a: 1\r\nX-A: 2\r\n\r\n", r#"b"""#),
    ("HTTP/1.0 200\r\n\r\nuntil the close", r#"b"until the close""#),
    (
        "HTTP/1.1 200 OK\nx-folded: one \r\n\t two\r\nx-space : 1\ncontent-length: 2, 2\n\nok",
        r#"b"ok""#,
    ),
    (
        "HTTP/1.1 100 Continue\r\n\r\nHTTP/1.1 103 Early Hints\r\nlink: </a>\r\n\r\nHTTP/1.1 200 OK\r\ncontent-length: 2\r\n\r\nok",
        r#"b"ok""#,
    ),
    ("HTTP/1.1 204 No Content\r\ncontent-length: 5\r\n\r\n", r#"b"""#),
    ("HTTP/1.1 304 Not Modified\r\ntransfer-encoding: chunked\r\n\r\n", r#"b"""#),
    (
        "HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n2\r\nhe\r\n00000000000000000003 ;a=b\r\nllo\r\n0\r\n\r\n",
        r#"None b"hello""#,
    ),
    (
        "HTTP/1.1 200 OK\r\ntransfer-encoding: Chunked\r\ncontent-length: 1\r\n\r\nA\r\n0123456789\r\n0\r\ngrpc-status: 0\r\n\r\n",
        r#"Some({"grpc-status": "0"}) b"0123456789""#,
    ),
    ("HTTP/1.1 200 OK\r\ntransfer-encoding: identity\r\ncontent-length: 1\r\n\r\nall", r#"b"all""#),
    ("HTTP/1.1 200 OK\r\ncontent-length: 9\r\n\r\nshort", "cut"),
    ("HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n2\r\nhe\r\n", "cut"),
    ("HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n2\r\nhe\r\n0\r\n", "cut"),
    ("HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n2\r\nhello\r\n0\r\n\r\n", "cut"),
    ("HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n2;a\nb\r\nhe\r\n0\r\n\r\n", "cut"),
    ("HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n\r\n\r\n", "cut"),
    ("HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n+2\r\nhe\r\n0\r\n\r\n", "cut"),
    (
        "HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n10000000000000002\r\nhe\r\n0\r\n\r\n",
        "cut",
    ),
    ("HTTP/1.1 200 OK\r\ntransfer-encoding: gzip, chunked\r\n\r\n0\r\n\r\n", "failed"),
    ("HTTP/1.0 200 OK\r\ntransfer-encoding: chunked\r\n\r\n0\r\n\r\n", "failed"),
    ("HTTP/1.1 200 OK\r\ncontent-length: 2\r\ncontent-length: 3\r\n\r\nabc", "failed"),
    ("HTTP/1.1 200 OK\r\ncontent-length: +2\r\n\r\nok", "failed"),
    ("HTTP/1.1 200 OK\r\ncontent-length: 99999999999999999999\r\n\r\n", "failed"),
    ("HTTP/1.1 101 Switching Protocols\r\nupgrade: websocket\r\n\r\n", "failed"),
    ("HTTP/1.1 200 OK\r\ncontent-length: 18446744073709551615\r\n\r\n", "failed"),
    ("SSH-2.0-OpenSSH\r\n", "failed"),
    ("HTTP/1.1 200 OK\r\ncontent-len", "lost"),
    ("HTTP/1.1 100 Continue\r\n\r\n", "lost"),
];

#[tokio::test]
async fn every_framing_is_read_as_hyper_reads_it() {
    for (response, ending) in RESPONSES {
        for piece in [1, 7, usize::MAX] {
            let (by_hyper, direct) = read_both_ways(Method::GET, response.as_bytes(), piece).await;
            assert_eq!(direct, by_hyper, "{response:?}");
            assert!(direct.ends_with(ending), "{response:?} gave {direct}");
            let (by_hyper, direct) = read_both_ways(Method::HEAD, response.as_bytes(), piece).await;
            assert_eq!(direct, by_hyper, "HEAD: {response:?}");
        }
    }
}

#[tokio::test]
async fn damaged_responses_are_read_as_hyper_reads_them() {
    const BYTES: &[u8] = b"\r\n\r\n \t,;:019aF+\x00\x7f\xff";
    for seed in 0..2000 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let mut response = RESPONSES[rng.usize(..10)].0.as_bytes().to_vec();
        for _ in 0..rng.u8(1..3) {
            let (at, byte) = (rng.usize(..response.len()), BYTES[rng.usize(..BYTES.len())]);
            match rng.u8(..3) {
                0 => response.insert(at, byte),
                1 => response[at] = byte,
                _ => _ = response.remove(at),
            }
        }
        let (by_hyper, direct) = read_both_ways(Method::GET, &response, rng.usize(1..200)).await;
        // A damaged head that is also cut short may be refused for either reason.
        let both_failed = direct.starts_with("no response") && by_hyper.starts_with("no response");
        assert!(
            both_failed || direct == by_hyper,
            "{seed}: {}\n{direct}\n{by_hyper}",
            response.escape_ascii()
        );
    }
}

#[tokio::test]
async fn a_head_or_a_chunk_line_past_its_limit_is_refused() {
    let chunked = "HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n";
    for (response, ending) in [
        (format!("HTTP/1.1 200 OK\r\n{}\r\n", "a: b\r\n".repeat(501)), "failed"),
        (format!("HTTP/1.1 200 OK\r\na: {}\r\n\r\n", "b".repeat(2 << 20)), "failed"),
        (format!("{chunked}1;{}\r\na\r\n0\r\n\r\n", "x".repeat(1 << 20)), "cut"),
        (format!("{chunked}0\r\n{}\r\n", "name: value\r\n".repeat(5000)), "cut"),
    ] {
        let (by_hyper, direct) = read_both_ways(Method::GET, response.as_bytes(), 4096).await;
        assert!(direct == by_hyper && direct.ends_with(ending), "{direct:.200}");
    }
}

#[tokio::test]
async fn a_request_is_written_as_hyper_writes_it() {
    for (request, body) in [
        (Request::get("/orders?q=a%20b").header("x-a", "1").header("x-a", &b"\xff"[..]), ""),
        (Request::post("http://other.example/orders"), "A1"),
        (Request::post("/orders").header("host", "shop").header("content-length", "2"), "A1"),
        (Request::post("/orders").header("content-length", "0").header("te", "trailers"), ""),
        (Request::delete("/orders"), "A1"),
        (Request::post("/orders"), ""),
    ] {
        let request = request.body(Bytes::from(body)).unwrap();
        // The direct request goes first, or it would use the connection that hyper leaves idle.
        let server = RawServer::start(b"HTTP/1.1 204 No Content\r\n\r\n", 99, false).await;
        server.send(true, request.clone()).await;
        server.send(false, request).await;
        let received = std::mem::take(&mut *server.received.lock().unwrap());
        let lines = |index: usize| {
            let mut lines: Vec<_> = received[index].0.split("\r\n").collect();
            lines.sort_unstable();
            lines
        };
        assert_eq!(lines(1), lines(0));
    }
}

#[tokio::test]
async fn a_connection_is_used_again_only_if_its_response_ended_cleanly() {
    for (response, closes, is_reused) in [
        ("HTTP/1.1 200 OK\r\ncontent-length: 2\r\n\r\nok", false, true),
        (
            "HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n2\r\nok\r\n0\r\na: b\r\n\r\n",
            false,
            true,
        ),
        ("HTTP/1.0 200 OK\r\nconnection: Keep-Alive\r\ncontent-length: 2\r\n\r\nok", false, true),
        ("HTTP/1.0 200 OK\r\ncontent-length: 2\r\n\r\nok", false, false),
        ("HTTP/1.1 200 OK\r\nconnection: x, close\r\ncontent-length: 2\r\n\r\nok", false, false),
        (
            "HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\ncontent-length: 9\r\n\r\n2\r\nok\r\n0\r\n\r\n",
            false,
            false,
        ),
        // The next request must not get what is left over as its own response.
        (
            "HTTP/1.1 200 OK\r\ncontent-length: 2\r\n\r\nokHTTP/1.1 201 Created\r\ncontent-length: 0\r\n\r\n",
            false,
            false,
        ),
        ("HTTP/1.1 200 OK\r\ncontent-length: 2\r\n\r\nok", true, false),
    ] {
        for piece in [5, usize::MAX] {
            let server = RawServer::start(response.as_bytes(), piece, closes).await;
            for _ in 0..2 {
                let seen = server.send(true, request(Method::GET)).await;
                assert!(seen.ends_with(r#"b"ok""#), "{response:?} gave {seen}");
                sleep(Duration::from_millis(20)).await;
            }
            assert_eq!(server.connections(), [0, usize::from(!is_reused)], "{response:?}");
        }
    }
}

#[tokio::test]
async fn a_response_that_comes_before_the_body_is_read_is_not_lost() {
    use stormless_faults::{Server, Step};

    let server =
        Server::start([Step::status(413).before_body().header("connection", "close")]).unwrap();
    let client = Client::local(&crate::support::url_of(&server), &Default::default()).unwrap();
    let (request, body) = (request(Method::POST), &Bytes::from(vec![b'x'; 16 << 10]));
    let (method, uri, headers) = (request.method(), request.uri(), request.headers());
    for _ in 0..50 {
        let request = WholeRequest { method, uri, headers, body, wants_own_connection: false };
        assert_eq!(client.send_whole(request, &Probe::unwatched()).await.unwrap().status(), 413);
    }
}

#[tokio::test]
async fn requests_of_both_kinds_take_turns_on_one_connection() {
    let server = RawServer::start(b"HTTP/1.1 204 No Content\r\n\r\n", 99, false).await;
    for is_direct in [true, false, true, false] {
        assert!(server.send(is_direct, request(Method::POST)).await.contains("204"));
        sleep(Duration::from_millis(20)).await;
    }
    assert_eq!(server.connections(), [0; 4]);
}
