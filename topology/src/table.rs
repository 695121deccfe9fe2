//! A square table of devices, however a paste has spaced, quoted or prefixed it.

use crate::MAX_DEVICES;

pub struct Table<'a> {
    pub labels: Vec<&'a str>,
    /// The header's words after the labels.
    pub further: Vec<&'a str>,
    /// For each GPU, a cell for each label and then whatever follows.
    pub rows: Vec<Vec<&'a str>>,
}

fn words(line: &str) -> Vec<&str> {
    line.split(|c: char| c.is_whitespace() || c == '|').filter(|word| !word.is_empty()).collect()
}

/// `gpu0`, `gpu0/1` or a PCI address.
pub fn is_gpu(word: &str) -> bool {
    let number = word.strip_prefix("gpu").and_then(|rest| rest.chars().next());
    number.is_some_and(|first| first.is_ascii_digit())
        || word.len() == 12 && word.split([':', '.']).map(str::len).eq([4, 2, 2, 1])
}

impl<'a> Table<'a> {
    /// The first in `text`, or `None`.
    pub fn find(text: &'a str) -> Result<Option<Self>, String> {
        let mut lines = text.lines().map(words);
        let header = |mut words: Vec<&'a str>| {
            let words = words.split_off(words.iter().position(|word| is_gpu(word))?);
            let is_header = words.get(1).is_none_or(|next| {
                is_gpu(next)
                    || ["cpu", "nic", "mlx", "ib", "roce"]
                        .iter()
                        .any(|start| next.starts_with(start))
            });
            is_header.then_some(words)
        };
        let Some(mut labels) = lines.find_map(header) else { return Ok(None) };
        let end = labels.iter().position(|word| ["cpu", "numa", "gpu"].contains(word));
        let further = labels.split_off(end.unwrap_or(labels.len()));
        if labels.len() > 2 * MAX_DEVICES {
            return Err(format!("the table has more than the limit of {MAX_DEVICES} GPUs or NICs"));
        }
        let mut row = |label: &&str| {
            let after = |mut words: Vec<&'a str>| {
                Some(words.split_off(words.iter().position(|word| word == label)? + 1))
            };
            let cells = lines.by_ref().filter(|words| !words.is_empty()).take(3).find_map(after);
            match cells.ok_or(format!("the table has no row for {label}; is it cut short?"))? {
                cells if cells.len() >= labels.len() => Ok(cells),
                cells => Err(format!(
                    "the row of {label} has {} of {} cells; are long lines wrapped?",
                    cells.len(),
                    labels.len()
                )),
            }
        };
        let gpus = labels.iter().take_while(|label| is_gpu(label));
        let rows = gpus.map(&mut row).collect::<Result<Vec<_>, _>>()?;
        match super::pairs(rows.len()).find(|&(a, b)| rows[a][b] != rows[b][a]) {
            Some((a, b)) => Err(format!(
                "{} to {} is `{}`, but the other way it is `{}`",
                labels[a], labels[b], rows[a][b], rows[b][a]
            )),
            None => Ok(Some(Self { labels, further, rows })),
        }
    }
}
