//! Sets the times of a running job's collectives beside the simulator's.

use std::collections::{BTreeMap, HashMap};
use std::path::PathBuf;

use ringwright_runner::SimOptions;
use ringwright_sim::Fidelity;
use ringwright_telemetry::snapshot::{CallInfo, Comparison, Group, Snapshot};
use ringwright_text::BadInput;
use ringwright_types::Rank;
use ringwright_types::operation::Collective;
use ringwright_types::units::{Bytes, MIB};

/// The simulator's errors are too large below this size to call anything slow.
const LEAST_BYTES: u64 = 4 * MIB;
/// A call that takes this many times as long as predicted is slow.
const SLOW: f64 = 1.5;
/// Of a snapshot's calls, those that take longest for their size are simulated.
const MOST_CALLS: usize = 16;
const MOST_KEPT: usize = 1024;

/// A collective, its size, and its members' world ranks in the group's order.
type Case = (Collective, u64, Vec<Rank>);

pub struct LiveSpeeds {
    scenario: PathBuf,
    predictions_us: HashMap<Case, Result<f64, String>>,
}

/// Each call of a whole group, with the least of its members' times.
fn measured<'a>(
    job: &'a Snapshot,
    group: &'a Group,
) -> impl Iterator<Item = (&'a Group, &'a CallInfo, f64)> {
    let mut times = BTreeMap::<_, (&CallInfo, f64, u32)>::new();
    for &(call, time) in
        group.members.iter().flat_map(|member| &member.queue).flat_map(|queue| &queue.times_us)
    {
        if let Some(call) = job.calls.get(call).filter(|call| call.bytes >= LEAST_BYTES) {
            let (_, least, members) =
                times.entry((&call.name, call.bytes)).or_insert((call, time, 0));
            *least = time.min(*least);
            *members += 1;
        }
    }
    times
        .into_values()
        .filter(|each| each.2 == group.ranks)
        .map(move |(call, time, _)| (group, call, time))
}

impl LiveSpeeds {
    /// The scenario gives the cluster and the library. Its workload is not used.
    pub fn new(scenario: PathBuf) -> Result<Self, BadInput> {
        ringwright_scenarios::load(&scenario, &["workload=[]".into()])?;
        Ok(Self { scenario, predictions_us: HashMap::new() })
    }

    fn predict(&mut self, case: Case) -> Result<f64, String> {
        if self.predictions_us.len() >= MOST_KEPT {
            self.predictions_us.clear();
        }
        let simulate = |(collective, bytes, ranks): &Case| {
            let workload = format!(
                "workload=[group: {{ name: live, ranks: [{ranks:?}] }}, \
                 {collective}: {{ size: {bytes}, group: live }}]"
            );
            let scenario =
                ringwright_scenarios::load(&self.scenario, &[workload]).map_err(|error| error.0)?;
            let options = SimOptions { fidelity: Some(Fidelity::Flow), ..SimOptions::default() };
            let report = crate::simulate(&scenario, &options).map_err(|error| error.0)?;
            report.collectives.first().map(|call| call.time_us).ok_or("it does not complete".into())
        };
        self.predictions_us.entry(case).or_insert_with_key(simulate).clone()
    }

    /// Adds the comparisons, and a warning for each slow call.
    pub fn compare(&mut self, job: &mut Snapshot) {
        let mut calls = Vec::from_iter(job.groups.iter().flat_map(|group| measured(job, group)));
        calls.sort_by(|a, b| (b.2 / b.1.bytes as f64).total_cmp(&(a.2 / a.1.bytes as f64)));
        let mut comparisons = Vec::new();
        let mut warnings = Vec::new();
        for (group, call, time_us) in calls.into_iter().take(MOST_CALLS) {
            let Ok(collective) = call.name.parse::<Collective>() else { continue };
            let places = group
                .members
                .iter()
                .filter_map(|member| Some((member.queue.as_ref()?.place, member.rank)));
            let ranks = BTreeMap::from_iter(places).into_values().collect();
            let what = format!("{collective} of {} on `{}`", Bytes(call.bytes), group.name);
            let predicted_us = match self.predict((collective, call.bytes, ranks)) {
                Ok(time) => time,
                Err(cause) => {
                    warnings.push(format!("cannot simulate {what}: {cause}"));
                    continue;
                }
            };
            let is_slow = time_us > SLOW * predicted_us;
            let rate =
                |time: f64| call.bytes as f64 * collective.bus_factor(group.ranks) / time / 1e3;
            warnings.extend(is_slow.then(|| {
                format!(
                    "{what} is slow: {:.1} GB/s, where the simulator gives {:.1}",
                    rate(time_us),
                    rate(predicted_us)
                )
            }));
            let operation = call.name.clone();
            let group = group.name.clone();
            comparisons.push(Comparison {
                group,
                operation,
                size_bytes: call.bytes,
                time_us,
                predicted_us,
                is_slow,
            });
        }
        job.comparisons = comparisons;
        job.warnings.extend(warnings);
    }
}
