//! Words, bars and colours that the views share. A colour never stands alone.

use ratatui::style::{Color, Stylize};
use ratatui::text::Span;
use ringwright_telemetry::units;

pub type Text = Span<'static>;

pub fn time(microseconds: f64) -> String {
    units::microseconds(microseconds).to_string()
}

pub fn rate(bytes_a_second: Option<f64>) -> String {
    match bytes_a_second.filter(|&rate| rate > 0.0) {
        None => "-".into(),
        Some(rate @ ..1e9) => format!("{:.1} MB/s", rate / 1e6),
        Some(rate) => format!("{:.1} GB/s", rate / 1e9),
    }
}

pub fn count(number: impl TryInto<u64>, noun: &str) -> String {
    match number.try_into().unwrap_or(u64::MAX) {
        1 => format!("1 {noun}"),
        number => format!("{number} {noun}s"),
    }
}

/// Exactly `width` characters.
pub fn fit(text: &str, width: usize) -> String {
    if text.chars().count() > width {
        text.chars().take(width.saturating_sub(1)).chain((width > 0).then_some('…')).collect()
    } else {
        format!("{text:width$}")
    }
}

pub fn alarm(text: impl Into<String>) -> Text {
    Span::raw(text.into()).red().bold()
}

pub fn caution(text: impl Into<String>) -> Text {
    Span::raw(text.into()).yellow()
}

pub fn quiet(text: impl Into<String>) -> Text {
    Span::raw(text.into()).dim()
}

/// For a load from 0 to 1.
pub fn heat(share: f32) -> Color {
    match share {
        ..0.5 => Color::Green,
        ..0.9 => Color::Yellow,
        _ => Color::LightRed,
    }
}

pub fn bar(share: f32, width: usize, colour: Color) -> [Text; 2] {
    let filled = ((share.clamp(0.0, 1.0) * width as f32).round() as usize).min(width);
    [Span::raw("█".repeat(filled)).fg(colour), quiet("·".repeat(width - filled))]
}
