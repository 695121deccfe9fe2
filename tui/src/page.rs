//! What a view gives the screen: a tree of rows, and what goes above and below it.

use std::collections::BTreeSet;

use ratatui::text::Line;

use crate::heat_map::HeatMap;
use crate::history::Frame;

/// The ranks that have rows at 80×24 in any view. Of more, the outliers come first.
pub const FIT_ON_A_SCREEN: usize = 12;

/// Names a row from one frame to the next: a number at each depth.
pub type Key = Vec<u64>;

pub struct Row<'a> {
    pub key: Key,
    /// `None` for a row with nothing under it.
    pub is_open: Option<bool>,
    /// Called only if the row is on the screen, with the columns that it has.
    pub draw: Box<dyn Fn(usize) -> Line<'static> + 'a>,
}

#[derive(Default)]
pub struct Page<'a> {
    pub map: Option<HeatMap>,
    pub heading: Vec<Line<'static>>,
    pub rows: Vec<Row<'a>>,
}

/// How the user has set a view.
#[derive(Default)]
pub struct Settings {
    /// The rows that are not as the view first shows them.
    pub toggled: BTreeSet<Key>,
    pub filter: String,
    /// Counts presses of the sort key.
    pub order: usize,
    pub zoom: i32,
    pub selected: usize,
    pub first_shown: usize,
}

#[derive(Clone, Copy)]
pub struct Request<'a> {
    pub frame: Frame<'a>,
    pub settings: &'a Settings,
    pub width: usize,
}

impl Settings {
    /// The filter's number, which stands for a rank, a GPU or a node.
    pub fn wanted_number(&self) -> Option<u64> {
        self.filter.trim().parse().ok()
    }

    pub fn admits_number(&self, number: impl Into<u64>) -> bool {
        self.wanted_number().is_none_or(|wanted| wanted == number.into())
    }

    pub fn admits_text(&self, texts: &[&str]) -> bool {
        let wanted = self.filter.trim().to_lowercase();
        wanted.is_empty()
            || self.wanted_number().is_some()
            || texts.iter().any(|text| text.to_lowercase().contains(&wanted))
    }
}

impl<'a> Page<'a> {
    pub fn leaf(&mut self, key: Key, draw: impl Fn(usize) -> Line<'static> + 'a) {
        self.rows.push(Row { key, is_open: None, draw: Box::new(draw) });
    }

    /// Returns whether the rows under it should follow.
    pub fn branch(
        &mut self,
        settings: &Settings,
        (key, opens_unasked): (Key, bool),
        draw: impl Fn(usize) -> Line<'static> + 'a,
    ) -> bool {
        let is_open = opens_unasked != settings.toggled.contains(&key);
        self.rows.push(Row { key, is_open: Some(is_open), draw: Box::new(draw) });
        is_open
    }
}
