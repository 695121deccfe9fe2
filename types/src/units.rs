//! Sizes, times and rates as people write and read them.

use std::fmt;
use std::time::Duration;

use crate::names::{choose, same_name, unknown};

pub const KIB: u64 = 1 << 10;
pub const MIB: u64 = 1 << 20;
pub const GIB: u64 = 1 << 30;

const SIZE_UNITS: &[(&str, f64)] = &[
    ("", 1.0),
    ("B", 1.0),
    ("bytes", 1.0),
    ("KiB", KIB as f64),
    ("MiB", MIB as f64),
    ("GiB", GIB as f64),
    ("TiB", (1024 * GIB) as f64),
    ("kB", 1e3),
    ("MB", 1e6),
    ("GB", 1e9),
    ("TB", 1e12),
    ("K", KIB as f64),
    ("M", MIB as f64),
    ("G", GIB as f64),
    ("T", (1024 * GIB) as f64),
];
const TIME_UNITS: &[(&str, f64)] = &[
    ("ns", 1e-9),
    ("us", 1e-6),
    ("µs", 1e-6),
    ("μs", 1e-6),
    ("ms", 1e-3),
    ("s", 1.0),
    ("sec", 1.0),
    ("min", 60.0),
    ("h", 3600.0),
];
const RATE_UNITS: &[(&str, f64)] = &[
    ("Mb/s", 1e6 / 8.0),
    ("Gb/s", 1e9 / 8.0),
    ("Tb/s", 1e12 / 8.0),
    ("Mbps", 1e6 / 8.0),
    ("Gbps", 1e9 / 8.0),
    ("Tbps", 1e12 / 8.0),
    ("Gbit/s", 1e9 / 8.0),
    ("MB/s", 1e6),
    ("GB/s", 1e9),
    ("TB/s", 1e12),
    ("GiB/s", GIB as f64),
];

/// The largest size accepted anywhere; sums of such sizes cannot overflow.
pub const MAX_BYTES: u64 = 1 << 50;

fn split_number<'a>(text: &'a str, example: &str) -> Result<(f64, &'a str), String> {
    let text = text.trim();
    let numeric = |at: usize, c: char| {
        let exponent = |from: usize| text[from..].starts_with(|c: char| c.is_ascii_digit());
        c.is_ascii_digit() || c == '.' || c == '_' || (matches!(c, 'e' | 'E') && exponent(at + 1))
    };
    let end = text.char_indices().find(|&(at, c)| !numeric(at, c)).map_or(text.len(), |c| c.0);
    let (digits, unit) = text.split_at(end);
    if unit.starts_with(',') {
        return Err(format!("`{}` has a comma; write it like {example}", text.escape_debug()));
    }
    match digits.replace('_', "").parse::<f64>() {
        Ok(number) if number.is_finite() => Ok((number, unit.trim())),
        _ => Err(format!("`{}` is not a quantity like {example}", text.escape_debug())),
    }
}

/// Parses a byte count. `K` and `KiB` are powers of two; `kB` is a power of ten.
pub fn parse_size(text: &str) -> Result<u64, String> {
    let (number, unit) = split_number(text, "256MiB")?;
    let bytes = number * choose("size unit", unit, SIZE_UNITS)?;
    if bytes > MAX_BYTES as f64 {
        return Err(format!("`{}` is over the limit of {}", text.trim(), Bytes(MAX_BYTES)));
    }
    if bytes == number && bytes.fract() != 0.0 {
        return Err(format!("`{}` is not a whole number of bytes", text.trim()));
    }
    Ok(bytes.round() as u64)
}

/// Parses a time of up to a year, such as `5ms`.
pub fn parse_time(text: &str) -> Result<Duration, String> {
    let seconds = match split_number(text, "5ms")? {
        (0.0, "") => 0.0,
        (number, "") => return Err(format!("`{number}` needs a unit, such as `{number}ms`")),
        (number, unit) => number * choose("time unit", unit, TIME_UNITS)?,
    };
    if seconds > 366.0 * 86_400.0 {
        return Err(format!("`{}` is over the limit of a year", text.trim()));
    }
    Ok(Duration::from_nanos((seconds * 1e9).round() as u64))
}

/// Parses a rate into bytes a second. Letter case tells `Gb/s` from `GB/s`.
pub fn parse_rate(text: &str) -> Result<f64, String> {
    let (number, unit) = split_number(text, "400Gb/s")?;
    let alike: Vec<_> = RATE_UNITS.iter().filter(|(name, _)| same_name(name, unit)).collect();
    let scale = match (alike.iter().find(|(name, _)| *name == unit), &alike[..]) {
        (Some(exact), _) | (None, [exact]) => exact.1,
        (None, [bits, bytes]) => {
            return Err(format!(
                "`{unit}` is ambiguous: `{}` is bits, `{}` bytes",
                bits.0, bytes.0
            ));
        }
        _ if unit.is_empty() => {
            return Err(format!("`{number}` needs a unit, such as `{number}Gb/s`"));
        }
        _ => return Err(unknown("rate unit", unit, RATE_UNITS.iter().map(|unit| unit.0))),
    };
    let rate = number * scale;
    if (1e3..=1e15).contains(&rate) {
        Ok(rate)
    } else {
        Err(format!("`{}` is not between 1 kB/s and 1,000 TB/s", text.trim()))
    }
}

/// Writes `value` with three or four significant digits and no trailing zeros.
fn write_scaled(f: &mut fmt::Formatter<'_>, value: f64, unit: &str) -> fmt::Result {
    let digits = format!("{value:.*}", if value < 10.0 { 2 } else { 1 });
    f.pad(&format!("{} {unit}", digits.trim_end_matches('0').trim_end_matches('.')))
}

/// Displays a byte count in binary units.
pub struct Bytes(pub u64);

impl fmt::Display for Bytes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let power = (self.0.max(1).ilog2() / 10).min(4);
        let unit = ["B", "KiB", "MiB", "GiB", "TiB"][power as usize];
        write_scaled(f, self.0 as f64 / (1u64 << (10 * power)) as f64, unit)
    }
}

/// Displays a time in the unit that suits it.
pub struct Span(pub Duration);

pub fn microseconds(time: f64) -> Span {
    Span(Duration::try_from_secs_f64(time / 1e6).unwrap_or_default())
}

impl fmt::Display for Span {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let seconds = self.0.as_secs_f64();
        match seconds {
            ..1e-3 => write_scaled(f, seconds * 1e6, "µs"),
            ..1.0 => write_scaled(f, seconds * 1e3, "ms"),
            ..120.0 => write_scaled(f, seconds, "s"),
            ..7200.0 => write_scaled(f, seconds / 60.0, "min"),
            _ => write_scaled(f, seconds / 3600.0, "h"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_follow_the_unit() {
        let cases = [
            ("8", 8),
            ("1K", 1024),
            ("1kB", 1000),
            ("1.5 GiB", 3 << 29),
            ("80gb", 80_000_000_000),
            ("2e3", 2000),
            ("1_024", 1024),
        ];
        for (text, bytes) in cases {
            assert_eq!(parse_size(text), Ok(bytes), "{text}");
        }
        for text in ["", "-1", "1.5", "1,024", "1e30", "MiB", "1ms", "1.2.3K"] {
            assert!(parse_size(text).is_err(), "{text}");
        }
        assert!(parse_size("4MiBs").unwrap_err().contains("did you mean `MiB`"));
    }

    #[test]
    fn rates_tell_bits_from_bytes() {
        assert_eq!(parse_rate("400Gb/s"), Ok(50e9));
        assert_eq!(parse_rate("400 GB/s"), Ok(400e9));
        assert_eq!(parse_rate("400gbps"), Ok(50e9));
        assert!(parse_rate("400gb/s").unwrap_err().contains("ambiguous"));
        assert!(parse_rate("0Gb/s").is_err());
    }

    #[test]
    fn times_need_a_unit() {
        assert_eq!(parse_time("1.5ms"), Ok(Duration::from_micros(1500)));
        assert_eq!(parse_time("0"), Ok(Duration::ZERO));
        assert!(parse_time("5").unwrap_err().contains("`5ms`"));
    }

    #[test]
    fn quantities_display_briefly() {
        assert_eq!(Bytes(0).to_string(), "0 B");
        assert_eq!(Bytes(100 * MIB).to_string(), "100 MiB");
        assert_eq!(Bytes(3 * GIB / 2).to_string(), "1.5 GiB");
        assert_eq!(Span(Duration::from_secs(1800)).to_string(), "30 min");
    }
}
