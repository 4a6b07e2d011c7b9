//! Reads `stormless.toml`.

mod diagnose;
#[cfg(feature = "schema")]
mod json_schema;
mod schema;
mod spanned;
pub mod values;

use std::path::Path;

pub use diagnose::{mask_url, nearest};
#[cfg(feature = "schema")]
pub use json_schema::json_schema;
pub use spanned::{Clash, Node, SpannedConfig};

pub use crate::config::error::Excerpt;
use crate::{Config, ConfigError, routing::Routes};

/// Larger than any inventory, and small enough to refuse a wrong file quickly.
pub const MAX_BYTES: u64 = 16 << 20;

impl Config {
    /// Reads the text of a `stormless.toml`.
    ///
    /// ```
    /// # use stormless_core::Config;
    /// let error = Config::from_toml("[policy]\ndeadline = 5").unwrap_err();
    /// assert_eq!(error.line(), Some(2));
    /// ```
    ///
    /// # Errors
    ///
    /// The first thing that is wrong with it: bad TOML, an unknown key, a bad value, or endpoints
    /// that clash.
    pub fn from_toml(text: &str) -> Result<Self, ConfigError> {
        parse(text, Path::new("stormless.toml"))
    }
}

/// Reads the bytes of the file at `path`: UTF-8, or UTF-16 with a byte order mark. Relative paths
/// in it count from the file's folder.
///
/// # Errors
///
/// As [`Config::from_toml`], or if the bytes are not text.
pub fn from_bytes(bytes: &[u8], path: &Path) -> Result<Config, ConfigError> {
    parse(&decode(bytes, path)?, path)
}

fn decode(bytes: &[u8], path: &Path) -> Result<String, ConfigError> {
    let refuse = |problem| ConfigError::new(format!("{}: {problem}", path.display()));
    if bytes.len() as u64 > MAX_BYTES {
        return Err(refuse("larger than 16 MiB, which is the limit for a configuration"));
    }
    let utf16 = |bytes: &[u8], unit: fn([u8; 2]) -> u16| {
        let (pairs, odd) = bytes.as_chunks();
        char::decode_utf16(pairs.iter().copied().map(unit))
            .collect::<Result<String, _>>()
            .ok()
            .filter(|_| odd.is_empty())
    };
    let text = match bytes {
        [0xff, 0xfe, rest @ ..] => utf16(rest, u16::from_le_bytes),
        [0xfe, 0xff, rest @ ..] => utf16(rest, u16::from_be_bytes),
        _ => String::from_utf8(bytes.to_vec()).ok(),
    };
    text.ok_or_else(|| refuse("not UTF-8 text; save it as UTF-8"))
}

/// The error for a file that could not be read at all.
pub fn unreadable(path: &Path, error: &std::io::Error) -> ConfigError {
    ConfigError::new(format!("cannot read {}: {error}", path.display()))
}

fn read_tables(text: &str, path: &Path) -> Result<Config, ConfigError> {
    let file =
        toml::from_str::<schema::File>(text).map_err(|error| diagnose::reword(&error, text))?;
    file.into_config(path.parent().unwrap_or(Path::new("")))
}

fn parse(text: &str, path: &Path) -> Result<Config, ConfigError> {
    let text = text.trim_start_matches('\u{feff}');
    read_tables(text, path)
        .and_then(|config| Routes::new(&config).map(|_| config))
        .map_err(|error| diagnose::locate(error, text, path))
}
