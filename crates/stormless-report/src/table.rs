//! One table, for a terminal or a page.

use std::fmt;

use unicode_width::UnicodeWidthStr;

use super::text::{Escaped, Tone, printable, wrap};

/// The columns that a row's notes fill on a terminal, with their indent.
const NOTE_WIDTH: usize = 96;
const NOTE_INDENT: &str = "    ";

/// How a column is aligned.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Align {
    /// For words.
    Left,
    /// For numbers.
    Right,
}

/// One value in a table. Any string converts to a cell with no colour.
#[derive(Clone, Debug, Default)]
pub struct Cell {
    text: String,
    tone: Tone,
}

impl Cell {
    /// A value with a colour.
    pub fn new(text: impl Into<String>, tone: Tone) -> Self {
        Self { text: text.into(), tone }
    }
}

impl<T: Into<String>> From<T> for Cell {
    fn from(text: T) -> Self {
        Self::new(text, Tone::Plain)
    }
}

/// Rows under named columns.
#[derive(Clone, Debug)]
pub struct Table {
    aligns: Vec<Align>,
    head: Row,
    rows: Vec<Row>,
}

#[derive(Clone, Debug)]
struct Row {
    cells: Vec<Cell>,
    notes: Vec<String>,
}

impl Table {
    /// A table with no rows yet.
    pub fn new<'a>(columns: impl IntoIterator<Item = (&'a str, Align)>) -> Self {
        let (cells, aligns) =
            columns.into_iter().map(|(name, align)| (Cell::new(name, Tone::Muted), align)).unzip();
        Self { aligns, head: Row { cells, notes: Vec::new() }, rows: Vec::new() }
    }

    /// Adds a row. Cells that it lacks are empty.
    pub fn row(&mut self, cells: impl IntoIterator<Item = impl Into<Cell>>) -> &mut Self {
        let cells = cells.into_iter().map(Into::into).chain(std::iter::repeat(Cell::default()));
        self.rows.push(Row { cells: cells.take(self.aligns.len()).collect(), notes: Vec::new() });
        self
    }

    /// Adds a sentence or two under the last row, across all the columns.
    pub fn note(&mut self, text: impl Into<String>) -> &mut Self {
        self.rows.last_mut().unwrap_or(&mut self.head).notes.push(text.into());
        self
    }

    /// The table as lines for a terminal.
    pub fn to_text(&self, colour: bool) -> String {
        let rows = || std::iter::once(&self.head).chain(&self.rows);
        let width = |cell: &Cell| printable(&cell.text).width();
        let widths: Vec<_> = (0..self.aligns.len())
            .map(|column| rows().map(|row| width(&row.cells[column])).max().unwrap_or(0))
            .collect();
        let mut text = String::new();
        for row in rows() {
            let mut line = String::new();
            for ((cell, align), room) in row.cells.iter().zip(&self.aligns).zip(&widths) {
                let (shown, fill) =
                    (cell.tone.paint(&cell.text, colour), " ".repeat(room - width(cell)));
                match align {
                    Align::Left => line.extend([&shown, &fill, "  "]),
                    Align::Right => line.extend([&fill, &shown, "  "]),
                }
            }
            text.extend([line.trim_end(), "\n"]);
            for line in row.notes.iter().flat_map(|note| wrap(note, NOTE_WIDTH - NOTE_INDENT.len()))
            {
                text.extend([NOTE_INDENT, &line, "\n"]);
            }
        }
        text
    }

    pub(super) fn write_html(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("<div class=\"wide\"><table><thead>\n")?;
        self.write_row(f, &self.head, "th")?;
        f.write_str("</thead>\n")?;
        for row in &self.rows {
            f.write_str("<tbody>")?;
            self.write_row(f, row, "td")?;
            f.write_str("</tbody>\n")?;
        }
        f.write_str("</table></div>")
    }

    fn write_row(&self, f: &mut fmt::Formatter<'_>, row: &Row, tag: &str) -> fmt::Result {
        f.write_str("<tr>")?;
        for (cell, align) in row.cells.iter().zip(&self.aligns) {
            let side = if *align == Align::Right { " right" } else { "" };
            let (tone, text) = (cell.tone.class(), Escaped(&cell.text));
            write!(f, "<{tag} class=\"{tone}{side}\">{text}</{tag}>")?;
        }
        f.write_str("</tr>")?;
        row.notes.iter().try_for_each(|note| {
            let (span, note) = (self.aligns.len(), Escaped(note));
            write!(f, "<tr><td class=\"note\" colspan=\"{span}\">{note}</td></tr>")
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn table() -> Table {
        let mut table = Table::new([("name", Align::Left), ("n", Align::Right), ("", Align::Left)]);
        table.row([Cell::new("注文", Tone::Bad), "100".into()]).note("Add jitter.");
        table.row(["a\x1bb", "2", "ok"]);
        table
    }

    #[test]
    fn columns_line_up_by_what_is_shown() {
        let lines = ["name        n", "注文      100", "    Add jitter.", r"a\u{1b}b    2  ok", ""];
        assert_eq!(table().to_text(false), lines.join("\n"));
    }

    #[test]
    fn colour_moves_nothing() {
        let coloured = table().to_text(true);
        assert!(coloured.contains("\x1b[31m注文\x1b[0m      100\n"), "{coloured:?}");
    }
}
