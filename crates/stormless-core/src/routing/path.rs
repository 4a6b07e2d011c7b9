//! The other ways in which a server may read a path.

use std::borrow::Cow;

use percent_encoding::percent_decode_str;

/// The path as the most lenient server would read it: decoded, in lower case, without `;`
/// parameters, and with empty and dot segments resolved.
pub fn loosen(path: &str) -> Cow<'_, str> {
    if is_plain(path) { path.into() } else { resolve(path).0.into() }
}

/// How servers that are lenient in only some ways would read the path, where that can differ from
/// [`loosen`]: an encoded slash, or also a dot segment or a `;`, is to them part of a name.
pub fn half_loosened(path: &str) -> Vec<String> {
    if !(path.contains(['%', ';', '\\']) || path.contains("/.")) {
        return Vec::new();
    }
    let kept = with_slashes_kept(path);
    let literal = percent_decode_str(&kept).decode_utf8_lossy().to_ascii_lowercase();
    let names: Vec<_> = literal.split('/').filter(|name| !name.is_empty()).collect();
    vec![resolve(&kept).0, format!("/{}", names.join("/"))]
}

/// Whether some server would follow the path's `..` segments above its start.
pub fn climbs_out(path: &str) -> bool {
    // An encoded slash may or may not part segments, and `..` climbs further where it does not.
    !is_plain(path) && (resolve(path).1 || resolve(&with_slashes_kept(path)).1)
}

fn with_slashes_kept(path: &str) -> String {
    path.to_ascii_lowercase().replace("%2f", "_").replace("%5c", "_").replace('\\', "_")
}

/// What follows `base` in `path`, if `base` is whole segments of it.
#[inline]
pub fn below<'a>(path: &'a str, base: &str) -> Option<&'a str> {
    match path.strip_prefix(base)? {
        "" => Some("/"),
        rest => rest.starts_with('/').then_some(rest),
    }
}

/// Whether every server reads the path as it is.
pub(crate) fn is_plain(path: &str) -> bool {
    let mut previous = 0;
    let ordinary = path.bytes().all(|byte| {
        let odd_segment = previous == b'/' && matches!(byte, b'/' | b'.');
        previous = byte;
        !(odd_segment || byte.is_ascii_uppercase() || matches!(byte, b'%' | b';' | b'\\'))
    });
    ordinary && path.starts_with('/') && (previous != b'/' || path.len() == 1)
}

/// The loosened path, and whether it climbed out.
fn resolve(path: &str) -> (String, bool) {
    let decoded = percent_decode_str(path).decode_utf8_lossy().to_ascii_lowercase();
    let mut kept = Vec::new();
    let mut climbed_out = false;
    for segment in decoded.split(['/', '\\']) {
        match segment.split(';').next().unwrap_or_default() {
            "" | "." => {}
            ".." => climbed_out |= kept.pop().is_none(),
            name => kept.push(name),
        }
    }
    (format!("/{}", kept.join("/")), climbed_out)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn other_spellings_loosen_to_one() {
        for path in ["/a/b", "/a/b/", "//a//b", "/A/%62", "/a/./x/../b", "/a%2Fb", "/a;v=1/b"] {
            assert_eq!(loosen(path), "/a/b", "{path}");
        }
        assert_eq!(loosen("/"), "/");
    }

    #[test]
    fn climbing_is_seen_in_any_spelling() {
        for path in
            ["/..", "/a/../../b", "/%2e%2E/b", "/..%2fb", "/..;/b", "/..\\b", "/a%2Fb/../.."]
        {
            assert!(climbs_out(path), "{path}");
        }
        for path in ["/a/../b", "/..a", "/.well-known/x", "/a..b"] {
            assert!(!climbs_out(path), "{path}");
        }
    }
}
