//! Times every pair of a job's machines, in rounds of pairs that have no machine in common.

use std::fmt;
use std::sync::Arc;

use ringwright_reports::Failure;
use ringwright_runner::LocalDevices;
use ringwright_text::table::{left, right};
use ringwright_text::{BadInput, SCHEMA, Table, printable};
use ringwright_types::Rank;
use ringwright_workloads::{BenchStep, CallSite, Group, GroupPlace, Members, Step, Workload};
use serde::Serialize;

use crate::bench::{REPEATS, Sweep, median_us, usual_iterations};

/// A pair is slow below this share of the upper quartile's rate.
const HEALTHY_SHARE: f64 = 0.7;

#[derive(Serialize)]
pub struct Results {
    schema: u32,
    collective: String,
    size_bytes: u64,
    pairs: Vec<Pair>,
    /// Those of which every pair is slow.
    slow_machines: Vec<String>,
    failure: Option<Failure>,
}

#[derive(Serialize)]
struct Pair {
    machines: [String; 2],
    round: usize,
    time_us: f64,
    busbw_gbs: f64,
    slow: bool,
}

struct Host {
    name: String,
    ranks: Vec<Rank>,
}

/// A round-robin tournament: one machine stays, and the others move round a circle.
fn rounds(machines: usize) -> Vec<Vec<[usize; 2]>> {
    let circle = machines.next_multiple_of(2) - 1;
    let round = |first: usize| {
        let facing = (1..=circle / 2).map(|step| [first + step, first + circle - step]);
        let pairs = facing.map(|pair| pair.map(|place| place % circle)).chain([[first, circle]]);
        pairs.map(|[a, b]| [a.min(b), a.max(b)]).filter(|pair| pair[1] < machines).collect()
    };
    (0..circle).map(round).collect()
}

fn hosts(devices: &LocalDevices) -> Result<Vec<Host>, BadInput> {
    let too_few =
        || BadInput("--pairs needs a launcher's processes on two machines or more".into());
    let name = ringwright_os::machine::host_name();
    let own = (devices.context_of(devices.own.start).location.node, name, devices.own.clone());
    let mut hosts = Vec::<(u64, Host)>::new();
    for (node, name, ranks) in devices.job.as_ref().ok_or_else(too_few)?.collect(&own, None)? {
        match hosts.iter_mut().find(|known| known.0 == node) {
            Some((_, host)) => host.ranks.extend(ranks),
            None => {
                let name = format!("{} (rank {})", printable(&name), ranks.start);
                hosts.push((node, Host { name, ranks: ranks.collect() }));
            }
        }
    }
    let hosts: Vec<_> = hosts.into_iter().map(|known| known.1).collect();
    match hosts.iter().find(|host| host.ranks.len() != hosts[0].ranks.len()) {
        Some(other) => Err(BadInput(format!(
            "--pairs needs as many ranks on {} as on {}",
            other.name, hosts[0].name
        ))),
        None if hosts.len() < 2 => Err(too_few()),
        None => Ok(hosts),
    }
}

fn group(number: u32, pairs: &[[usize; 2]], hosts: &[Host], ranks: u32) -> Arc<Group> {
    let members = |pair: &[usize; 2]| pair.map(|host| &hosts[host].ranks[..]).concat();
    let sets: Vec<_> = pairs.iter().map(members).collect();
    let mut places = vec![None; ranks as usize];
    for (set, members) in (0..).zip(&sets) {
        for (rank, &member) in (0..).zip(members) {
            places[member as usize] = Some(GroupPlace { set, rank, ranks: members.len() as u32 });
        }
    }
    Arc::new(Group { name: "pair".into(), number, line: 0, members: Members::Listed(sets, places) })
}

/// Measures the sweep's largest size. `None` in a process that does not report for the job.
pub fn run(sweep: &Sweep, devices: &LocalDevices) -> Result<Option<Results>, BadInput> {
    let hosts = hosts(devices)?;
    let ranks = devices.ranks();
    let rounds = rounds(hosts.len());
    let in_pair = 2 * hosts[0].ranks.len() as u32;
    let call = sweep.call(sweep.sizes.iter().copied().max().unwrap_or(0), in_pair, false);
    call.operation(in_pair).validate(in_pair)?;
    let iterations = sweep.iterations.unwrap_or(usual_iterations(call.size));
    let mut workload = Workload::empty(ranks);
    for (number, pairs) in rounds.iter().enumerate() {
        let group = group(number as u32 + 1, pairs, &hosts, ranks);
        workload.steps.push(Step::Group(group.clone()));
        let site = CallSite { number, line: 0, group, stream: 0, calls: vec![call], buffer: None };
        let site = Arc::new(site);
        workload.steps.extend(sweep.steps(&site, iterations, REPEATS, BenchStep::Clock));
        workload.steps.push(Step::Destroy(site.group.name.clone()));
        workload.sites.push(site);
    }
    let Some(run) = devices.run("bench", &workload, Default::default(), true, None)? else {
        return Ok(None);
    };
    let untimed = sweep.untimed_marks();
    let calls = iterations * sweep.graph_launches.max(1);
    let measure = |round: usize, pair: [usize; 2]| {
        let marks = &run.records[hosts[pair[0]].ranks[0] as usize].marks;
        let marks = marks.chunks_exact(untimed + 2 * REPEATS).nth(round)?;
        let time_us = median_us(&marks[untimed..]) / calls as f64;
        let busbw_gbs = call.size as f64 * sweep.collective.bus_factor(in_pair) / time_us / 1e3;
        let machines = pair.map(|host| hosts[host].name.clone());
        Some(Pair { machines, round: round + 1, time_us, busbw_gbs, slow: false })
    };
    let planned = rounds.iter().enumerate().flat_map(|(at, all)| all.iter().map(move |&p| (at, p)));
    let mut pairs: Vec<_> = planned.filter_map(|(round, pair)| measure(round, pair)).collect();
    pairs.sort_by(|a, b| b.time_us.total_cmp(&a.time_us));
    let healthy_us = pairs.get(pairs.len() * 3 / 4).map_or(0.0, |pair| pair.time_us);
    for pair in pairs.iter_mut() {
        pair.slow = pair.time_us * HEALTHY_SHARE > healthy_us;
    }
    let failure = ringwright_reports::diagnose(&run, &workload.sites).1;
    let is_slow = |name: &String| {
        failure.is_none() && pairs.iter().all(|pair| pair.slow || !pair.machines.contains(name))
    };
    let slow_machines = hosts.iter().map(|host| host.name.clone()).filter(is_slow).collect();
    let collective = sweep.collective.to_string();
    let size_bytes = call.size;
    Ok(Some(Results { schema: SCHEMA, collective, size_bytes, pairs, slow_machines, failure }))
}

impl Results {
    pub fn is_healthy(&self) -> bool {
        self.failure.is_none() && !self.pairs.iter().any(|pair| pair.slow)
    }
}

impl fmt::Display for Results {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let size = ringwright_types::units::Bytes(self.size_bytes);
        writeln!(f, "{} of {size} on each pair of machines, slowest first", self.collective)?;
        let mut table = Table::new([
            left("machine"),
            left("and"),
            right("round"),
            right("time (µs)"),
            right("busbw (GB/s)"),
            left(""),
        ]);
        for Pair { machines: [a, b], round, time_us, busbw_gbs, slow } in &self.pairs {
            let time = format!("{time_us:.1}");
            let rate = format!("{busbw_gbs:.3}");
            table.row(&[a, b, round, &time, &rate, &if *slow { "slow" } else { "" }]);
        }
        write!(f, "{table}")?;
        match (&self.failure, &self.slow_machines[..]) {
            (Some(failure), _) => writeln!(f, "Failed: {}", failure.cause),
            _ if self.is_healthy() => writeln!(f, "No pair is slow."),
            (_, []) => writeln!(f, "No machine is slow in all of its pairs; suspect the network."),
            (_, slow) => writeln!(f, "Slow in every pair: {}", slow.join(", ")),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    #[test]
    fn every_pair_meets_once_and_nobody_twice_in_a_round() {
        for machines in 2..20 {
            let rounds = super::rounds(machines);
            let pairs: Vec<_> = rounds.concat();
            assert_eq!(rounds.len(), machines.next_multiple_of(2) - 1);
            assert_eq!(pairs.len(), machines * (machines - 1) / 2);
            assert_eq!(BTreeSet::from_iter(&pairs).len(), pairs.len());
            assert!(
                rounds.iter().all(|all| BTreeSet::from_iter(all.concat()).len() == 2 * all.len())
            );
        }
    }
}
