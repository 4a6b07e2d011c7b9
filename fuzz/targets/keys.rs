//! A key's header, as the guard and the engine read it. They must agree on which key it is.

#![no_main]

#[path = "../../crates/stormless-guard/src/key.rs"]
mod key;

use http::{HeaderMap, HeaderValue};
use stormless_core::{__private::KeyInternals, Key, http::wire::IDEMPOTENCY_KEY};

fn at_guard(line: HeaderValue) -> Option<Key> {
    key::read(&HeaderMap::from_iter([(IDEMPOTENCY_KEY, line)]), &IDEMPOTENCY_KEY).ok()?
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let Ok(line) = HeaderValue::from_bytes(input) else { return };
    let sent = Key::from_header(&line);
    let quoted = sent.as_ref().map(Key::quoted);
    let Some(read) = at_guard(line) else { return };
    assert!((1..=255).contains(&read.expose().len()));
    assert_eq!(sent.unwrap().bare(), read.expose());
    assert_eq!(at_guard(quoted.unwrap()), Some(read));
});
