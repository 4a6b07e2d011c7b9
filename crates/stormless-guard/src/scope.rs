//! Decides who owns a key.
//!
//! A key belongs to a caller, so that nobody gets another's response by guessing a key. The guard
//! takes a function from a request's head to its [`Scope`]; a keyed request for which it has none
//! gets a 400.
//!
//! ```
//! use stormless_guard::scope::Scope;
//!
//! /// What your authentication layer puts on each request.
//! #[derive(Clone)]
//! struct Account(u64);
//!
//! fn by_account(head: &http::request::Parts) -> Option<Scope> {
//!     head.extensions.get::<Account>().map(|account| Scope::identity(account.0.to_string()))
//! }
//! ```

use std::fmt;

use http::{HeaderName, header::COOKIE, request::Parts};
use stormless_core::Key;

use crate::{
    hash::{Fields, hex},
    store::KeyId,
};

/// The caller that a key belongs to. Only hashes of it are stored.
#[derive(Clone)]
pub struct Scope(Kind);

#[derive(Clone)]
enum Kind {
    Identity(Vec<u8>),
    Credentials(Vec<u8>),
}

impl Scope {
    /// A stable identity, such as an account's id. Each identity has keys of its own, and a retry
    /// with a refreshed token still replays. Prefer this.
    pub fn identity(id: impl AsRef<[u8]>) -> Self {
        Self(Kind::Identity(id.as_ref().to_vec()))
    }

    /// For where the identity is not known. All such callers draw on one set of keys, and a key is
    /// bound to the credentials that first used it. Other credentials get a 422, which is neither
    /// a leak nor a second run.
    pub fn credentials(credentials: impl AsRef<[u8]>) -> Self {
        Self(Kind::Credentials(credentials.as_ref().to_vec()))
    }

    /// No credentials at all. Any anonymous caller who knows a key and its request gets the response.
    pub fn anonymous() -> Self {
        Self::credentials([])
    }

    /// Where the record of `key` is stored.
    pub fn id_of(&self, key: &Key) -> KeyId {
        let fields = Fields::new("stormless id 1").and(key.expose());
        KeyId::from_bytes(match &self.0 {
            Kind::Identity(id) => fields.and(id).finish(),
            Kind::Credentials(_) => fields.finish(),
        })
    }

    /// What a later request must match. The key, which is not stored, salts it.
    pub(crate) fn binding(&self, key: &Key) -> Option<String> {
        let Kind::Credentials(credentials) = &self.0 else { return None };
        Some(hex(&Fields::new("stormless binding 1").and(key.expose()).and(credentials).finish()))
    }
}

impl fmt::Debug for Scope {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Scope(..)")
    }
}

/// Takes the [identity](Scope::identity) from a header, which a trusted gateway must set and must
/// never pass on from a caller. A request with two such lines has no scope.
pub fn header(name: HeaderName) -> impl Fn(&Parts) -> Option<Scope> + Clone + Send + Sync {
    move |head| {
        let mut lines = head.headers.get_all(&name).iter();
        let id = lines.next()?.as_bytes().trim_ascii();
        (!id.is_empty() && lines.next().is_none()).then(|| Scope::identity(id))
    }
}

/// Takes the [credentials](Scope::credentials) from these headers. A request with none of them has
/// no scope.
pub fn credentials(
    names: impl IntoIterator<Item = HeaderName>,
) -> impl Fn(&Parts) -> Option<Scope> + Clone + Send + Sync {
    from_headers(names.into_iter().collect(), None)
}

/// As [`credentials`], but of all a request's cookies only the one called `cookie` counts. A retry
/// then still replays after some other cookie has changed.
pub fn credentials_with_cookie(
    names: impl IntoIterator<Item = HeaderName>,
    cookie: impl Into<String>,
) -> impl Fn(&Parts) -> Option<Scope> + Clone + Send + Sync {
    from_headers(names.into_iter().chain([COOKIE]).collect(), Some(cookie.into() + "="))
}

/// `cookie_start` is the name and the `=` of the only cookie that counts.
fn from_headers(
    mut names: Vec<HeaderName>,
    cookie_start: Option<String>,
) -> impl Fn(&Parts) -> Option<Scope> + Clone + Send + Sync {
    names.sort_by(|a, b| a.as_str().cmp(b.as_str()));
    names.dedup();
    move |head| {
        let mut found = Vec::new();
        for name in &names {
            let mut lines: Vec<_> = head
                .headers
                .get_all(name)
                .iter()
                .map(|line| line.as_bytes().trim_ascii())
                .filter(|line| !line.is_empty())
                .collect();
            if name == COOKIE
                && let Some(start) = &cookie_start
            {
                let cookies = lines.into_iter().flat_map(|line| line.split(|byte| *byte == b';'));
                lines = cookies
                    .map(<[u8]>::trim_ascii)
                    .filter(|cookie| cookie.starts_with(start.as_bytes()))
                    .collect();
            }
            if !lines.is_empty() {
                // HTTP/2 may split a cookie that HTTP/1.1 sends in one line.
                found.extend(
                    [name.as_str().as_bytes(), b":", &lines.join(&b"; "[..]), b"\n"].concat(),
                );
            }
        }
        (!found.is_empty()).then(|| Scope::credentials(found))
    }
}
