//! Puts the fields of a query or a form in one order.

use percent_encoding::percent_decode;

/// A text with more fields than this must match byte for byte.
const MAX_FIELDS: usize = 10_000;

/// `text` with its fields sorted by name, unless that changes nothing. Fields that some server could
/// read as one keep their order, since that is the order of a list.
pub(super) fn sorted(text: &[u8]) -> Option<Vec<u8>> {
    memchr::memchr(b'&', text)?;
    // curl labels any body as a form, even JSON or XML. Some servers also split fields at `;`.
    if text.iter().any(|byte| !byte.is_ascii_graphic() || b"\"{<;".contains(byte)) {
        return None;
    }
    let fields = text.split(|byte| *byte == b'&').take(MAX_FIELDS + 1);
    let mut fields: Vec<_> = fields.map(|field| (name(field), field)).collect();
    if fields.len() > MAX_FIELDS {
        return None;
    }
    if fields.is_sorted_by_key(|(name, _)| name) {
        return None;
    }
    fields.sort_by(|(first, _), (second, _)| first.cmp(second));
    Some(fields.into_iter().map(|(_, field)| field).collect::<Vec<_>>().join(&b'&'))
}

/// The variable that a field may belong to. ASP.NET ignores letter case. PHP drops leading spaces,
/// reads other spaces and dots as underscores, and keeps `a[x]` and `a[y]` in the order sent.
fn name(field: &[u8]) -> Vec<u8> {
    let written = field.split(|byte| *byte == b'=').next().unwrap_or_default();
    let folded = |byte: u8| if b"+ .".contains(&byte) { b'_' } else { byte.to_ascii_lowercase() };
    let variable = percent_decode(written).take_while(|byte| *byte != b'[');
    variable.map(folded).skip_while(|byte| *byte == b'_').collect()
}
