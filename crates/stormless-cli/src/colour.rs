//! Whether reports are coloured.

use std::{env, io, io::IsTerminal};

/// Whether stdout is a terminal that can show colour, and `NO_COLOR` is not set.
pub fn on_stdout() -> bool {
    io::stdout().is_terminal()
        && env::var_os("NO_COLOR").is_none_or(|value| value.is_empty())
        && env::var_os("TERM").is_none_or(|term| term != "dumb")
}
