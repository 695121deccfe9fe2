//! One suite of test bodies, run on every device. Tests are named `target::ranks::body`, and those
//! whose hardware is missing are reported as ignored.
//!
//! The whole matrix takes long, so a run without a filter takes a covering set: each body runs once
//! on each target, with rank counts in rotation. `CONFORMANCE_MATRIX=full` or a filter gives all.

mod collectives;
mod driver;
mod failures;
mod fixture;
mod job;
mod launches;
mod lifecycle;
#[path = "../common/machines.rs"]
mod machines;
mod network;
mod numbers;
mod nvlink;
#[path = "../common/plugin.rs"]
mod plugin;
mod raw_rank;
mod reference;
mod registration;
mod streams;
mod target;
mod windows;

use std::collections::{BTreeMap, HashSet};

use fixture::Fixture;
use job::Job;
use libtest_mimic::{Arguments, Trial};
use machines::{LIBFABRIC, Machines};
use plugin::CopyPlugin;
use ringwright_runtime::Backend;
use target::{Hardware, MANY_PROCESSES, TARGETS, TWO_FULL_NODES, Target};

type Body = (&'static str, fn(&Fixture));

macro_rules! bodies {
    ($($module:ident::$body:ident),+ $(,)?) => { &[$((stringify!($body), $module::$body as fn(&Fixture))),+] };
}

const ANY_RANKS: &[Body] = bodies![
    collectives::every_collective_on_the_chosen_path,
    collectives::every_collective_staged,
    collectives::every_algorithm,
    collectives::every_algorithm_across_nodes,
    collectives::ranks_that_are_dealt_out_to_nodes_in_turn,
    collectives::grouped_sends_and_receives,
    collectives::uneven_all_to_all,
    numbers::every_type_and_reduction,
    numbers::payloads_like_flags_while_counters_wrap,
    streams::a_first_collective_inside_a_capture,
    streams::calls_follow_a_communicator_across_streams,
    lifecycle::split_by_colour_and_key,
    failures::invalid_calls_enqueue_nothing,
];

const SEVERAL_RANKS: &[Body] = bodies![
    numbers::special_values,
    numbers::arbitrary_bits_round_as_on_the_processor,
    numbers::the_same_bits_on_every_path_and_run,
    collectives::small_sends_do_not_wait_for_their_receives,
    streams::two_communicators_contend_for_the_pool,
    streams::a_barrier_waits_for_everyone,
    streams::a_graph_made_while_a_call_waits_replays,
    streams::graphs_come_and_go_while_a_call_waits,
    lifecycle::a_tight_budget_degrades,
    lifecycle::survivors_shrink_around_a_dead_rank,
    failures::a_mismatch_is_an_error_on_every_rank,
    failures::abort_ends_every_wait,
    failures::an_absent_rank_is_named_at_the_deadline,
    failures::a_departed_rank_fails_its_peers_at_once,
];

const TWO_RANKS: &[Body] = bodies![collectives::more_than_2_to_the_31_elements];

/// These drive all ranks from one place, or count on comm buffers in a device's memory.
const ONE_PROCESS: &[Body] =
    bodies![streams::one_thread_drives_every_rank, lifecycle::memory_is_small_and_all_returned];
const ONE_PROCESS_SEVERAL_RANKS: &[Body] =
    bodies![lifecycle::set_up_is_polled_from_any_thread_and_can_be_given_up];
/// Host-driven plans have their comm buffers in host memory, which no budget covers.
const WHOLE_PLANS: &[Body] = bodies![lifecycle::too_small_a_budget_is_refused];

const SHARED_MEMORY: &[Body] = bodies![lifecycle::a_failed_probe_moves_every_rank_to_host_memory];

const ONE_NODE: &[Body] = bodies![
    collectives::whole_vectors_on_few_channels,
    streams::each_call_reads_what_the_one_before_has_written
];

const REGISTRATION: &[Body] = bodies![
    registration::registered_buffers_go_direct_whoever_else_has_registered,
    registration::vmm_memory_is_registered_until_a_piece_is_replaced,
    registration::captured_calls_register_their_buffers_for_as_long_as_the_graph,
];

const FEW_PROCESSES: &[Body] = bodies![
    registration::registrations_are_bounded_and_end_with_their_memory,
    windows::a_window_whose_memory_is_replaced_is_not_used,
    windows::no_rank_has_a_window_if_one_cannot_share_its_buffer,
];

const WINDOWS: &[Body] = bodies![
    windows::puts_arrive_before_their_signals_also_in_graphs,
    windows::a_put_after_a_wait_passes_on_what_has_arrived,
    windows::bad_one_sided_calls_are_refused,
    windows::a_wait_for_a_signal_names_its_peer_at_the_deadline,
    windows::copy_engines_run_collectives_without_a_kernel,
    windows::copy_engines_end_their_waits_after_a_failure,
];

const LAUNCHES: &[Body] = bodies![
    launches::a_group_of_collectives_is_one_launch_and_keeps_its_order,
    launches::grouped_receives_start_with_whichever_sender_comes,
];

const TRAFFIC: &[Body] = bodies![network::only_a_nodes_share_of_an_all_reduce_leaves_it];

const MULTICAST: &[Body] = bodies![
    nvlink::large_sums_go_through_the_switch,
    nvlink::sums_in_the_switch_replay_among_other_calls,
    nvlink::the_switch_sums_only_what_it_is_asked_to,
    nvlink::failures_end_a_sum_in_the_switch,
    nvlink::a_tight_budget_leaves_the_sums_to_the_gpus,
];
const EARLY_LAUNCHES: &[Body] = bodies![launches::early_launches_can_be_turned_off];
const MULTICAST_FAULTS: &[Body] = bodies![nvlink::a_failed_multicast_leaves_the_sums_to_the_gpus];
const WITHOUT_MULTICAST: &[Body] = bodies![nvlink::nvls_that_cannot_be_had_draws_a_warning];
const DOMAINS: &[Body] = bodies![
    nvlink::a_domains_ranks_need_no_network,
    nvlink::a_failed_domain_moves_every_rank_to_the_network,
];

/// Tells a process of a job which test it is part of.
const TEST_VARIABLE: &str = "CONFORMANCE_TEST";

fn bodies(target: Target, ranks: u32) -> impl Iterator<Item = Body> {
    let is_plain = target.machines.is_none()
        && !target.spans_nodes()
        && target.hardware != Hardware::HostDrivenHost;
    // The last rank, which tests break, must have one too.
    let has_local_peers = target.machines.is_none_or(|machines| 2 * machines <= ranks)
        && target.pretended_nodes_of.is_none();
    let is_one_node = target.machines.is_none_or(|count| count == 1) && !target.spans_nodes();
    // Without NVLS, a node with multicast is like any other.
    let is_only_for_nvls = target.has_multicast && is_one_node;
    let is_whole_suite =
        ![TWO_FULL_NODES, MANY_PROCESSES].contains(&target.name) && !is_only_for_nvls;
    let sets = [
        (ANY_RANKS, true),
        (SEVERAL_RANKS, ranks > 1),
        (TWO_RANKS, ranks == 2),
        (ONE_PROCESS, is_plain),
        (ONE_PROCESS_SEVERAL_RANKS, is_plain && ranks > 1),
        (
            WHOLE_PLANS,
            is_plain && ranks > 1 && target.hardware != Hardware::Real(Backend::LevelZero),
        ),
        (ONE_NODE, ranks > 1 && is_one_node && target.transport.is_none()),
        (FEW_PROCESSES, target.name == "cuda_processes"),
        (WINDOWS, ["cuda", "cuda_processes"].contains(&target.name) && (2..=8).contains(&ranks)),
        (LAUNCHES, ["cuda", "hip"].contains(&target.name) && (2..=4).contains(&ranks)),
        (SHARED_MEMORY, ranks > 1 && has_local_peers && target.transport.is_none()),
    ];
    let counts_traffic = target.machines > Some(1)
        && target.hardware == Hardware::Real(Backend::Cuda)
        && target.domain_gpus.is_none_or(|gpus| gpus < ranks);
    let nvlink_sets = [
        (MULTICAST, target.has_multicast || target.hardware == Hardware::Sim && ranks >= 4),
        (MULTICAST_FAULTS, target.has_multicast),
        (EARLY_LAUNCHES, target.name == "cuda_nvls"),
        (WITHOUT_MULTICAST, ["host", "cuda"].contains(&target.name) && ranks == 4),
        (DOMAINS, target.domain_gpus.is_some()),
    ];
    let sets = sets.map(|(set, applies)| (set, applies && is_whole_suite)).into_iter();
    let registers = ["cuda_processes", MANY_PROCESSES].contains(&target.name);
    sets.chain([(TRAFFIC, counts_traffic), (REGISTRATION, registers)])
        .chain(nvlink_sets)
        .filter(|set| set.1)
        .flat_map(|set| set.0.iter().copied())
}

/// The names of the tests in the covering set.
fn covering_set() -> HashSet<String> {
    let mut choices = BTreeMap::<(&str, &str), Vec<String>>::new();
    for &target in TARGETS {
        for &ranks in target.rank_counts {
            for (body, _) in bodies(target, ranks) {
                // The targets with several machines differ only in their networks.
                let kind = match target.hardware {
                    _ if !target.spans_nodes() => target.name,
                    Hardware::Real(Backend::Cuda) => "gpus across nodes",
                    _ => "machines",
                };
                let is_repeated = body == TWO_RANKS[0].0
                    && !["host", "cuda", "hip", "level_zero"].contains(&kind);
                if !is_repeated {
                    choices
                        .entry((kind, body))
                        .or_default()
                        .push(format!("{}::{ranks}::{body}", target.name));
                }
            }
        }
    }
    choices
        .into_values()
        .enumerate()
        .map(|(index, names)| names[index % names.len()].clone())
        .collect()
}

/// A process chooses its networks once, so each test of one has processes of its own.
fn run_processes(name: &str, target: Target, ranks: u32) {
    let mut command = std::process::Command::new(std::env::current_exe().unwrap());
    command.env(TEST_VARIABLE, name);
    if target.network == "libfabric" {
        command.envs(LIBFABRIC.iter().copied());
    }
    let plugin = target.uses_plugin().then(|| CopyPlugin::build(11));
    if let Some(plugin) = &plugin {
        command
            .env("NCCL_NET_PLUGIN", std::env::var("CONFORMANCE_PLUGIN").unwrap_or(plugin.path()));
    }
    command.envs(target.driver_settings(ranks));
    let processes = if target.machines.is_some() { ranks } else { 1 };
    Machines::new(target.machines.unwrap_or(1)).launch(&command, processes).finish();
}

/// So that a driver's leak checker can tell what is left.
fn close_gpus() {
    for gpus in fixture::GPUS.lock().iter_mut() {
        gpus.clear();
    }
    ringwright_net::drain();
}

fn main() {
    ringwright_runtime::internal::ask_for_all_queues();
    let mut arguments = Arguments::from_args();
    let mut trials = Vec::new();
    let own_test = std::env::var(TEST_VARIABLE).ok();
    for &target in TARGETS {
        let is_missing = own_test.is_none() && !target.is_present();
        for &ranks in target.rank_counts {
            for (name, body) in bodies(target, ranks) {
                let name = format!("{}::{ranks}::{name}", target.name);
                if own_test.as_ref() == Some(&name) {
                    let job = target.machines.map(|_| &*Box::leak(Box::new(Job::join())));
                    body(&Fixture::new(target, ranks, job));
                    if let Some(job) = job {
                        job.wait();
                    }
                    return close_gpus();
                }
                let trial = Trial::test(name.clone(), move || {
                    if target.machines.is_some() || target.spans_nodes() || target.needs_stand_in()
                    {
                        run_processes(&name, target, ranks);
                    } else {
                        body(&Fixture::new(target, ranks, None));
                    }
                    Ok(())
                });
                trials.push(trial.with_ignored_flag(is_missing));
            }
        }
    }
    let is_full = std::env::var("CONFORMANCE_MATRIX").is_ok_and(|matrix| matrix == "full");
    if !is_full && arguments.filter.is_none() {
        let covering = covering_set();
        trials.retain(|trial| covering.contains(trial.name()));
    }
    // Each test has the device to itself, as its memory checks and its resident kernels need.
    arguments.test_threads = Some(1);
    let conclusion = libtest_mimic::run(&arguments, trials);
    close_gpus();
    conclusion.exit();
}
