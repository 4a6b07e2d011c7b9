//! `keep_accept_encoding`: the service may compress, and every retry can still read its replay.

use http::Response;
use stormless_guard::GuardBuilder;

use crate::support::{Answer, Setup, gzip, in_memory, post, reply};

const TEXT: &[u8] = b"created created created";
const BROTLI: &[u8] = b"\x1b\x16\x00\xe0\x25\x40\xaa\x10\x65\xca\xe1\x71\x00";

fn compressing(guard: GuardBuilder, coding: &'static str, body: Vec<u8>) -> Setup {
    Setup::new(guard.keep_accept_encoding(true), move |_, _| {
        let response = Response::builder().status(201).header("content-encoding", coding);
        let response = response.header("content-length", body.len()).body(body.clone().into());
        async { response.unwrap() }
    })
}

async fn accepting(setup: &Setup, codings: &str) -> Answer {
    setup.send(post("k").header("accept-encoding", codings), "sku").await
}

#[tokio::test]
async fn the_service_sees_the_callers_header_only_if_it_is_kept() {
    for (is_kept, expected) in [(false, "201 identity"), (true, "201 gzip, br")] {
        let setup =
            Setup::new(in_memory().keep_accept_encoding(is_kept), |_, request| async move {
                reply(201, request.headers()["accept-encoding"].to_str().unwrap())
            });
        assert_eq!(accepting(&setup, "gzip, br").await.summary(), expected);
    }
}

#[tokio::test]
async fn a_replay_is_decoded_only_for_a_retry_that_cannot_read_it() {
    let zstd = ruzstd::encoding::compress_to_vec(TEXT, ruzstd::encoding::CompressionLevel::Fastest);
    for (coding, body) in [("gzip", gzip(TEXT, 0)), ("br", BROTLI.into()), ("zstd", zstd)] {
        let setup = compressing(in_memory(), coding, body.clone());
        for codings in [coding, "*", "BR;q=0.5, GZIP, zstd ; q=1"] {
            assert_eq!(accepting(&setup, codings).await.body, body, "{codings}");
        }
        for codings in ["", "identity", "deflate", &format!("*, {coding};q=0")] {
            let replay = accepting(&setup, codings).await;
            assert_eq!(replay.summary(), "201 created created created replayed", "{codings}");
            assert_eq!(replay.headers.get("content-encoding"), None);
            assert_eq!(replay.headers.get("content-length"), None);
        }
        assert_eq!(setup.runs(), 1);
    }
}

#[tokio::test]
async fn a_replay_that_cannot_be_decoded_keeps_its_status_and_says_that_the_body_is_missing() {
    for (coding, body) in [("gzip", gzip(&[0; 1001], 0)), ("gzip", TEXT.into())] {
        let setup = compressing(in_memory().max_stored_body(1000), coding, body);
        accepting(&setup, coding).await;
        let replay = accepting(&setup, "identity").await;
        assert_eq!(replay.summary(), "201  replayed");
        assert!(replay.headers.contains_key("stormless-body-omitted"));
    }
}

#[tokio::test]
async fn a_body_with_an_unknown_coding_is_replayed_as_it_is() {
    let setup = compressing(in_memory(), "UTF-8", TEXT.into());
    accepting(&setup, "gzip").await;
    assert_eq!(accepting(&setup, "gzip").await.summary(), "201 created created created replayed");
}
