//! Which retries count as the request that was first sent with their key.

use std::io::Read;

use http::request::Builder;
use stormless_guard::{
    Guard,
    store::{Claim, MemoryStore, Store, Token},
};

use crate::support::{Setup, anyone, gzip, in_memory, ms, post, reply};

const FORM: &str = "application/x-www-form-urlencoded";

/// Whether the second request gets the first one's response. It never runs.
async fn are_same(first: (Builder, Vec<u8>), second: (Builder, Vec<u8>)) -> bool {
    let setup = Setup::new(in_memory().max_body(20_000), |_, _| async { reply(201, "made") });
    assert_eq!(setup.send(first.0, first.1).await.summary(), "201 made");
    let summary = setup.send(second.0, second.1).await.summary();
    assert_eq!(setup.runs(), 1);
    assert!(["201 made replayed", "422 key-reused"].contains(&&*summary), "{summary}");
    summary.starts_with("201")
}

fn typed(media_type: &str, body: &str) -> (Builder, Vec<u8>) {
    (post("k").header("content-type", media_type), body.into())
}

fn gzipped(body: Vec<u8>) -> (Builder, Vec<u8>) {
    (typed("application/json", "").0.header("content-encoding", "gzip"), body)
}

#[tokio::test]
async fn the_order_of_fields_counts_only_within_a_list() {
    for (first, second, is_same) in [
        ("a=1&b=2", "b=2&a=1", true),
        ("c=3&a=1&b=2", "b=2&c=3&a=1", true),
        ("a=1&b=2&a=3", "b=2&a=1&a=3", true),
        ("m%5Bx%5D=1&m%5By%5D=2", "m%5By%5D=2&m%5Bx%5D=1", false),
        ("a=1&a%5B0%5D=2", "a%5B0%5D=2&a=1", false),
        ("to=1&+to=2", "+to=2&to=1", false),
        ("x=0;to=1&to=2", "to=2&x=0;to=1", false),
        ("a=1&b=2", "b=1&a=2", false),
        ("a=1&a=2", "a=2&a=1", false),
        ("a=1&%61=2", "%61=2&a=1", false),
        ("a=1&A=2", "A=2&a=1", false),
        ("a.b=1&a_b=2", "a_b=2&a.b=1", false),
        ("a%5B%5D%5Bx%5D=1&a%5B%5D%5By%5D=2", "a%5B%5D%5By%5D=2&a%5B%5D%5Bx%5D=1", false),
    ] {
        let in_query = |query| (post("k").uri(format!("/orders?{query}")), Vec::new());
        assert_eq!(are_same(in_query(first), in_query(second)).await, is_same, "?{second}");
        assert_eq!(are_same(typed(FORM, first), typed(FORM, second)).await, is_same, "{second}");
        assert!(!are_same(typed("text/plain", first), typed("text/plain", second)).await);
    }
}

#[tokio::test]
async fn json_or_xml_that_is_labelled_as_a_form_is_not_sorted() {
    for text in
        [r#"{"run":"a&&FIRST&&SECOND&&z"}"#, "<o>a&FIRST&SECOND&z</o>", "a b&FIRST&SECOND&z"]
    {
        let swapped =
            text.replace("FIRST", "THIRD").replace("SECOND", "FIRST").replace("THIRD", "SECOND");
        assert!(!are_same(typed(FORM, text), typed(FORM, &swapped)).await, "{text}");
    }
}

#[tokio::test]
async fn bytes_after_a_deflated_body_count() {
    let deflated = |rest: &[u8]| {
        let mut body = Vec::new();
        flate2::read::ZlibEncoder::new(&b"sku"[..], Default::default())
            .read_to_end(&mut body)
            .unwrap();
        (post("k").header("content-encoding", "deflate"), [&body, rest].concat())
    };
    assert!(are_same(deflated(b""), (post("k"), b"sku".into())).await);
    assert!(!are_same(deflated(b""), deflated(b"more")).await);
}

#[tokio::test]
async fn a_compressed_body_counts_as_what_it_holds() {
    let first = || gzipped(gzip(br#"{"a":1,"b":2}"#, 1));
    assert!(are_same(first(), gzipped(gzip(br#"{"a":1,"b":2}"#, 2))).await);
    assert!(are_same(first(), typed("application/json", r#"{"b": 2, "a": 1}"#)).await);
    assert!(!are_same(first(), gzipped(gzip(br#"{"a":1,"b":3}"#, 1))).await);
    for rest in [b"more".to_vec(), gzip(b"more", 1)] {
        assert!(!are_same(first(), gzipped([first().1, rest].concat())).await);
    }
}

#[tokio::test]
async fn a_body_that_is_damaged_or_decodes_past_the_limit_must_match_exactly() {
    let large = |time| gzipped(gzip(&[b' '; 16_385], time));
    assert!(are_same(large(1), large(1)).await);
    assert!(!are_same(large(1), large(2)).await, "it grows too many times");
    let mut random = fastrand::Rng::with_seed(1);
    let digits: Vec<_> = (0..20_001).map(|_| random.u8(b'0'..=b'9')).collect();
    for (content, is_same) in [(&digits[1..], true), (&digits, false)] {
        assert_eq!(are_same(gzipped(gzip(content, 1)), gzipped(gzip(content, 2))).await, is_same);
    }
    assert!(are_same(gzipped(b"no gzip".into()), gzipped(b"no gzip".into())).await);
    assert!(!are_same(gzipped(b"no gzip".into()), gzipped(b"another".into())).await);
}

/// The released guard stored only the hash of the request as it was sent.
#[tokio::test]
async fn a_record_without_the_normalized_hash_still_matches_its_request() {
    let store = MemoryStore::new(1);
    let id = stormless_guard::scope::Scope::identity("ann").id_of(&"k".parse().unwrap());
    let summary = r#"{"fingerprint":"bdab107ebf2f0fd286b160ee3c3f98fbd5d63f24f232129ade714ca323da4ed8","method":"POST","path":"/orders"}"#;
    let claim = Claim::running(id, Token::from_bytes([0; 16]), summary.into(), ms(60_000));
    store.claim(&claim).await.unwrap();
    let setup = Setup::new(Guard::builder(store, anyone), |_, _| async { reply(201, "") });
    let send = async |query| setup.send(post("k").uri(format!("/orders?{query}")), "sku").await;
    assert_eq!(send("b=2&a=1").await.summary(), "409 key-in-use");
    assert_eq!(send("b=3&a=1").await.summary(), "422 key-reused");
}
