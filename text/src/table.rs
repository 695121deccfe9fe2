//! Aligned columns of text.

use std::fmt;

use comfy_table::CellAlignment;
use comfy_table::presets::NOTHING;

pub struct Column<'a> {
    heading: &'a str,
    alignment: CellAlignment,
}

/// A left-aligned column.
pub fn left(heading: &str) -> Column<'_> {
    Column { heading, alignment: CellAlignment::Left }
}

/// A right-aligned column.
pub fn right(heading: &str) -> Column<'_> {
    Column { heading, alignment: CellAlignment::Right }
}

/// A table without borders, with two spaces before each column.
pub struct Table(comfy_table::Table);

impl Table {
    pub fn new<'a>(columns: impl IntoIterator<Item = Column<'a>>) -> Self {
        let columns = Vec::from_iter(columns);
        let mut table = comfy_table::Table::new();
        table.load_style(NOTHING);
        table.set_header(columns.iter().map(|column| column.heading));
        for (shown, column) in table.column_iter_mut().zip(&columns) {
            shown.set_padding((2, 0));
            shown.set_cell_alignment(column.alignment);
        }
        Self(table)
    }

    pub fn row(&mut self, cells: &[&dyn fmt::Display]) {
        self.0.add_row(cells);
    }

    pub fn text_row(&mut self, cells: &[String]) {
        self.0.add_row(cells);
    }
}

impl fmt::Display for Table {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{}", self.0.trim_fmt())
    }
}
