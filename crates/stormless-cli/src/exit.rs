//! Exit codes, and the error for bad usage.

use std::{fmt, io};

use stormless_core::config::file::mask_url;

pub const HELP: &str = "\
Exit codes:
  0  success
  1  any other status, or a call that failed and changed nothing
  2  bad usage or configuration; nothing was sent
  3  unknown: a write may have happened";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Exit {
    Success = 0,
    Failure = 1,
    Usage = 2,
    Unknown = 3,
}

impl Exit {
    /// The exit code of a command whose only job is to print. A closed pipe, as with `| head`, is
    /// not a failure.
    pub fn after_output(written: io::Result<()>) -> Self {
        match written {
            Err(error) if error.kind() != io::ErrorKind::BrokenPipe => {
                crate::log::say(format_args!("error: cannot write the output: {error}"));
                Self::Failure
            }
            _ => Self::Success,
        }
    }
}

/// Bad usage or configuration, found before anything was sent. The message holds no secret.
#[derive(Debug)]
pub struct Usage(String);

impl Usage {
    pub fn new(message: impl Into<String>) -> Self {
        Self(message.into())
    }

    /// A problem with what `flag` was given.
    pub fn of(flag: &str, problem: impl fmt::Display) -> Self {
        Self(format!("{flag}: {problem}"))
    }
}

impl<E: std::error::Error> From<E> for Usage {
    fn from(error: E) -> Self {
        Self(error.to_string())
    }
}

impl fmt::Display for Usage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // Mask every URL. One that was given by mistake as a file's name is quoted in that file's
        // error, with its credentials.
        let mut words = self.0.split_inclusive([' ', '\n']);
        words.try_for_each(|word| {
            let (text, space) = word.split_at(word.trim_end().len());
            if text.contains("://") {
                write!(f, "{}{space}", mask_url(text))
            } else {
                f.write_str(word)
            }
        })
    }
}
