//! What nccl-tests and rccl-tests print, in each of their layouts.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use ringwright_text::{BadInput, file_error, lines, pattern};
use ringwright_types::operation::{Collective, DataType};
use ringwright_types::units::MAX_BYTES;
use serde::Deserialize;

const MAX_ROWS: usize = 100_000;
const MAX_RANKS: usize = ringwright_engine::comm::MAX_RANKS as usize;

#[derive(Default)]
pub struct Log {
    pub rows: Vec<Row>,
    /// Ranks and nodes, if it says.
    pub size: Option<(u32, u32)>,
    /// The first rank's GPU, as the driver names it.
    pub gpu: Option<String>,
    /// Whether `ringwright bench` has printed it for its own library.
    pub is_of_ringwright: bool,
    pub has_wrong_elements: bool,
    /// Whether a table lacks its end, or a row its figures.
    pub is_truncated: bool,
}

/// Out of place.
#[derive(Clone)]
pub struct Row {
    /// As the log last named it.
    pub collective: Option<Collective>,
    pub data_type: DataType,
    pub size: u64,
    pub time_us: f64,
    pub algbw_gbs: f64,
    pub busbw_gbs: f64,
    pub reduces: bool,
    pub has_root: bool,
    /// Only an all-to-all is checked out of place and not in place.
    pub is_checked_in_place: Option<bool>,
}

#[derive(Deserialize)]
struct JsonRow {
    name: String,
    nodes: Option<u32>,
    ranks: Option<u32>,
    size: u64,
    r#type: String,
    inplace: u8,
    time: f64,
    algbw: f64,
    busbw: f64,
    #[serde(default)]
    wrong: serde_json::Value,
}

#[derive(Default)]
struct Reader {
    log: Log,
    collective: Option<Collective>,
    hosts: BTreeMap<u32, String>,
    /// The older layout gives the largest error in place of a count of wrong elements.
    gives_errors: bool,
    /// The oldest gives its times in milliseconds.
    gives_milliseconds: bool,
    /// A row whose figures may yet come, after other processes' messages.
    open: Option<(u64, DataType, Vec<String>)>,
    lacks_its_end: bool,
}

/// The collective of a program such as `all_reduce_perf`, if `text` names just one.
pub fn named_in(text: &str) -> Option<Collective> {
    let names = pattern!(
        r"all_?reduce|reduce_?scatter|all_?gather|all_?to_?all|broadcast|sendrecv|reduce|gather|scatter"
    );
    let found: BTreeSet<Collective> =
        names.find_iter(text).filter_map(|name| name.as_str().parse().ok()).collect();
    if found.len() == 1 { found.first().copied() } else { None }
}

/// The line without launchers' tags and NCCL's own messages, which may start in the middle of a row.
fn own_part(line: &str) -> String {
    let line = pattern!(r"\[[0-9]+,[0-9]+\]<std(?:out|err)>:|^ *[0-9]+: |^ *(?:> *)+")
        .replace_all(line, " ");
    let message = pattern!(
        r"[a-z_][a-z0-9._-]*:[0-9]+:[0-9]+ (?:\[[0-9]+\] )?(?:\S+ )?[nr]ccl (?:info|warn|call)"
    );
    line[..message.find(&line).map_or(line.len(), |found| found.start())].into()
}

impl Reader {
    fn add(&mut self, row: Row) -> Result<(), String> {
        if row.size > MAX_BYTES || self.log.rows.len() >= MAX_ROWS {
            return Err(format!("it is over the limit of {MAX_ROWS} rows, or of a row's size"));
        }
        if row.size > 0 && row.time_us > 0.0 {
            self.log.rows.push(row);
        }
        Ok(())
    }

    fn close_row(&mut self) -> Result<(), String> {
        let Some((size, data_type, words)) = self.open.take() else { return Ok(()) };
        let number =
            |at: usize| words.get(at)?.parse::<f64>().ok().filter(|number| number.is_finite());
        let unit_us = if self.gives_milliseconds { 1e3 } else { 1.0 };
        // Columns come and go, but the first bandwidth is the size over the time. Old all-gathers and
        // reduce-scatters leave a rank's own part out of it, so that it equals the second.
        let starts_figures = |&at: &usize| {
            let [Some(time), Some(algbw), Some(busbw)] = [at, at + 1, at + 2].map(number) else {
                return false;
            };
            let whole = size as f64 / (time * unit_us) / 1e3;
            let least = if self.gives_errors && algbw == busbw { whole / 2.0 } else { whole };
            let slack = 0.011 + 0.03 * algbw;
            let are_rates = words[at + 1].contains('.') && words[at + 2].contains('.');
            are_rates
                && time > 0.0
                && (least - slack..=whole + slack).contains(&algbw)
                && !words.get(at + 3).is_some_and(|next| pattern!(r"\.[0-9]{2}$").is_match(next))
        };
        let Some(at) = (0..words.len().min(3)).find(starts_figures) else {
            self.log.is_truncated |= size > 0;
            return Ok(());
        };
        let checks = [at + 3, at + 7].map(number);
        self.log.has_wrong_elements |=
            !self.gives_errors && checks.iter().flatten().any(|&wrong| wrong >= 1.0);
        let [time, algbw, busbw_gbs] = [at, at + 1, at + 2].map(|at| number(at).unwrap_or(0.0));
        let time_us = time * unit_us;
        let whole = size as f64 / time_us / 1e3;
        let algbw_gbs = if whole > 1.03 * algbw + 0.011 { whole } else { algbw };
        self.add(Row {
            collective: self.collective,
            data_type,
            size,
            time_us,
            algbw_gbs,
            busbw_gbs,
            reduces: words[..at]
                .iter()
                .any(|word| word.parse::<ringwright_types::operation::ReduceOp>().is_ok()),
            has_root: words[..at].iter().any(|word| word.parse::<u32>().is_ok()),
            is_checked_in_place: checks[0].map(|_| checks[1].is_some()),
        })
    }

    fn json(&mut self, object: &str) -> Result<(), String> {
        let Ok(row) = serde_json::from_str::<JsonRow>(object) else {
            self.log.is_truncated = true;
            return Ok(());
        };
        self.log.size = row.ranks.zip(row.nodes).or(self.log.size);
        self.log.has_wrong_elements |=
            row.wrong.to_string().trim_matches('"').parse().is_ok_and(|wrong: f64| wrong >= 1.0);
        let (Ok(data_type), 0) = (row.r#type.parse(), row.inplace) else { return Ok(()) };
        let JsonRow { size, time: time_us, algbw: algbw_gbs, busbw: busbw_gbs, .. } = row;
        let collective = named_in(&row.name);
        let reduces = false;
        let has_root = false;
        let is_checked_in_place = None;
        self.add(Row {
            collective,
            data_type,
            size,
            time_us,
            algbw_gbs,
            busbw_gbs,
            reduces,
            has_root,
            is_checked_in_place,
        })
    }

    fn line(&mut self, line: &str) -> Result<(), String> {
        if let Some(start) = line.find('{')
            && line.contains("\"name\"")
            && line.contains("\"size\"")
        {
            return self.json(line[start..].trim_end_matches([',', ' ']));
        }
        let line = own_part(line);
        let words =
            |text: &str| text.split_whitespace().take(16).map(String::from).collect::<Vec<_>>();
        let row = pattern!(r"(?:^| )([0-9]+) +[0-9]+ +([a-z][a-z0-9_]*)(.*)").captures(&line);
        if let Some((size, data_type, rest)) = row.and_then(|found| {
            Some((found[1].parse().ok()?, found[2].parse().ok()?, words(&found[3])))
        }) {
            self.close_row()?;
            self.open = Some((size, data_type, rest));
            self.lacks_its_end = true;
        } else if let Some((.., open)) = self
            .open
            .as_mut()
            .filter(|open| open.2.len() < 10 && pattern!(r"^(?:[-+0-9.e ]|n/a)+$").is_match(&line))
        {
            open.extend(words(&line));
        } else if pattern!(r"size +count +type|bytes +n +type").is_match(&line) {
            self.close_row()?;
            self.log.is_truncated |= self.lacks_its_end;
            self.gives_milliseconds = pattern!(r"bytes +n +type").is_match(&line);
            self.gives_errors = line.contains("error") || self.gives_milliseconds;
        } else if pattern!(r"out of bounds values|avg bus bandwidth").is_match(&line) {
            self.close_row()?;
            self.log.has_wrong_elements |= line.contains("values") && line.contains("failed");
            self.lacks_its_end = false;
        } else if let Some(program) = pattern!(r"[a-z_]+_perf").find(&line) {
            self.close_row()?;
            self.collective = named_in(program.as_str());
        } else if let Some(found) =
            pattern!(r"rank +([0-9]+) .*pid +[0-9]+ +on +(\S+) +device").captures(&line)
        {
            let rank = found[1].parse().ok().filter(|&rank| (rank as usize) < MAX_RANKS);
            self.hosts.extend(rank.map(|rank| (rank, found[2].chars().take(255).collect())));
            let gpu = || Some(line.rsplit_once(']')?.1.trim().chars().take(255).collect());
            self.log.gpu = self.log.gpu.take().or_else(gpu);
        }
        self.log.is_of_ringwright |= line.trim_end().ends_with("with ringwright");
        Ok(())
    }
}

pub fn read(path: &Path) -> Result<Log, BadInput> {
    let mut reader = Reader::default();
    lines::read(path, |line| reader.line(line))?;
    reader.close_row().map_err(|cause| file_error(path, cause))?;
    let Reader { mut log, hosts, lacks_its_end, .. } = reader;
    // A list of devices that has been shortened by hand says nothing of the nodes.
    let is_whole =
        hosts.last_key_value().is_some_and(|(&last, _)| last as usize + 1 == hosts.len());
    log.size =
        log.size.or(is_whole
            .then(|| (hosts.len() as u32, BTreeSet::from_iter(hosts.values()).len() as u32)));
    log.is_truncated |= lacks_its_end;
    if log.rows.is_empty() {
        Err(file_error(path, "it has no row of nccl-tests or rccl-tests with a size above 0"))
    } else {
        Ok(log)
    }
}
