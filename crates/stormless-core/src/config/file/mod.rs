//! Reads `stormless.toml`.

mod diagnose;
#[cfg(feature = "schema")]
mod json_schema;
mod schema;
mod spanned;
mod text;
pub mod values;

use std::{borrow::Cow, path::Path};

pub use diagnose::{mask_url, nearest};
#[cfg(feature = "schema")]
pub use json_schema::json_schema;
pub use spanned::{Clash, Node, SpannedConfig};
pub use text::{NotText, decode_text};

pub use crate::config::error::Excerpt;
use crate::{Config, ConfigError, routing::Routes};

/// Larger than any real configuration, and small enough to reject a wrong file quickly.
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
        // `fs::read_to_string` and `include_str!` keep a file's byte order mark.
        parse(text.trim_start_matches('\u{feff}'), Path::new("stormless.toml"))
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

fn decode<'a>(bytes: &'a [u8], path: &Path) -> Result<Cow<'a, str>, ConfigError> {
    let file = path.display();
    if bytes.len() as u64 > MAX_BYTES {
        let message = format!("{file}: larger than 16 MiB, which is the limit for a configuration");
        return Err(ConfigError::new(message));
    }
    decode_text(bytes).map_err(|error| ConfigError::new(format!("{file}: {error}")))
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
    read_tables(text, path)
        .and_then(|config| Routes::new(&config).map(|_| config))
        .map_err(|error| diagnose::locate(error, text, path))
}
