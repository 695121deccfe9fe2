//! Line charts as inline SVG.

use maud::{Markup, html};

const WIDTH: f64 = 860.0;
const HEIGHT: f64 = 300.0;
const LEFT: f64 = 84.0;
const RIGHT: f64 = 40.0;
const TOP: f64 = 12.0;
const BOTTOM: f64 = 32.0;
/// Each line differs in its dashes as well as in its colour.
const COLOURS: [&str; 5] = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#b8860b"];
const DASHES: [&str; 4] = ["none", "8 4", "2 4", "10 3 2 3"];
/// About what a character of a label takes.
const CHARACTER_WIDTH: f64 = 7.5;

pub struct Line {
    pub name: String,
    pub points: Vec<(f64, f64)>,
    /// One for each point, or none.
    pub markers: Vec<Marker>,
}

pub struct Marker {
    pub symbol: &'static str,
    /// It shows when the pointer rests on the marker.
    pub text: String,
}

impl Line {
    pub fn plain(name: &str, points: Vec<(f64, f64)>) -> Self {
        Self { name: name.into(), points, markers: Vec::new() }
    }
}

pub struct Axis {
    /// In order; the first and the last are the ends of the axis.
    pub ticks: Vec<(f64, String)>,
}

impl Axis {
    /// From 0 to at least `most`, in round multiples of `unit`.
    pub fn from_zero(most: f64, unit: f64, label: impl Fn(f64) -> String) -> Self {
        let rough = (most / unit / 5.0).max(1e-9);
        let power = 10f64.powf(rough.log10().floor());
        let step = [1.0, 2.0, 5.0, 10.0]
            .into_iter()
            .map(|factor| factor * power)
            .find(|&step| step >= rough)
            .unwrap_or(power)
            * unit;
        Self {
            ticks: (0..=(most / step).ceil().max(1.0) as u32)
                .map(|tick| f64::from(tick) * step)
                .map(|at| (at, label(at)))
                .collect(),
        }
    }

    /// With a tick at each value, and a margin at both ends. A label without room is left out.
    pub fn of_values(mut ticks: Vec<(f64, String)>) -> Self {
        ticks.sort_by(|a, b| a.0.total_cmp(&b.0));
        let first = ticks[0].0;
        let last = ticks[ticks.len() - 1].0;
        let margin = if last > first { (last - first) / 16.0 } else { 1.0 };
        ticks.insert(0, (first - margin, String::new()));
        ticks.push((last + margin, String::new()));
        let scale = (WIDTH - LEFT - RIGHT) / (last - first + 2.0 * margin);
        let mut taken = f64::MIN;
        for (value, label) in ticks.iter_mut().filter(|tick| !tick.1.is_empty()) {
            let half = CHARACTER_WIDTH * (label.chars().count() + 1) as f64 / 2.0;
            if *value * scale - half < taken {
                label.clear();
            } else {
                taken = *value * scale + half;
            }
        }
        Self { ticks }
    }

    fn share(&self, value: f64) -> f64 {
        let first = self.ticks[0].0;
        let last = self.ticks[self.ticks.len() - 1].0;
        (value - first) / (last - first)
    }
}

pub fn chart(title: &str, across: &Axis, up: &Axis, lines: &[Line]) -> Markup {
    let x = |value| format!("{:.1}", LEFT + across.share(value) * (WIDTH - LEFT - RIGHT));
    let y = |value| format!("{:.1}", HEIGHT - BOTTOM - up.share(value) * (HEIGHT - TOP - BOTTOM));
    let styled_lines =
        || lines.iter().zip(COLOURS.into_iter().cycle().zip(DASHES.into_iter().cycle()));
    html! {
        h2 { (title) }
        p.legend {
            @for (line, style) in styled_lines().filter(|(line, _)| !line.name.is_empty()) {
                span {
                    svg width="34" height="10" { (legend_line(style)) }
                    " " (line.name)
                }
                " "
            }
        }
        svg.chart role="img" aria-label=(title) viewBox={ "0 0 " (WIDTH) " " (HEIGHT) } {
            @for (value, label) in &up.ticks {
                path.grid d={ "M" (LEFT) " " (y(*value)) "H" (WIDTH - RIGHT) } {}
                text x=(LEFT - 8.0) y=(y(*value)) dy="4" text-anchor="end" { (label) }
            }
            @for (value, label) in &across.ticks {
                text x=(x(*value)) y=(HEIGHT - 10.0) text-anchor="middle" { (label) }
            }
            @for (line, style) in styled_lines() {
                @let points = line.points.iter().map(|point| format!("{},{}", x(point.0), y(point.1)));
                (polyline(&Vec::from_iter(points).join(" "), style))
                @for (point, marker) in line.points.iter().zip(&line.markers) {
                    text.marker x=(x(point.0)) y=(y(point.1)) fill=(style.0) {
                        (marker.symbol)
                        title { (marker.text) }
                    }
                }
            }
        }
    }
}

fn polyline(points: &str, (colour, dashes): (&str, &str)) -> Markup {
    html! {
        polyline fill="none" stroke=(colour) stroke-width="2.5" stroke-dasharray=(dashes)
            points=(points) {}
    }
}

fn legend_line((colour, dashes): (&str, &str)) -> Markup {
    html! { path stroke=(colour) stroke-width="2.5" stroke-dasharray=(dashes) d="M0 5H34" {} }
}
