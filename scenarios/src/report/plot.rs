//! Line charts as inline SVG.

const WIDTH: f64 = 860.0;
const HEIGHT: f64 = 300.0;
const LEFT: f64 = 84.0;
const RIGHT: f64 = 40.0;
const TOP: f64 = 12.0;
const BOTTOM: f64 = 32.0;
/// Each line differs in its dashes as well as in its colour.
const STYLES: [(&str, &str); 4] =
    [("#0072b2", "none"), ("#d55e00", "8 4"), ("#009e73", "2 4"), ("#cc79a7", "10 3 2 3")];

/// Text that stays text in HTML and SVG.
pub fn escape(text: &str) -> String {
    text.replace('&', "&amp;")
        .replace('<', "&lt;")
        .replace('>', "&gt;")
        .replace('"', "&quot;")
        .replace('\'', "&#39;")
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

    fn share(&self, value: f64) -> f64 {
        let (first, last) = (self.ticks[0].0, self.ticks[self.ticks.len() - 1].0);
        (value - first) / (last - first)
    }
}

pub fn chart(title: &str, across: &Axis, up: &Axis, lines: &[(&str, Vec<(f64, f64)>)]) -> String {
    let x = |value| LEFT + across.share(value) * (WIDTH - LEFT - RIGHT);
    let y = |value| HEIGHT - BOTTOM - up.share(value) * (HEIGHT - TOP - BOTTOM);
    let (title, mut shapes, mut legend) = (escape(title), String::new(), String::new());
    for (value, label) in &up.ticks {
        let (y, end, beside) = (y(*value), WIDTH - RIGHT, LEFT - 8.0);
        shapes += &format!(
            r#"<path class="grid" d="M{LEFT} {y:.1}H{end}"/><text x="{beside}" y="{y:.1}" dy="4" text-anchor="end">{}</text>"#,
            escape(label)
        );
    }
    for (value, label) in &across.ticks {
        shapes += &format!(
            r#"<text x="{:.1}" y="{}" text-anchor="middle">{}</text>"#,
            x(*value),
            HEIGHT - 10.0,
            escape(label)
        );
    }
    for ((name, points), (colour, dashes)) in lines.iter().zip(STYLES.iter().cycle()) {
        let style = format!(
            r#"fill="none" stroke="{colour}" stroke-width="2.5" stroke-dasharray="{dashes}""#
        );
        let points: Vec<_> =
            points.iter().map(|&(across, up)| format!("{:.1},{:.1}", x(across), y(up))).collect();
        shapes += &format!(r#"<polyline {style} points="{}"/>"#, points.join(" "));
        legend += &format!(
            r#"<span><svg width="34" height="10"><path {style} d="M0 5H34"/></svg> {}</span>"#,
            escape(name)
        );
    }
    format!(
        r#"<h2>{title}</h2><p class="legend">{legend}</p><svg class="chart" role="img" aria-label="{title}" viewBox="0 0 {WIDTH} {HEIGHT}">{shapes}</svg>"#
    )
}
