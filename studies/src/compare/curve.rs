//! One collective's measured times, and how far a prediction is from them.

use std::collections::BTreeMap;

use ringwright_importers::nccl_tests::Row;
use ringwright_runner::SimOptions;
use ringwright_scenarios::Scenario;
use ringwright_text::BadInput;
use ringwright_types::operation::{Collective, DataType};
use ringwright_types::units::{KIB, MIB};

use crate::bench::Sweep;

const MAX_SIZES: usize = 200;
pub const SMALL: u64 = 64 * KIB;
pub const LARGE: u64 = 64 * MIB;

pub struct Curve {
    pub collective: Collective,
    pub data_type: DataType,
    /// By size.
    pub rows: Vec<Row>,
}

pub fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    let middle = |at: usize| values.get(at / 2).copied().unwrap_or(f64::NAN);
    (middle(values.len()) + middle(values.len().saturating_sub(1))) / 2.0
}

/// The collectives that could have printed these rows on this many ranks.
fn candidates(rows: &[&Row], ranks: u32) -> Vec<Collective> {
    use Collective::*;
    let Some(row) = rows.iter().max_by(|a, b| a.algbw_gbs.total_cmp(&b.algbw_gbs)) else {
        return Vec::new();
    };
    let all: &[_] = match (row.reduces, row.has_root, row.is_checked_in_place) {
        (true, true, _) => &[Reduce],
        (true, false, _) => &[AllReduce, ReduceScatter, SendRecv],
        (false, true, _) => &[Broadcast, Gather, Scatter],
        (false, false, Some(true)) => &[AllGather],
        (false, false, Some(false)) => &[AllToAll, SendRecv],
        (false, false, None) => &[AllGather, AllToAll, SendRecv],
    };
    let mut fitting: Vec<_> =
        all.iter().copied().filter(|&each| has_bus_factor(row, each, ranks)).collect();
    // On two ranks an all-reduce looks like the much rarer sendrecv.
    fitting.truncate(if fitting.first() == Some(&AllReduce) { 1 } else { usize::MAX });
    fitting
}

fn has_bus_factor(row: &Row, collective: Collective, ranks: u32) -> bool {
    (row.algbw_gbs * collective.bus_factor(ranks) - row.busbw_gbs).abs()
        <= 0.02 + 0.002 * row.busbw_gbs
}

/// One for each collective, in the type that the log has most of. A size that comes again gets its
/// median row. `given` overrules what the log names, and `hint` settles a doubt.
pub fn curves(
    rows: &[Row],
    ranks: u32,
    given: Option<Collective>,
    hint: Option<Collective>,
) -> Result<Vec<Curve>, String> {
    let mut tables = BTreeMap::<_, Vec<&Row>>::new();
    for row in rows {
        let columns = row.collective.is_none().then_some((row.reduces, row.has_root));
        tables.entry((row.collective, columns)).or_default().push(row);
    }
    let is_one_of_several = |named: Option<Collective>| {
        tables.len() > 1 && given.is_some() && named.is_some() && named != given
    };
    let curve = |(&(named, _), rows): (&(Option<Collective>, _), &Vec<&Row>)| {
        let collective = match (given.or(named), &candidates(rows, ranks)[..]) {
            (Some(collective), _) | (None, &[collective]) => collective,
            (None, []) => {
                return Err(format!(
                    "its bandwidths fit no collective on {ranks} ranks; does the scenario have the log's nodes and GPUs?"
                ));
            }
            (None, several) => hint.filter(|hint| several.contains(hint)).ok_or(format!(
                "it may be of {} or {}; say which with --collective",
                several[0], several[1]
            ))?,
        };
        if let Some(row) = rows.iter().find(|row| !has_bus_factor(row, collective, ranks)) {
            return Err(format!(
                "the bus bandwidth at {} bytes is not that of {collective} on {ranks} ranks; does the scenario have the log's nodes and GPUs?",
                row.size
            ));
        }
        let data_type = rows
            .iter()
            .map(|row| row.data_type)
            .find(|&each| each == DataType::F32)
            .unwrap_or(rows[0].data_type);
        let mut rows: Vec<_> = rows.iter().filter(|row| row.data_type == data_type).collect();
        rows.sort_by(|a, b| a.size.cmp(&b.size).then(a.time_us.total_cmp(&b.time_us)));
        let rows: Vec<_> = rows
            .chunk_by(|a, b| a.size == b.size)
            .map(|same| (*same[(same.len() - 1) / 2]).clone())
            .collect();
        let rows =
            rows.iter().rev().step_by(rows.len().div_ceil(MAX_SIZES)).rev().cloned().collect();
        Ok(Curve { collective, data_type, rows })
    };
    let curves = tables
        .iter()
        .filter(|table| !is_one_of_several(table.0.0))
        .map(curve)
        .collect::<Result<Vec<_>, _>>()?;
    Some(curves)
        .filter(|curves| !curves.is_empty())
        .ok_or("it has no table of that collective".into())
}

impl Curve {
    /// Where bandwidth decides: up to five sizes above 64 MiB, or else the largest two.
    pub fn large(&self) -> &[Row] {
        let above = self.rows.iter().filter(|row| row.size > LARGE).count();
        &self.rows[self.rows.len().saturating_sub(above.clamp(2, 5))..]
    }

    /// Where latency decides.
    pub fn small(&self) -> Vec<Row> {
        let small: Vec<_> = self.rows.iter().filter(|row| row.size <= SMALL).collect();
        small.iter().step_by(small.len().div_ceil(4).max(1)).map(|&row| row.clone()).collect()
    }

    pub fn predict(&self, rows: &[Row], scenario: &Scenario) -> Result<Vec<f64>, BadInput> {
        let sizes = rows.iter().map(|row| row.size).collect();
        let sweep = Sweep { data_type: self.data_type, ..Sweep::plain(self.collective, sizes) };
        match sweep.simulate(scenario, &SimOptions::default())? {
            crate::bench::Results { failure: Some(failure), .. } => {
                Err(BadInput(format!("the scenario fails in simulation: {}", failure.cause)))
            }
            results => Ok(results.rows.iter().map(|row| row.out_of_place.time_us).collect()),
        }
    }

    /// The median of measured over predicted time.
    pub fn slowdown(&self, rows: &[Row], scenario: &Scenario) -> Result<f64, BadInput> {
        let predicted = self.predict(rows, scenario)?;
        Ok(median(rows.iter().zip(predicted).map(|(row, time)| row.time_us / time).collect()))
    }
}
