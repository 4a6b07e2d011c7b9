//! The cap on what all of an engine's calls hold of their bodies.

use std::sync::{
    Arc,
    atomic::{AtomicU64, Ordering::Relaxed},
};

use bytes::Bytes;

/// The bytes that may be held at once. Clones share them.
#[derive(Clone)]
pub(crate) struct Memory(Arc<Count>);

struct Count {
    held: AtomicU64,
    limit: u64,
}

/// Some of those bytes. Dropping it gives them back.
pub(crate) struct Share {
    memory: Memory,
    bytes: u64,
}

impl Memory {
    pub(crate) fn new(limit: u64) -> Self {
        Self(Arc::new(Count { held: AtomicU64::new(0), limit }))
    }

    pub(crate) fn held(&self) -> u64 {
        self.0.held.load(Relaxed)
    }

    /// A share of nothing yet.
    pub(crate) fn share(&self) -> Share {
        Share { memory: self.clone(), bytes: 0 }
    }

    /// A share of `bytes`, if there is room.
    pub(crate) fn take(&self, bytes: u64) -> Option<Share> {
        let mut share = self.share();
        share.grow(bytes).then_some(share)
    }
}

impl Share {
    pub(crate) fn bytes(&self) -> u64 {
        self.bytes
    }

    /// Takes `bytes` more, if there is room. It never waits: bodies that each held a part and waited
    /// for more would block one another.
    pub(crate) fn grow(&mut self, bytes: u64) -> bool {
        let Count { held, limit } = &*self.memory.0;
        let more = |held: u64| held.checked_add(bytes).filter(|sum| sum <= limit);
        held.fetch_update(Relaxed, Relaxed, more).map(|_| self.bytes += bytes).is_ok()
    }

    /// Moves all of it into a new share.
    pub(crate) fn split(&mut self) -> Self {
        Self { memory: self.memory.clone(), bytes: std::mem::take(&mut self.bytes) }
    }

    /// `data`, which keeps this share until the last piece of it is dropped.
    pub(crate) fn cover(self, data: Bytes) -> Bytes {
        struct Covered {
            data: Bytes,
            _share: Share,
        }

        impl AsRef<[u8]> for Covered {
            fn as_ref(&self) -> &[u8] {
                &self.data
            }
        }

        Bytes::from_owner(Covered { data, _share: self })
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        self.memory.0.held.fetch_sub(self.bytes, Relaxed);
    }
}
