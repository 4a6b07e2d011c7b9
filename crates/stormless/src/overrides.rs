//! Settings for one call.

use std::{
    hash::{BuildHasher, Hash, RandomState},
    sync::LazyLock,
    time::{Duration, Instant, SystemTime},
};

use stormless_core::call::Known;

use crate::{Key, Policy, Safety, StatusCheck};

/// Settings for one call, which win over the configuration. Put them in the request's extensions, or
/// give them to an [`Operation`](crate::Operation).
///
/// ```
/// use stormless::{Overrides, Safety};
///
/// let mut request = http::Request::post("https://orders.example/orders").body(())?;
/// request.extensions_mut().insert(Overrides::new().safety(Safety::Key).key("order-17".parse()?));
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Overrides {
    pub(crate) safety: Option<Safety>,
    pub(crate) key: Option<Key>,
    pub(crate) key_seed: Option<Box<KeySeed>>,
    pub(crate) key_retention: Option<Duration>,
    pub(crate) policy: Option<Box<Policy>>,
    pub(crate) deadline_at: Option<Instant>,
    pub(crate) no_later_than: Option<Instant>,
    pub(crate) first_sent: Option<SystemTime>,
    pub(crate) tenant: Option<u64>,
    pub(crate) status_check: Option<Box<StatusCheck>>,
    pub(crate) look_up: Option<LookUpOnly>,
    pub(crate) known: Option<Known>,
}

/// Marks a call that only looks its write up, and never sends it.
#[derive(Clone, Copy, Debug)]
pub(crate) struct LookUpOnly {
    pub cancels: bool,
}

/// The random bytes from which a call's key is made, if it needs one and has none.
#[derive(Clone)]
pub(crate) struct KeySeed(pub [u8; 32]);

impl std::fmt::Debug for KeySeed {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("KeySeed").finish_non_exhaustive()
    }
}

/// What most calls have.
pub(crate) static NO_OVERRIDES: LazyLock<Overrides> = LazyLock::new(Overrides::new);

impl Overrides {
    /// Overrides nothing.
    pub fn new() -> Self {
        Self::default()
    }

    /// Whether this call may be repeated.
    pub fn safety(self, safety: Safety) -> Self {
        Self { safety: Some(safety), ..self }
    }

    /// The key to send, in place of one in the request or a generated one. A key permits a repeat only
    /// under [`Safety::Key`]: sending one does not make a server honour it.
    pub fn key(self, key: Key) -> Self {
        Self { key: Some(key), ..self }
    }

    /// How long the server remembers the key.
    pub fn key_retention(self, retention: Duration) -> Self {
        Self { key_retention: Some(retention), ..self }
    }

    /// Where this write can be looked up over HTTP, in place of the contract's status check.
    pub fn status_check(self, check: StatusCheck) -> Self {
        Self { status_check: Some(Box::new(check)), ..self }
    }

    /// A layer over the endpoint's policy.
    pub fn policy(self, policy: Policy) -> Self {
        Self { policy: Some(Box::new(policy)), ..self }
    }

    /// When the call must end, in place of the policy's deadline.
    pub fn deadline_at(self, deadline: Instant) -> Self {
        Self { deadline_at: Some(deadline), ..self }
    }

    /// Shortens the deadline to this, and never lengthens it. Use it to pass on the time that
    /// your own caller has left.
    pub fn no_later_than(self, deadline: Instant) -> Self {
        Self { no_later_than: Some(deadline), ..self }
    }

    /// Says whose rate limit the call falls under, where the request's own credentials do not:
    /// in a closure, or if a hook or reqwest's `default_headers` adds them.
    /// Calls of different tenants never share a pause.
    pub fn tenant(self, tenant: impl Hash) -> Self {
        // Only a keyed hash is kept, so the tenant may be a secret.
        static HASHER: LazyLock<RandomState> = LazyLock::new(RandomState::new);
        Self { tenant: Some(HASHER.hash_one(tenant)), ..self }
    }

    /// Resumes a write that ended `unknown`, given its [`Report::first_sent`](crate::Report::first_sent).
    ///
    /// The call starts in doubt, and the key's retention counts from that time. A keyed write must
    /// bring its first key and the same bytes, and the same credentials unless the key's scope is
    /// wider than those. Without protection, it is not sent unless a status check finds it absent.
    pub fn first_sent(self, time: SystemTime) -> Self {
        Self { first_sent: Some(time), ..self }
    }
}
