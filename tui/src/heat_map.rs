//! Thousands of ranks or GPUs in a few lines. A cell shows the worst of those that it stands for.

use ratatui::buffer::Buffer;
use ratatui::layout::{Position, Rect};
use ratatui::style::Color;

/// From here on a view has a map.
pub const MANY: usize = 33;
const MAX_LINES: usize = 8;

pub struct HeatMap {
    pub title: &'static str,
    /// For each level, from the least alarming: its glyph, its colour and its meaning.
    pub levels: &'static [(char, Color, &'static str)],
    /// The number and the level of each thing.
    pub things: Vec<(u32, u8)>,
}

impl HeatMap {
    pub fn height(&self, area: Rect) -> u16 {
        let most = (usize::from(area.height) / 5).clamp(1, MAX_LINES);
        1 + self.things.len().div_ceil(usize::from(area.width).max(1)).min(most) as u16
    }

    /// Returns each cell's place with the number of its worst thing.
    pub fn draw(&self, area: Rect, buffer: &mut Buffer) -> Vec<(Position, u32)> {
        let cells = usize::from(area.width) * usize::from(area.height.saturating_sub(1));
        if cells == 0 {
            return Vec::new();
        }
        let each = self.things.len().div_ceil(cells).max(1);
        let legend: String =
            self.levels.iter().map(|(glyph, _, meaning)| format!("  {glyph} {meaning}")).collect();
        let title = format!("{}, {each} a cell:{legend}", self.title);
        buffer.set_stringn(
            area.x,
            area.y,
            title,
            area.width.into(),
            ratatui::style::Style::new().dim(),
        );
        let mut paint = |(position, things): (Position, &[(u32, u8)])| {
            let &(number, level) = things.iter().rev().max_by_key(|thing| thing.1)?;
            let (glyph, colour, _) = self.levels[usize::from(level)];
            buffer[position].set_char(glyph).set_fg(colour);
            Some((position, number))
        };
        area.positions()
            .skip(area.width.into())
            .zip(self.things.chunks(each))
            .filter_map(&mut paint)
            .collect()
    }
}
