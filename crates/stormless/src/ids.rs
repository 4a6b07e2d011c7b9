//! Fresh keys and ids. None comes from the engine's seedable RNG: two processes with one seed
//! must not share a key.

use std::{
    cell::RefCell,
    hash::{BuildHasher, RandomState},
};

use http::HeaderValue;
use stormless_core::__private::KeyInternals;

use crate::Key;

/// A key from the operating system's generator, unless that fails.
pub fn new_key(max_length: usize) -> Option<Key> {
    let mut bytes = [0; 32];
    getrandom::fill(&mut bytes).ok()?;
    key_from(bytes, max_length)
}

/// The key for these random `bytes`: a version 4 UUID, or if that is over `max_length`, letters and digits.
pub(crate) fn key_from(bytes: [u8; 32], max_length: usize) -> Option<Key> {
    const DIGITS: &[u8; 32] = b"abcdefghijklmnopqrstuvwxyz234567";
    if max_length >= 36 {
        return Key::from_header(&uuid(*bytes.first_chunk()?));
    }
    let text = bytes.map(|byte| DIGITS[usize::from(byte & 31)]);
    Key::from_header(&HeaderValue::from_bytes(&text[..max_length.min(32)]).ok()?)
}

/// An id that is unique but need not be secret, and so costs no system call.
pub(crate) fn new_id() -> HeaderValue {
    thread_local! {
        static HALVES: RefCell<[fastrand::Rng; 2]> =
            RefCell::new([entropy(), entropy()].map(fastrand::Rng::with_seed));
    }
    let [high, low] = HALVES.with_borrow_mut(|halves| halves.each_mut().map(|half| half.u64(..)));
    uuid((u128::from(high) << 64 | u128::from(low)).to_le_bytes())
}

/// A seed that differs from one use to the next, and between processes.
pub(crate) fn entropy() -> u64 {
    RandomState::new().hash_one(())
}

fn uuid(mut bytes: [u8; 16]) -> HeaderValue {
    const STARTS: [usize; 16] = [0, 2, 4, 6, 9, 11, 14, 16, 19, 21, 24, 26, 28, 30, 32, 34];
    const HEX: &[u8; 16] = b"0123456789abcdef";
    bytes[6] = bytes[6] & 0x0f | 0x40;
    bytes[8] = bytes[8] & 0x3f | 0x80;
    let mut text = [b'-'; 36];
    for (at, byte) in STARTS.into_iter().zip(bytes) {
        text[at] = HEX[usize::from(byte >> 4)];
        text[at + 1] = HEX[usize::from(byte & 15)];
    }
    HeaderValue::from_bytes(&text).expect("hex digits and hyphens are valid in a header")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_uuid_has_its_version_and_variant() {
        assert_eq!(uuid([0xff; 16]), "ffffffff-ffff-4fff-bfff-ffffffffffff");
        assert_eq!(uuid(std::array::from_fn(|i| i as u8)), "00010203-0405-4607-8809-0a0b0c0d0e0f");
    }
}
