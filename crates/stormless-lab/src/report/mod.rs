//! Tables, charts and pages.
//!
//! Everything here takes plain text and keeps it text: no markup reaches a page, and no control
//! character a terminal. A page has no script, and loads nothing.

mod chart;
mod page;
mod svg;
mod table;
mod text;
mod timeline;

pub use chart::{Chart, Line, Panel};
pub use page::Page;
pub use table::{Align, Cell, Table};
pub use text::{Tone, duration, printable, thousands, wrap};
pub use timeline::{Lane, Timeline};
