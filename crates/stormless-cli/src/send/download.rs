//! The file of `-o`. The transport writes it during an attempt, and the output commits it.

use std::{
    fs::File,
    io,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
};

use crate::output_file::OutputFile;

/// A shared handle to the file of `-o`. Each attempt writes the file again from its start.
#[derive(Clone)]
pub struct Download(Arc<Mutex<Option<OutputFile>>>);

/// A response extension which says that the body has already been written to the [`Download`].
#[derive(Clone)]
pub struct Downloaded;

impl Download {
    pub fn new(file: OutputFile) -> Self {
        Self(Arc::new(Mutex::new(Some(file))))
    }

    /// Discards what an earlier attempt wrote, and returns a handle to write with.
    pub fn restart(&self) -> io::Result<File> {
        self.file().as_ref().ok_or(io::ErrorKind::NotFound)?.restart()
    }

    /// Moves the file into place. Nothing can be written after this.
    pub fn commit(&self) -> io::Result<()> {
        self.file().take().ok_or(io::ErrorKind::NotFound)?.commit()
    }

    fn file(&self) -> MutexGuard<'_, Option<OutputFile>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
