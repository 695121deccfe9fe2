//! Aligned columns of text.

use std::fmt;

/// A heading that starts with `>` is that of a right-aligned column.
pub struct Table {
    right_aligned: Vec<bool>,
    rows: Vec<Vec<String>>,
}

impl Table {
    pub fn new<'a>(headings: impl IntoIterator<Item = &'a str>) -> Self {
        let (right_aligned, headings) = headings
            .into_iter()
            .map(|h| (h.starts_with('>'), h.trim_start_matches('>').to_owned()))
            .unzip();
        Self { right_aligned, rows: vec![headings] }
    }

    pub fn row(&mut self, cells: &[&dyn fmt::Display]) {
        self.rows.push(cells.iter().map(ToString::to_string).collect());
    }
}

impl fmt::Display for Table {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let width = |column: usize| {
            self.rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0)
        };
        let widths: Vec<_> = (0..self.right_aligned.len()).map(width).collect();
        for row in &self.rows {
            let cells = row.iter().zip(&widths).zip(&self.right_aligned);
            let line: String =
                cells
                    .map(|((cell, &width), &right)| {
                        if right { format!("  {cell:>width$}") } else { format!("  {cell:width$}") }
                    })
                    .collect();
            writeln!(f, "{}", line.trim_end())?;
        }
        Ok(())
    }
}
