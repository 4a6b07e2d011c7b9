//! Idempotency keys.

use std::{borrow::Cow, fmt, str::FromStr};

use http::HeaderValue;
use sfv::BareItemFromInput;

/// An idempotency key. It has no `Display`, and `Debug` hides it, so it cannot reach a log by
/// accident.
///
/// ```
/// # use stormless_core::Key;
/// let key: Key = "order-1234".parse()?;
/// assert_eq!(key.expose(), "order-1234");
/// assert_eq!(format!("{key:?}"), "Key(..)");
/// # Ok::<(), stormless_core::InvalidKey>(())
/// ```
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Key(HeaderValue);

impl Key {
    /// The key itself, to store with the operation that it belongs to.
    pub fn expose(&self) -> &str {
        // Every constructor has checked that it is text.
        self.0.to_str().unwrap_or_default()
    }
}

/// The methods of [`Key`] that only the stormless crates may use.
pub trait KeyInternals: Sized {
    /// The key in a caller's header, unchanged. Its length is not checked here.
    fn from_header(value: &HeaderValue) -> Option<Self>;

    /// The key without the quotes of a structured string, if it is one.
    fn bare(&self) -> Cow<'_, str>;

    /// What is inside `line`, if that is a structured string.
    fn unquote(line: &str) -> Option<String>;

    /// The key as a structured string.
    fn quoted(&self) -> HeaderValue;

    /// Quotes `text` as a structured string, even if it already has quotes.
    fn quote(text: &str) -> HeaderValue;

    /// The key as the value of a header, marked as sensitive.
    fn header_value(&self) -> &HeaderValue;
}

impl KeyInternals for Key {
    fn from_header(value: &HeaderValue) -> Option<Self> {
        (value.to_str().is_ok() && !crate::http::wire::is_blank(value)).then(|| {
            let mut value = value.clone();
            value.set_sensitive(true);
            Self(value)
        })
    }

    fn bare(&self) -> Cow<'_, str> {
        let text = self.expose().trim();
        Self::unquote(text).map_or(text.into(), Into::into)
    }

    fn unquote(line: &str) -> Option<String> {
        let mut inner = None;
        let visitor = |item: BareItemFromInput<'_>| {
            inner = item.as_string().map(|text| text.as_str().to_owned());
            sfv::visitor::Ignored
        };
        let quoted = Some(line).filter(|line| line.starts_with('"'))?;
        sfv::Parser::new(quoted).parse_item_with_visitor(visitor).ok()?;
        inner
    }

    fn quoted(&self) -> HeaderValue {
        Self::quote(&self.bare())
    }

    fn quote(text: &str) -> HeaderValue {
        let escaped = text.replace('\\', "\\\\").replace('"', "\\\"");
        let mut value = HeaderValue::try_from(format!("\"{escaped}\""))
            .unwrap_or(HeaderValue::from_static("\"\""));
        value.set_sensitive(true);
        value
    }

    fn header_value(&self) -> &HeaderValue {
        &self.0
    }
}

impl FromStr for Key {
    type Err = InvalidKey;

    /// Takes any key that a request can carry, so that the key in a report always parses back.
    /// Whether it is too long, or may have spaces, is up to the server and the contract.
    fn from_str(text: &str) -> Result<Self, InvalidKey> {
        HeaderValue::from_str(text).ok().as_ref().and_then(Self::from_header).ok_or(InvalidKey(()))
    }
}

impl fmt::Debug for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Key(..)")
    }
}

/// The text is blank, or is not printable ASCII.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct InvalidKey(());

impl fmt::Display for InvalidKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a key is printable ASCII text, and is not blank")
    }
}

impl std::error::Error for InvalidKey {}
