//! Output files that are written completely or not at all.

use std::{
    fs,
    fs::File,
    io,
    io::{Seek, Write},
    path::{Path, PathBuf},
};

use tempfile::NamedTempFile;

use crate::exit::Usage;

/// An output file that is written to a temporary file first, and appears under its name only on
/// [`commit`](Self::commit). If it is dropped before that, any old file stays as it was.
pub struct OutputFile {
    temp: NamedTempFile,
    target: Target,
}

enum Target {
    File(PathBuf),
    /// A device or a pipe, which a rename would replace. The temporary file is copied to it.
    Stream(Box<dyn Write + Send>),
}

impl OutputFile {
    /// Makes sure that `path`, which `flag` named, can be written. `-` is standard output.
    pub fn open(flag: &str, path: &Path) -> Result<Self, Usage> {
        Self::try_open(path).map_err(|error| {
            // The error's own text names the temporary file, which would confuse the user.
            let why = match error.kind() {
                io::ErrorKind::NotFound => "its folder does not exist".to_owned(),
                kind => kind.to_string(),
            };
            Usage::of(flag, format_args!("cannot write {}: {why}", path.display()))
        })
    }

    fn try_open(path: &Path) -> io::Result<Self> {
        let stream =
            |stream| Ok(Self { temp: NamedTempFile::new()?, target: Target::Stream(stream) });
        let existing = fs::metadata(path).ok();
        if path.as_os_str() == "-" {
            return stream(Box::new(io::stdout()));
        }
        let is_descriptor = ["/dev/stdout", "/dev/stderr", "/dev/fd", "/proc"]
            .iter()
            .any(|special| path.starts_with(special));
        if is_descriptor || existing.as_ref().is_some_and(|metadata| !metadata.is_file()) {
            return stream(Box::new(File::options().append(true).open(path)?));
        }
        if path.file_name().is_none() || path.as_os_str().as_encoded_bytes().ends_with(b"/") {
            return Err(io::ErrorKind::IsADirectory.into());
        }
        // Resolve symbolic links, so that the rename replaces the link's target and not the link.
        let path = fs::canonicalize(path).or_else(|_| std::path::absolute(path))?;
        let temp = tempfile::Builder::new()
            .prefix(".stormless-")
            .make_in(path.parent().unwrap_or(&path), |name| {
                File::options().read(true).write(true).create_new(true).open(name)
            })?;
        if let Some(metadata) = existing {
            temp.as_file().set_permissions(metadata.permissions())?;
        }
        Ok(Self { temp, target: Target::File(path) })
    }

    /// Empties the temporary file, and returns a handle to write it with.
    pub fn restart(&self) -> io::Result<File> {
        let mut file = self.temp.as_file().try_clone()?;
        file.set_len(0)?;
        file.rewind()?;
        Ok(file)
    }

    /// Moves what has been written into place.
    pub fn commit(mut self) -> io::Result<()> {
        match self.target {
            Target::File(path) => {
                self.temp.as_file().sync_all()?;
                self.temp.persist(path)?;
                Ok(())
            }
            Target::Stream(mut stream) => {
                self.temp.rewind()?;
                io::copy(&mut self.temp, &mut stream)?;
                stream.flush()
            }
        }
    }
}
