//! Reads the key of a request.

use http::{HeaderMap, HeaderName};
use stormless_core::{__private::KeyInternals, Key};

/// The request has two keys, or one that is not 1 to 255 visible ASCII characters.
#[derive(Debug, PartialEq)]
pub(crate) struct Malformed;

/// The key in header `name`, without its quotes if it has them.
pub(crate) fn read(headers: &HeaderMap, name: &HeaderName) -> Result<Option<Key>, Malformed> {
    let mut lines = headers.get_all(name).iter();
    let line = match (lines.next(), lines.next()) {
        (None, _) => return Ok(None),
        (Some(line), None) => line.to_str().map_err(|_| Malformed)?.trim(),
        (Some(_), Some(_)) => return Err(Malformed),
    };
    parse(line).map(Some)
}

/// The key in its quoted or its bare form.
fn parse(line: &str) -> Result<Key, Malformed> {
    if !line.starts_with('"') {
        return of_text(line);
    }
    // Ignoring a key that does not parse would silently take the protection away.
    of_text(&Key::unquote(line).ok_or(Malformed)?)
}

/// The key that is exactly `text`.
pub(crate) fn of_text(text: &str) -> Result<Key, Malformed> {
    if text.len() > 255 || !text.bytes().all(|byte| byte.is_ascii_graphic()) {
        return Err(Malformed);
    }
    text.parse().map_err(|_| Malformed)
}

#[cfg(test)]
mod tests {
    use stormless_core::http::wire::IDEMPOTENCY_KEY;

    use super::*;

    fn key(lines: &[&[u8]]) -> Result<String, Malformed> {
        let headers =
            lines.iter().map(|line| (IDEMPOTENCY_KEY, (*line).try_into().unwrap())).collect();
        Ok(read(&headers, &IDEMPOTENCY_KEY)?.unwrap().expose().to_owned())
    }

    #[test]
    fn the_quoted_and_the_bare_form_are_one_key() {
        for line in [&br#"a"b\c"#[..], br#""a\"b\\c""#, br#""a\"b\\c";v=1"#] {
            assert_eq!(key(&[line]).as_deref(), Ok(r#"a"b\c"#));
        }
        assert!(
            key(&[&[b'k'; 255]]).is_ok()
                && key(&[format!("\"{}\"", "k".repeat(255)).as_bytes()]).is_ok()
        );
    }

    #[test]
    fn anything_else_is_malformed() {
        for line in [
            &b""[..],
            b"\"\"",
            b"a b",
            b"\"a b\"",
            b"\"a",
            b"\"a\\n\"",
            b"\"a\",\"b\"",
            b"a, b",
            b"\xc3\xa9",
            &[b'k'; 256],
        ] {
            assert_eq!(key(&[line]), Err(Malformed), "{line:?}");
        }
        assert_eq!(key(&[b"a", b"a"]), Err(Malformed));
    }
}
