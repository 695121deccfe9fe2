//! Searches a training job's layouts.

use ringwright_runner::SimOptions;
use ringwright_scenarios::{Scenario, workload_of};
use ringwright_text::table::{left, right};
use ringwright_text::{BadInput, Table};
use ringwright_types::units::{Bytes, microseconds};
use ringwright_workloads::ModelUse;
use ringwright_workloads::model::training::{ContextMethod, Layout, Schedule, Training};

use super::{Choice, Pins, Progress, Search, divisors, on_all_cores, vary};
use crate::simulate;

pub const KEYS: &[&str] =
    &["tp", "pp", "dp", "cp", "ep", "etp", "vp", "schedule", "zero", "shard", "cp_method"];
/// Context parallelism is tried while it leaves a rank this many tokens.
const LEAST_TOKENS: u64 = 4096;
/// Layouts are simulated this many at a time, until as many fit or `MOST_SIMULATED` have been.
const WANTED: usize = 12;
const MOST_SIMULATED: usize = 48;
/// This many of the layouts with the least work for a rank have their whole schedule estimated.
const MOST_ESTIMATED: usize = 400;

fn layouts(job: &Training, scenario: &Scenario, pins: &Pins) -> Vec<Layout> {
    let cluster = &scenario.cluster;
    let ranks = u64::from(cluster.ranks());
    let node = u64::from(cluster.node(0).gpus);
    let stated = job.layout;
    let has_experts = job.model.experts() > 1;
    let is_long = |cp: &u64| *cp == 1 || cp.is_power_of_two() && job.sequence / cp >= LEAST_TOKENS;
    let mut all = vec![stated];
    all = vary(all, |_| pins.or("tp", stated.tp, divisors(node)), |to, tp| to.tp = tp);
    all = vary(all, |of| pins.or("pp", stated.pp, divisors(ranks / of.tp)), |to, pp| to.pp = pp);
    let contexts = |of: &Layout| divisors(ranks / of.tp / of.pp).filter(is_long);
    all = vary(all, |of| pins.or("cp", stated.cp, contexts(of)), |to, cp| to.cp = cp);
    let rest = |of: &Layout| [(ranks / of.tp / of.pp / of.cp).max(1)];
    all = vary(all, |of| pins.or("dp", stated.dp, rest(of)), |to, dp| to.dp = dp);
    let methods = |of: &Layout| ContextMethod::ALL.iter().copied().take(of.cp.min(2) as usize);
    all = vary(
        all,
        |of| pins.or("cp_method", stated.cp_method, methods(of)),
        |to, method| to.cp_method = method,
    );
    let expert_ways = || divisors(job.model.experts());
    all = vary(all, |_| pins.or("ep", stated.ep, expert_ways()), |to, ep| to.ep = ep);
    let folded = |of: &Layout| [of.tp].into_iter().chain((has_experts && of.tp > 1).then_some(1));
    all = vary(all, |of| pins.or("etp", stated.etp, folded(of)), |to, etp| to.etp = etp);
    // A pipeline keeps its weights gathered, so sharding them saves nothing there.
    let levels = |of: &Layout| [1].into_iter().chain((of.pp == 1).then_some(3));
    all = vary(all, |of| pins.or("zero", stated.zero, levels(of)), |to, zero| to.zero = zero);
    let shards = |of: &Layout| {
        let within = job.links.domain / of.tp;
        let is_hybrid = of.zero == 3 && (2..of.dp * of.cp).contains(&within);
        let all = [None].into_iter().chain(is_hybrid.then_some(Some(within))).collect();
        if pins.has("shard") || pins.has("zero") { vec![stated.shard] } else { all }
    };
    all = vary(all, shards, |to, shard| to.shard = shard);
    let schedules = || Schedule::ALL.iter().copied();
    all = vary(
        all,
        |_| pins.or("schedule", stated.schedule, schedules()),
        |to, schedule| to.schedule = schedule,
    );
    vary(all, |_| pins.or("vp", stated.vp, [1, 2, 4, 8]), |to, vp| to.vp = vp)
}

/// The seconds of a step, with calls as fast as the links allow.
fn estimate(job: &Training, ranks: u32) -> f64 {
    let workload = workload_of(ModelUse::Training(job.clone()), ranks);
    job.replay(&workload, &job.estimated_times(&workload)).total
}

/// The jobs whose `measure` is least, in order.
fn best(
    jobs: Vec<Training>,
    count: usize,
    progress: Progress,
    measure: impl Fn(&Training) -> Option<f64> + Sync,
) -> Vec<Training> {
    let measures = on_all_cores(&jobs, progress, measure);
    let measured = measures.into_iter().zip(jobs).filter_map(|(value, job)| Some((value?, job)));
    let mut measured = Vec::from_iter(measured);
    measured.sort_by(|a, b| a.0.total_cmp(&b.0));
    measured.into_iter().take(count).map(|each| each.1).collect()
}

pub fn search(
    scenario: &Scenario,
    job: &Training,
    pins: &Pins,
    progress: Progress,
) -> Result<Search, BadInput> {
    let ranks = scenario.cluster.ranks();
    let keeps_stages = pins.has("pp") && pins.has("vp");
    let stage_layers = job.stage_layers.clone().filter(|_| keeps_stages);
    let job = Training { steps: 1, stage_layers, ..job.clone() };
    let with_layout = |layout| Training { layout, ..job.clone() };
    let jobs = layouts(&job, scenario, pins).into_iter().map(with_layout);
    let mut refusal = String::new();
    let is_valid = |job: &Training| job.check(ranks).map_err(|cause| refusal = cause).is_ok();
    let jobs = Vec::from_iter(jobs.filter(is_valid));
    let tried = jobs.len();
    let leanest = on_all_cores(&jobs, &|_| {}, |job| job.leanest_needs().allocated());
    let least_bytes = leanest.into_iter().min().ok_or_else(|| {
        BadInput(format!(
            "no layout divides a global batch of {} among {ranks} ranks; in the last, {refusal}",
            job.global_batch
        ))
    })?;
    let roughly = |job: &Training| job.fits().then(|| job.rough_seconds());
    let jobs = best(jobs, MOST_ESTIMATED, &|done| progress(0.1 * done), roughly);
    let closely = |job: &Training| Some(estimate(job, ranks));
    let jobs = best(jobs, MOST_SIMULATED, &|done| progress(0.1 + 0.2 * done), closely);
    let mut search =
        Search { tried, simulated: 0, layouts: Vec::new(), least_bytes, nearest: None };
    for jobs in jobs.chunks(WANTED) {
        let reports = on_all_cores(jobs, &|done| progress(0.3 + 0.7 * done), |job| {
            let workload = workload_of(ModelUse::Training(job.clone()), ranks);
            simulate(&scenario.with_workload(workload), &SimOptions::default())
        });
        search.simulated += jobs.len();
        for report in reports {
            let report = report?;
            if report.is_success() {
                let headroom_bytes = report.memory.headroom_bytes;
                search.layouts.push(Choice {
                    training: report.training,
                    inference: None,
                    headroom_bytes,
                });
            }
        }
        if 2 * search.layouts.len() >= WANTED {
            break;
        }
    }
    let time = |choice: &Choice| choice.training.as_ref().map_or(0.0, |each| each.step_time_us);
    search.layouts.sort_by(|a, b| time(a).total_cmp(&time(b)));
    Ok(search)
}

pub fn table(choices: &[Choice]) -> Table {
    let all =
        || choices.iter().filter_map(|each| Some((each.training.as_ref()?, each.headroom_bytes)));
    let has_days = all().any(|(figures, _)| figures.days.is_some());
    let has_cost = all().any(|(figures, _)| figures.cost.is_some());
    let keys = ["tp", "pp", "dp", "cp", "ep", "zero"].map(right);
    let words = ["further keys", "recompute"].map(left);
    let figures = ["step", "exposed communication", "MFU", "headroom"].map(right);
    let totals = [has_days.then(|| right("days")), has_cost.then(|| right("cost"))];
    let columns = keys.into_iter().chain(words).chain(figures).chain(totals.into_iter().flatten());
    let mut table = Table::new(columns);
    for (figures, headroom) in all() {
        let Layout { tp, pp, dp, cp, ep, zero, .. } = figures.layout;
        let mut row = Vec::from([tp, pp, dp, cp, ep, zero].map(|ways| ways.to_string()));
        row.extend([
            figures.layout.further_keys().join(", "),
            figures.recompute.clone(),
            microseconds(figures.step_time_us).to_string(),
            microseconds(figures.exposed_communication_us).to_string(),
            format!("{:.0}%", 100.0 * figures.mfu),
            Bytes(headroom).to_string(),
        ]);
        row.extend(figures.days.map(|days| format!("{days:.1}")));
        row.extend(figures.cost.map(|cost| format!("{cost:.0}")));
        table.text_row(&row);
    }
    table
}
