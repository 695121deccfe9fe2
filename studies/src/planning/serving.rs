//! Searches a server's layouts for the most throughput within the scenario's latency limits.

use ringwright_reports::InferenceFigures;
use ringwright_runner::SimOptions;
use ringwright_scenarios::{Expectations, Scenario, workload_of};
use ringwright_text::table::{left, right};
use ringwright_text::{BadInput, Table};
use ringwright_types::units::microseconds;
use ringwright_workloads::ModelUse;
use ringwright_workloads::model::inference::{Inference, Load, Pool};

use super::{Choice, Pins, Progress, Search, divisors, on_all_cores, vary};
use crate::simulate;

pub const KEYS: &[&str] = &["tp", "pp", "ep", "attention_dp", "concurrency"];
const MOST_STAGES: u64 = 8;
/// Attention is divided among at most this many ranks, and experts among at most the second.
const MOST_WAYS: [u64; 2] = [16, 256];

fn pools(server: &Inference, pins: &Pins) -> Vec<Pool> {
    let stated = server.decode;
    let has_experts = server.model.experts() > 1;
    let kinds = || [false].into_iter().chain(has_experts.then_some(true));
    let mut all = vec![stated];
    all = vary(
        all,
        |_| pins.or("attention_dp", stated.attention_dp, kinds()),
        |to, is_set| to.attention_dp = is_set,
    );
    let widths = |of: &Pool| {
        let range = 1 + u64::from(of.attention_dp)..=MOST_WAYS[usize::from(of.attention_dp)];
        divisors(stated.ranks).filter(move |tp| range.contains(tp))
    };
    all = vary(all, |of| pins.or("tp", stated.tp, widths(of)), |to, tp| to.tp = tp);
    let depths = |of: &Pool| divisors(stated.ranks / of.tp).take_while(|&pp| pp <= MOST_STAGES);
    all = vary(all, |of| pins.or("pp", stated.pp, depths(of)), |to, pp| to.pp = pp);
    let ways = |of: &Pool| {
        let divided = (has_experts && of.tp > 1).then_some(of.tp);
        (!of.attention_dp).then_some(1).into_iter().chain(divided)
    };
    vary(all, |of| pins.or("ep", stated.ep, ways(of)), |to, ep| to.ep = ep)
}

/// With as many requests at once as keep the limits.
fn fullest(figures: &InferenceFigures, expect: &Expectations) -> Option<InferenceFigures> {
    let keeps_limits = |figures: &InferenceFigures| figures.breaches(expect).is_empty();
    if keeps_limits(figures) {
        return Some(figures.clone());
    }
    let mut best = None;
    let mut range = 1..figures.speeds?.concurrency;
    while !range.is_empty() {
        let middle = range.start.midpoint(range.end);
        let tried = figures.with_concurrency(middle);
        if keeps_limits(&tried) {
            best = Some(tried);
            range.start = middle + 1;
        } else {
            range.end = middle;
        }
    }
    best
}

/// By how much the layout with the fastest tokens misses the limits.
fn nearest(
    fitting: &[(InferenceFigures, u64)],
    clients: u64,
    expect: &Expectations,
) -> Option<String> {
    let loaded = fitting.iter().map(|(figures, _)| figures.with_concurrency(clients));
    let timed = loaded.filter_map(|figures| Some((figures.speeds?.tpot_us, figures)));
    let (_, fastest) = timed.min_by(|a, b| a.0.total_cmp(&b.0))?;
    let breaches = fastest.breaches(expect).join("; ");
    Some(format!("The fastest is {}. At a concurrency of {clients}, {breaches}", fastest.pool))
}

pub fn search(
    scenario: &Scenario,
    server: &Inference,
    pins: &Pins,
    progress: Progress,
) -> Result<Search, BadInput> {
    let concurrency = server.load.concurrency.filter(|_| pins.has("concurrency"));
    let load = Load { concurrency, ..server.load };
    let with_pool = |decode| Inference { decode, load, ..server.clone() };
    let mut refusal = String::new();
    let mut servers = Vec::from_iter(pools(server, pins).into_iter().map(with_pool));
    servers.retain(|server| server.check().map_err(|cause| refusal = cause).is_ok());
    let tried = servers.len();
    let weights = |server: &Inference| server.weight_bytes(&server.decode);
    let least_bytes = servers.iter().map(weights).min();
    let least_bytes = least_bytes
        .ok_or_else(|| BadInput(format!("no layout is valid; in the last, {refusal}")))?;
    servers.retain(|server| weights(server) < server.gpu.memory);
    let figures_of = |server: &Inference| {
        let workload = workload_of(ModelUse::Inference(server.clone()), scenario.cluster.ranks());
        let mut without_limits = scenario.with_workload(workload);
        without_limits.expect = Expectations { max_ttft: None, max_tpot: None, ..scenario.expect };
        let report = simulate(&without_limits, &SimOptions::default())?;
        let figures = report.inference.clone().filter(|_| report.is_success());
        Ok(figures.map(|figures| (figures, report.memory.headroom_bytes)))
    };
    let fitting = on_all_cores(&servers, progress, figures_of).into_iter();
    let fitting = fitting.filter_map(Result::transpose).collect::<Result<Vec<_>, BadInput>>()?;
    let choice = |(figures, headroom_bytes): &(InferenceFigures, u64)| {
        let figures = fullest(figures, &scenario.expect)?;
        let served = figures.speeds?.concurrency;
        let choice =
            Choice { training: None, inference: Some(figures), headroom_bytes: *headroom_bytes };
        concurrency.is_none_or(|stated| stated <= served).then_some(choice)
    };
    let mut layouts = Vec::from_iter(fitting.iter().filter_map(choice));
    let nearest = if layouts.is_empty() {
        nearest(&fitting, concurrency.unwrap_or(1), &scenario.expect)
    } else {
        None
    };
    let rate = |choice: &Choice| {
        let speeds = choice.inference.as_ref().and_then(|figures| figures.speeds);
        speeds.map_or(0.0, |speeds| speeds.output_tokens_per_second)
    };
    layouts.sort_by(|a, b| rate(b).total_cmp(&rate(a)));
    Ok(Search { tried, simulated: servers.len(), layouts, least_bytes, nearest })
}

pub fn table(choices: &[Choice]) -> Table {
    let keys = [right("tp"), right("pp"), right("ep"), left("attention_dp"), right("concurrency")];
    let figures = ["first token", "each further one", "output tokens a second"].map(right);
    let mut table = Table::new(keys.into_iter().chain(figures));
    let all = choices.iter().filter_map(|choice| choice.inference.as_ref());
    for (pool, speeds) in all.filter_map(|figures| Some((figures.pool, figures.speeds?))) {
        table.row(&[
            &pool.tp,
            &pool.pp,
            &pool.ep,
            &pool.attention_dp,
            &speeds.concurrency,
            &microseconds(speeds.ttft_us),
            &microseconds(speeds.tpot_us),
            &format!("{:.0}", speeds.output_tokens_per_second),
        ]);
    }
    table
}
