//! Reads `stormless.toml` from disk.

use std::{fs::File, io::Read, path::Path};

use stormless_core::config::file;

use crate::{Config, ConfigError};

/// Reads a `stormless.toml`.
///
/// ```no_run
/// let engine = stormless::Engine::new(stormless::read_config("stormless.toml")?)?;
/// # Ok::<(), stormless::ConfigError>(())
/// ```
///
/// # Errors
///
/// If the file cannot be read, or with the first thing that is wrong in it.
pub fn read_config(path: impl AsRef<Path>) -> Result<Config, ConfigError> {
    let (path, mut bytes) = (path.as_ref(), Vec::new());
    File::open(path)
        .and_then(|opened| opened.take(file::MAX_BYTES + 1).read_to_end(&mut bytes))
        .map_err(|error| file::unreadable(path, &error))?;
    file::from_bytes(&bytes, path)
}
