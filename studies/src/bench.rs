//! A size sweep of one collective, with the definitions and the table of nccl-tests.
//!
//! The sweep is a workload like any other. A measurement is the host's time from one barrier of
//! all ranks to the next, with a batch of calls and a wait for them in between.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use ringwright_reports::{Failure, html};
use ringwright_runner::{LocalDevices, Outcome, RunResult, SimOptions};
use ringwright_scenarios::Scenario;
use ringwright_text::{BadInput, SCHEMA};
use ringwright_types::operation::{Collective, DataType, ReduceOp};
use ringwright_types::units::MIB;
use ringwright_workloads::{Action, BenchStep, Call, CallSite, Group, Step, Workload};
use serde::Serialize;

/// Real measurements are the median of this many.
pub const REPEATS: usize = 5;

pub fn usual_iterations(size: u64) -> u64 {
    if size <= 2 * MIB { 200 } else { 10 }
}

/// The median time between the marks of each pair, in microseconds.
pub fn median_us(marks: &[Duration]) -> f64 {
    let mut times: Vec<_> = marks.chunks(2).map(|pair| pair[1] - pair[0]).collect();
    times.sort();
    times[times.len() / 2].as_nanos() as f64 / 1e3
}

#[derive(Clone, Debug)]
pub struct Sweep {
    pub collective: Collective,
    pub sizes: Vec<u64>,
    pub data_type: DataType,
    pub op: ReduceOp,
    pub root: u32,
    /// Calls in a batch; `None` suits them to the size.
    pub iterations: Option<u64>,
    pub warm_up: u64,
    /// Captures the batch and replays it this often; 0 launches each call.
    pub graph_launches: u64,
    pub check: bool,
}

#[derive(Clone, Debug, Serialize)]
pub struct Results {
    pub schema: u32,
    pub collective: String,
    pub ranks: u32,
    pub hardware: String,
    pub library: String,
    /// The device's own copy, in bytes read plus bytes written. Only real runs have it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub copy_gbs: Option<f64>,
    /// How the ranks' large messages travelled. Only real runs have it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub transport: Option<String>,
    pub rows: Vec<Row>,
    pub failure: Option<Failure>,
    pub warnings: Vec<String>,
    #[serde(skip)]
    sweep: Sweep,
    #[serde(skip)]
    checked: bool,
}

#[derive(Clone, Debug, Serialize)]
pub struct Row {
    pub size_bytes: u64,
    pub count: u64,
    #[serde(flatten)]
    pub out_of_place: Figures,
    pub in_place: Figures,
    pub algorithm: String,
    pub path: String,
}

#[derive(Clone, Copy, Debug, Serialize)]
pub struct Figures {
    pub time_us: f64,
    pub algbw_gbs: f64,
    pub busbw_gbs: f64,
    pub wrong: u64,
}

/// A sweep's workload, and the calls in each measurement of each site.
struct Script {
    workload: Workload,
    calls: Vec<u64>,
    repeats: usize,
}

impl Sweep {
    pub fn simulate(&self, scenario: &Scenario, options: &SimOptions) -> Result<Results, BadInput> {
        // The simulator has no noise to average out, only the start of a batch to amortise.
        let sweep = Self { warm_up: 0, check: options.check, ..self.clone() };
        let mut all = None::<Results>;
        // Nothing else takes a different time in place.
        let placements = if options.check || self.collective == Collective::AllToAll {
            &[false, true][..]
        } else {
            &[false]
        };
        for (done, &size) in self.sizes.iter().enumerate() {
            if let Some(report_progress) = &options.progress {
                report_progress(done as f64 / self.sizes.len() as f64);
            }
            let one = Self { sizes: vec![size], ..sweep.clone() };
            let options = SimOptions { progress: None, ..options.clone() };
            let script = one.script(scenario.workload.ranks, 1, placements, |size| {
                if size <= 16 * MIB { 20 } else { 4 }
            })?;
            let fidelity =
                options.pick_fidelity(&script.workload, ringwright_runner::EXACT_STEPS / 20.0);
            let results = sweep.results(
                &script,
                &ringwright_runner::simulate_workload(
                    scenario,
                    &script.workload,
                    &options,
                    fidelity,
                    true,
                )?,
            );
            let rows =
                all.into_iter().flat_map(|earlier| earlier.rows).chain(results.rows).collect();
            all = Some(Results {
                rows,
                warnings: [scenario.simulation_warnings(), results.warnings].concat(),
                ..results
            });
            if all.as_ref().is_some_and(|all| all.failure.is_some()) {
                break;
            }
        }
        all.ok_or_else(|| BadInput("a sweep needs a size".into()))
    }

    /// The collective that carries the workload's largest message, from 4 KiB to 4 GiB.
    pub fn typical_of(scenario: &Scenario) -> Self {
        let calls = scenario
            .workload
            .sites
            .iter()
            .flat_map(|site| &site.calls)
            .filter(|call| call.size > 0);
        let collective =
            calls.max_by_key(|call| call.size).map_or(Collective::AllReduce, Call::collective);
        let least = 4 * u64::from(collective.blocks(scenario.workload.ranks));
        let sizes =
            (12..=32).step_by(2).map(|power| 1 << power).filter(|&size| size >= least).collect();
        Self::plain(collective, sizes)
    }

    /// Sums of f32, launched one by one and not checked.
    pub fn plain(collective: Collective, sizes: Vec<u64>) -> Self {
        Self {
            collective,
            sizes,
            data_type: DataType::F32,
            op: ReduceOp::Sum,
            root: 0,
            iterations: None,
            warm_up: 0,
            graph_launches: 0,
            check: false,
        }
    }

    /// `None` in a process that does not report for the job.
    pub fn run(&self, devices: &LocalDevices) -> Result<Option<Results>, BadInput> {
        let script = self.script(devices.ranks(), REPEATS, &[false, true], usual_iterations)?;
        let results = |run: RunResult| Results {
            transport: run.records[0].transport.clone(),
            copy_gbs: crate::copy_rate::measure(devices.context_of(0)).ok(),
            ..self.results(&script, &run)
        };
        Ok(devices.run("bench", &script.workload, Default::default(), true, None)?.map(results))
    }

    /// A workload with one site for each size.
    pub fn out_of_place_workload(&self, ranks: u32) -> Result<Workload, BadInput> {
        self.script(ranks, 1, &[false], usual_iterations).map(|script| script.workload)
    }

    /// As in nccl-tests, a size is rounded down to whole elements for every rank.
    pub fn call(&self, size: u64, ranks: u32, in_place: bool) -> Call {
        let &Self { collective, data_type, op, root, .. } = self;
        let call =
            Call { action: Action::Collective(collective), size, data_type, op, root, in_place };
        Call { size: call.operation(ranks).size(ranks), ..call }
    }

    fn script(
        &self,
        ranks: u32,
        repeats: usize,
        placements: &[bool],
        usual_iterations: fn(u64) -> u64,
    ) -> Result<Script, BadInput> {
        if self.root >= ranks {
            return Err(BadInput(format!("root {} is not one of the {ranks} ranks", self.root)));
        }
        let world = Group::world(ranks);
        let mut script = Script { workload: Workload::empty(ranks), calls: Vec::new(), repeats };
        for (size, in_place) in self
            .sizes
            .iter()
            .flat_map(|&size| placements.iter().map(move |&in_place| (size, in_place)))
        {
            let site = Arc::new(CallSite {
                number: script.calls.len(),
                line: 0,
                group: world.clone(),
                stream: 0,
                calls: vec![self.call(size, ranks, in_place)],
                buffer: None,
            });
            let iterations = self.iterations.unwrap_or(usual_iterations(size));
            script.workload.steps.extend(self.steps(&site, iterations, repeats, BenchStep::Mark));
            script.calls.push(iterations * self.graph_launches.max(1));
            script.workload.sites.push(site);
        }
        Ok(script)
    }

    /// `stop` is what ends a measurement.
    pub fn steps(
        &self,
        site: &Arc<CallSite>,
        iterations: u64,
        repeats: usize,
        stop: BenchStep,
    ) -> Vec<Step> {
        let call = Step::Call(site.clone());
        let name = Arc::<str>::from("batch");
        let repeat = |times, step: &Step| Step::Repeat { times, steps: vec![step.clone()] };
        let verify = self.check.then(|| Step::Bench(BenchStep::Verify(site.clone())));
        let mark = Step::Bench(BenchStep::Mark);
        let mut steps = vec![Step::Bench(BenchStep::Prepare(site.clone())), call.clone()];
        steps.extend(verify.clone());
        steps.push(repeat(self.warm_up, &call));
        let mut batch = repeat(iterations, &call);
        if self.graph_launches > 0 {
            // A driver may wait for all kernels when it makes a graph, so none may wait for a rank.
            let capture = Step::Capture { name: name.clone(), stream: 0, steps: vec![batch] };
            steps.extend([Step::Sync, mark.clone(), capture, mark.clone()]);
            batch = repeat(self.graph_launches, &Step::Replay { name, stream: 0 });
        }
        // Verifying poisons the output, so the last check is of the timed calls alone. In place,
        // only the first call has the inputs for which the result is known.
        let recheck = if site.calls[0].in_place { None } else { verify };
        if self.warm_up > 0 {
            steps.extend(recheck.clone());
        }
        for _ in 0..repeats {
            steps.extend([
                Step::Sync,
                mark.clone(),
                batch.clone(),
                Step::Sync,
                Step::Bench(stop.clone()),
            ]);
        }
        steps.extend(recheck);
        steps
    }

    /// The marks of a site that come before those of its measurements.
    pub fn untimed_marks(&self) -> usize {
        if self.graph_launches > 0 { 2 } else { 0 }
    }

    fn results(&self, script: &Script, run: &RunResult) -> Results {
        let records = &run.records;
        let Workload { ranks, sites, .. } = &script.workload;
        let untimed = self.untimed_marks();
        let measurements =
            records[0].marks.chunks_exact(untimed + 2 * script.repeats).zip(sites).map(
                |(marks, site)| {
                    let time_us = median_us(&marks[untimed..]) / script.calls[site.number] as f64;
                    let algbw_gbs =
                        if time_us > 0.0 { site.calls[0].size as f64 / time_us / 1e3 } else { 0.0 };
                    let wrong = records.iter().map(|record| record.sites[site.number].wrong).sum();
                    (
                        site,
                        Figures {
                            time_us,
                            algbw_gbs,
                            busbw_gbs: algbw_gbs * self.collective.bus_factor(*ranks),
                            wrong,
                        },
                    )
                },
            );
        let mut measurements = measurements.peekable();
        let row = || {
            let (site, out_of_place) = measurements.next()?;
            let in_place = measurements
                .next_if(|(site, _)| site.calls[0].in_place)
                .map_or(out_of_place, |next| next.1);
            let call = site.calls[0];
            let method = records[0].sites[site.number].method?;
            let algorithm = method.algorithm.to_string();
            let path = method.path.to_string();
            Some(Row {
                size_bytes: call.size,
                count: call.operation(*ranks).count,
                out_of_place,
                in_place,
                algorithm,
                path,
            })
        };
        let (outcome, failure) = ringwright_reports::diagnose(run, sites);
        Results {
            schema: SCHEMA,
            collective: self.collective.to_string(),
            ranks: *ranks,
            hardware: run.setting.clone(),
            library: run.library().into(),
            copy_gbs: None,
            transport: None,
            rows: std::iter::from_fn(row).collect(),
            failure: if outcome == Outcome::Completed { None } else { failure },
            warnings: run.warnings(),
            sweep: self.clone(),
            checked: self.check,
        }
    }
}

impl fmt::Display for Results {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Sweep { collective, data_type, op, root, graph_launches, .. } = self.sweep;
        let graph = if graph_launches > 0 { ", graph replay" } else { "" };
        writeln!(
            f,
            "# {collective}: {} ranks on {} with {}{graph}",
            self.ranks, self.hardware, self.library
        )?;
        if let Some(transport) = &self.transport {
            writeln!(f, "# Transport: {transport}")?;
        }
        if let Some(rate) = self.copy_gbs {
            writeln!(f, "# Device copy rate: {rate:.0} GB/s, read plus written")?;
        }
        for warning in self.warnings.iter() {
            writeln!(f, "# Warning: {warning}")?;
        }
        writeln!(f, "#\n#{:>73}{:>31}", "out-of-place", "in-place")?;
        let mut line = |lead: &str, cells: [&dyn fmt::Display; 5], figures: [[String; 4]; 2]| {
            let [size, count, kind, op, root] = cells.map(ToString::to_string);
            write!(f, "{lead}{size:>11}  {count:>12}  {kind:>8}  {op:>6}  {root:>6}")?;
            for [time, alg, bus, wrong] in figures.iter() {
                write!(f, "  {time:>8}  {alg:>7}  {bus:>7} {wrong:>6}")?;
            }
            writeln!(f)
        };
        let twice = |words: [&str; 4]| [(); 2].map(|()| words.map(String::from));
        line(
            "#",
            [&"size", &"count", &"type", &"redop", &"root"],
            twice(["time", "algbw", "busbw", "#wrong"]),
        )?;
        line("#", [&"(B)", &"(elements)", &"", &"", &""], twice(["(us)", "(GB/s)", "(GB/s)", ""]))?;
        let op = if collective.reduces() { op.name() } else { "none" };
        let root = if collective.has_root() { i64::from(root) } else { -1 };
        for row in &self.rows {
            let figures = [row.out_of_place, row.in_place].map(|each| {
                let wrong = if self.checked { each.wrong.to_string() } else { "N/A".into() };
                [
                    format!("{:.2}", each.time_us),
                    format!("{:.2}", each.algbw_gbs),
                    format!("{:.2}", each.busbw_gbs),
                    wrong,
                ]
            });
            line(" ", [&row.size_bytes, &row.count, &data_type, &op, &root], figures)?;
        }
        let all = || self.rows.iter().flat_map(|row| [row.out_of_place, row.in_place]);
        if let Some(failure) = &self.failure {
            writeln!(f, "# Failed: {}", failure.cause)?;
        } else if self.checked {
            writeln!(f, "# Out of bounds values : 0 OK")?;
        }
        writeln!(
            f,
            "# Avg bus bandwidth    : {:.4}",
            all().map(|each| each.busbw_gbs).sum::<f64>() / all().count().max(1) as f64
        )
    }
}

impl Results {
    pub fn bandwidths(&self) -> html::Sweep {
        let bandwidth = |row: &Row| html::Bandwidth {
            size_bytes: row.size_bytes,
            busbw_gbs: row.out_of_place.busbw_gbs,
        };
        let rows = self.rows.iter().map(bandwidth).collect();
        html::Sweep { collective: self.sweep.collective, ranks: self.ranks, rows }
    }
}
