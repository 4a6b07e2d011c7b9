//! Puts the fields of a query or a form in one order.

use percent_encoding::percent_decode;

/// A text with more fields than this must match byte for byte.
const MAX_FIELDS: usize = 10_000;

/// `text` with its fields sorted by name, unless that changes nothing. Fields that some server could
/// read as one keep their order, since that is the order of a list.
pub(super) fn sorted(text: &[u8]) -> Option<Vec<u8>> {
    memchr::memchr(b'&', text)?;
    let fields = text.split(|byte| *byte == b'&').take(MAX_FIELDS + 1);
    let mut fields: Vec<_> = fields.map(|field| (name(field), field)).collect();
    if fields.len() > MAX_FIELDS {
        return None;
    }
    // In `a[][x]=1&a[][y]=2&a[][x]=3`, the order of different names says where an item ends.
    if fields.iter().any(|(name, _)| name.windows(2).any(|pair| pair == b"[]")) {
        for (name, _) in &mut fields {
            name.truncate(memchr::memchr(b'[', name).unwrap_or(name.len()));
        }
    }
    if fields.is_sorted_by_key(|(name, _)| name) {
        return None;
    }
    fields.sort_by(|(first, _), (second, _)| first.cmp(second));
    Some(fields.into_iter().map(|(_, field)| field).collect::<Vec<_>>().join(&b'&'))
}

/// ASP.NET ignores a name's letter case, and PHP reads a space or a dot as an underscore.
fn name(field: &[u8]) -> Vec<u8> {
    let written = field.split(|byte| *byte == b'=').next().unwrap_or_default();
    let folded = |byte: u8| if b"+ .".contains(&byte) { b'_' } else { byte.to_ascii_lowercase() };
    percent_decode(written).map(folded).collect()
}
