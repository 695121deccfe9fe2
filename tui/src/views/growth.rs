//! One GPU's memory over the frames so far, and how fast it grows.

use ratatui::buffer::Buffer;
use ratatui::layout::Rect;
use ratatui::style::{Color, Stylize};
use ratatui::text::Line;
use ratatui::widgets::{Block, Borders, Sparkline, Widget};
use ringwright_telemetry::snapshot::Snapshot;
use ringwright_telemetry::units::Bytes;

use crate::history::{Frame, device_bytes, ledger_of};
use crate::paint::{Text, alarm, quiet};

/// Steady growth shows in the second half of the frames, and in both halves of that.
fn trend(frame: Frame, held: impl Fn(&Snapshot) -> u64) -> Text {
    let frames = frame.earlier;
    let now = frame.now;
    let (Some(half), Some(late)) = (frames.get(frames.len() / 2), frames.get(frames.len() * 3 / 4))
    else {
        return quiet("");
    };
    if held(half) >= held(late) || held(late) >= held(now) {
        return quiet(if held(half) == held(now) { "steady " } else { "" });
    }
    let grown = (held(now) - held(half)) as f64;
    let passes = now.iteration.zip(half.iteration).map(|(now, then)| now.saturating_sub(then));
    match (passes, (now.time_us - half.time_us) / 1e6) {
        (Some(passes @ 1..), _) => alarm(format!(
            "GROWING by about {} an iteration ",
            Bytes((grown / passes as f64) as u64)
        )),
        (_, seconds @ 1e-3..) => {
            alarm(format!("GROWING by {} a second ", Bytes((grown / seconds) as u64)))
        }
        _ => quiet("rising "),
    }
}

pub fn draw(frame: Frame, device: usize, area: Rect, buffer: &mut Buffer) {
    let held = |frame: &Snapshot| device_bytes(ledger_of(frame, device));
    let frames: Vec<_> = frame.all().collect();
    let columns = usize::from(area.width);
    let points: Vec<_> =
        (1..=columns).map(|column| held(frames[(column * frames.len() - 1) / columns])).collect();
    let most = points.iter().copied().max().unwrap_or(0);
    let title = Line::from(vec![
        format!("GPU {device} from the start, up to {} ", Bytes(most)).bold(),
        trend(frame, held),
    ]);
    // Thousandths, so that no size overflows the widget's arithmetic.
    let scaled = points.iter().map(|&bytes| (bytes as f64 / most.max(1) as f64 * 1000.0) as u64);
    let block = Block::new()
        .borders(Borders::TOP)
        .border_style(Color::DarkGray)
        .title(title.fg(Color::Reset));
    Sparkline::default()
        .block(block)
        .data(scaled.collect::<Vec<_>>())
        .max(1000)
        .fg(Color::Cyan)
        .render(area, buffer);
}
