//! One scenario under every combination of some values.

use ringwright_reports::sweep::{Run, Swept};
use ringwright_runner::SimOptions;
use ringwright_scenarios::ScenarioDoc;
use ringwright_text::{BadInput, printable};

use crate::simulate;

const MAX_RUNS: usize = 1000;

/// A comma within brackets or braces is part of a value.
fn values(list: &str) -> Vec<String> {
    let mut depth = 0;
    let is_between = |c: char| {
        depth += i32::from("[{".contains(c)) - i32::from("]}".contains(c));
        c == ',' && depth == 0
    };
    list.split(is_between).map(|value| value.trim().into()).collect()
}

/// Each of `sweeps` is `KEY=a,b,c`. Every combination is checked before any is simulated.
pub fn sweep(
    doc: &ScenarioDoc,
    sweeps: &[String],
    options: &SimOptions,
) -> Result<Swept, BadInput> {
    let mut keys = Vec::new();
    let mut combinations = vec![Vec::new()];
    for sweep in sweeps {
        let parts = sweep.split_once('=').map(|(key, list)| (key.trim(), values(list)));
        let parts = parts.filter(|(_, values)| {
            !values.contains(&String::new()) && values.len() * combinations.len() <= MAX_RUNS
        });
        let (key, values) = parts.ok_or_else(|| {
            BadInput(format!(
                "--sweep {}: expected KEY=a,b,c, and at most {MAX_RUNS} combinations",
                printable(sweep)
            ))
        })?;
        if keys.iter().any(|known| known == key) {
            return Err(BadInput(format!("--sweep {}: the key is swept twice", printable(sweep))));
        }
        keys.push(key.to_owned());
        let extend = |earlier: &Vec<String>| {
            values
                .iter()
                .map(|value| [&earlier[..], std::slice::from_ref(value)].concat())
                .collect::<Vec<_>>()
        };
        combinations = combinations.iter().flat_map(extend).collect();
    }
    let read = |values: &Vec<String>| {
        let changes: Vec<_> =
            keys.iter().zip(values).map(|(key, value)| format!("{key}={value}")).collect();
        let scenario = doc.with(&changes).and_then(|doc| doc.scenario());
        scenario
            .map_err(|error| BadInput(format!("with {}: {error}", printable(&changes.join(" ")))))
    };
    let scenarios = combinations.iter().map(read).collect::<Result<Vec<_>, _>>()?;
    let run = |(values, scenario)| {
        simulate(scenario, options).map(|report| Run::new(&keys, values, report))
    };
    let reports = combinations.into_iter().zip(&scenarios).map(run).collect::<Result<_, _>>()?;
    Ok(Swept::new(keys, reports))
}
