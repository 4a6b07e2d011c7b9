//! Turns the bytes of a user's text file into a string.

use std::{borrow::Cow, fmt};

/// The bytes are neither UTF-8, nor UTF-16 with a byte order mark.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct NotText {
    /// The first line that has an invalid character, counted from 1.
    pub line: usize,
}

impl fmt::Display for NotText {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("not UTF-8 text; save it as UTF-8")
    }
}

impl std::error::Error for NotText {}

/// Decodes a text file. It is UTF-8 unless a byte order mark says that it is UTF-16. The mark is
/// not part of the result.
///
/// # Errors
///
/// If the bytes are not valid in that encoding.
pub fn decode_text(bytes: &[u8]) -> Result<Cow<'_, str>, NotText> {
    let (text, _encoding, had_errors) = encoding_rs::UTF_8.decode(bytes);
    if had_errors {
        let valid = text.split(char::REPLACEMENT_CHARACTER).next().unwrap_or_default();
        return Err(NotText { line: valid.matches('\n').count() + 1 });
    }
    Ok(text)
}
