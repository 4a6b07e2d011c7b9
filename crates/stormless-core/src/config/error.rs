//! The error for a configuration that cannot be used.

use std::{fmt, ops::Range};

/// A configuration cannot be used. The message says what is wrong and how to fix it. For a file it
/// also shows the line, with anything that could be a secret masked.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ConfigError {
    pub(crate) message: String,
    /// The byte range of the mistake in the file, until it is turned into an `excerpt`.
    pub(crate) span: Option<Range<usize>>,
    pub(crate) excerpt: Option<Box<Excerpt>>,
}

/// One line of a file with a part of it underlined, as a compiler shows it.
///
/// `column` refers to the real line. `text` is a copy that is masked and may be shortened, so the
/// two are kept apart.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Excerpt {
    /// The file's name.
    pub file: String,
    /// The line's number, from 1.
    pub line: usize,
    /// Where the underline starts in the line, in characters from 1.
    pub column: usize,
    pub(crate) text: String,
    /// The part of `text` to underline, in characters from 0.
    pub(crate) columns: Range<usize>,
}

impl ConfigError {
    pub(crate) fn new(message: impl Into<String>) -> Self {
        Self { message: message.into(), span: None, excerpt: None }
    }

    pub(crate) fn at(self, span: Option<Range<usize>>) -> Self {
        Self { span, ..self }
    }

    /// The line of the file that has the mistake, counted from 1.
    pub fn line(&self) -> Option<usize> {
        self.excerpt.as_ref().map(|excerpt| excerpt.line)
    }
}

impl fmt::Display for ConfigError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)?;
        if let Some(excerpt) = &self.excerpt {
            write!(f, "\n{excerpt}")?;
        }
        Ok(())
    }
}

impl fmt::Display for Excerpt {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { file, line, column, text, columns } = self;
        let margin = " ".repeat(line.to_string().len());
        let (indent, carets) = (" ".repeat(columns.start), "^".repeat(columns.len().max(1)));
        write!(
            f,
            "{margin}--> {file}:{line}:{column}\n{line} | {text}\n{margin} | {indent}{carets}"
        )
    }
}

impl std::error::Error for ConfigError {}

/// Finds the choice that `text` names, in any letter case and with `_` for `-`.
pub(crate) fn one_of<T: Copy>(
    text: &str,
    choices: &[T],
    name: impl Fn(T) -> &'static str,
) -> Result<T, ConfigError> {
    let text = text.trim().to_ascii_lowercase().replace('_', "-");
    choices.iter().copied().find(|choice| name(*choice) == text).ok_or_else(|| {
        let names: Vec<_> = choices.iter().map(|choice| format!("\"{}\"", name(*choice))).collect();
        ConfigError::new(format!("expected one of {}", names.join(", ")))
    })
}
