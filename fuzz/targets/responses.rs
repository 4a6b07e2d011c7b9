//! An upstream's bytes on a direct connection. How they are split into reads must not matter.

#![no_main]

#[path = "../../crates/stormless-sidecar/src/client/direct/codec.rs"]
#[allow(dead_code, reason = "requests are not fuzzed")]
mod codec;

use bytes::BytesMut;
use codec::Piece;

/// The response and the number of bytes after it, if `input` starts with a whole one.
fn read(input: &[u8], step: usize) -> Option<(String, Vec<u8>, usize)> {
    let (mut buffer, mut reads) = (BytesMut::new(), input.chunks(step));
    let mut head = loop {
        buffer.extend_from_slice(reads.next()?);
        if let Some(head) = codec::decode_head(&mut buffer, false).ok()? {
            break head;
        }
    };
    let (mut text, mut body, length) = (format!("{head:?}"), Vec::new(), head.body.remaining());
    loop {
        match head.body.next(&mut buffer).ok()? {
            Piece::Data(data) => body.extend(data),
            Piece::Trailers(trailers) => text += &format!("{trailers:?}"),
            Piece::End => break,
            Piece::Incomplete => match reads.next() {
                Some(bytes) => buffer.extend_from_slice(bytes),
                None if head.body.ends_at_close() => break,
                None => return None,
            },
        }
    }
    assert!(length.is_none_or(|length| length == body.len() as u64));
    Some((text, body, buffer.len() + reads.map(<[u8]>::len).sum::<usize>()))
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let whole = read(input, usize::MAX);
    for step in [3, 64] {
        assert_eq!(read(input, step), whole);
    }
});
