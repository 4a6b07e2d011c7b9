//! Tables, charts and HTML pages for the reports of `check`, `drill` and `simulate`.
//!
//! **This crate is internal.** It may change in any release.
//!
//! Every function here escapes the text that it is given, so that untrusted text cannot add markup
//! to a page or send control characters to a terminal. A page has no script and loads nothing.

mod chart;
mod page;
mod svg;
mod table;
mod text;
mod timeline;

pub use chart::{Chart, Line, Panel};
pub use page::Page;
pub use table::{Align, Cell, Table};
pub use text::{Tone, duration, is_unprintable, plural, printable, thousands, wrap};
pub use timeline::{Timeline, TimelineRow};
