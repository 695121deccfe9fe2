//! Draws snapshots in a terminal. It knows no device. This crate is internal to Ringwright.

mod app;
mod heat_map;
mod history;
mod input;
mod page;
mod paint;
mod screen;
mod terminal;
mod views;

pub use app::App;
pub use ratatui;
pub use screen::text_of;
pub use terminal::show;
