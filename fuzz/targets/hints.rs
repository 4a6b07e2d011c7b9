//! Hints, dates and callers' timeouts. Each line is a header: its first byte picks the name.

#![no_main]

use std::time::{Duration, UNIX_EPOCH};

use http::{HeaderMap, HeaderValue};
use stormless_core::{
    http::{date, hint, wire},
    time::FOREVER,
};

const NAMES: [&str; 12] = [
    "date",
    "retry-after",
    "retry-after-ms",
    "x-ms-retry-after-ms",
    "ratelimit",
    "x-ratelimit-reset",
    "x-ratelimit-remaining",
    "ratelimit-reset",
    "ratelimit-remaining",
    "stormless-timeout-ms",
    "grpc-timeout",
    "x-envoy-expected-rq-timeout-ms",
];

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let (mut headers, now) = (HeaderMap::new(), UNIX_EPOCH + Duration::from_secs(1_800_000_000));
    for (pick, line) in input.split(|byte| *byte == b'\n').filter_map(<[u8]>::split_first) {
        if let Ok(value) = HeaderValue::from_bytes(line) {
            headers.append(NAMES[usize::from(*pick) % NAMES.len()], value);
        }
        if let Some(time) = date::parse(&String::from_utf8_lossy(line), now) {
            for written in [date::format(time), date::format_http(time)] {
                let read = date::parse(&written, now).expect("our own date cannot be read");
                assert!(time.duration_since(read).unwrap() <= Duration::from_secs(1));
            }
        }
    }
    assert!(hint::read(&headers, now).is_none_or(|wait| !wait.is_zero() && wait <= FOREVER));
    if let Some(limit) = wire::caller_timeout(&headers) {
        wire::set_timeout(&mut headers, limit);
        assert!(wire::caller_timeout(&headers).unwrap() <= limit.max(Duration::from_millis(1)));
    }
});
