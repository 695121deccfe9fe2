//! One suite of test bodies, run on every device. Tests are named `target::ranks::body`, and those
//! whose hardware is missing are reported as ignored.

mod collectives;
mod failures;
mod lifecycle;
mod numbers;
mod reference;
mod rig;
mod streams;

use libtest_mimic::{Arguments, Trial};
use rig::{Rig, Target};

type Body = (&'static str, fn(&Rig));

macro_rules! bodies {
    ($($module:ident::$body:ident),+ $(,)?) => { &[$((stringify!($body), $module::$body as fn(&Rig))),+] };
}

const ANY_RANKS: &[Body] = bodies![
    collectives::every_collective_on_the_chosen_path,
    collectives::every_collective_staged,
    collectives::every_algorithm,
    collectives::every_algorithm_across_nodes,
    collectives::grouped_sends_and_receives,
    collectives::uneven_all_to_all,
    numbers::every_type_and_reduction,
    numbers::payloads_like_flags_while_counters_wrap,
    streams::a_first_collective_inside_a_capture,
    streams::one_thread_drives_every_rank,
    streams::calls_follow_a_communicator_across_streams,
    lifecycle::split_by_colour_and_key,
    lifecycle::memory_is_small_and_all_returned,
    failures::invalid_calls_enqueue_nothing,
];

const SEVERAL_RANKS: &[Body] = bodies![
    numbers::special_values,
    numbers::the_same_bits_on_every_path_and_run,
    streams::two_communicators_contend_for_the_pool,
    streams::a_barrier_waits_for_everyone,
    streams::graphs_come_and_go_while_a_call_waits,
    lifecycle::a_tight_budget_degrades_then_refuses,
    lifecycle::survivors_shrink_around_a_dead_rank,
    lifecycle::set_up_is_polled_from_any_thread_and_can_be_given_up,
    lifecycle::a_failed_probe_moves_every_rank_to_host_memory,
    failures::a_mismatch_is_an_error_on_every_rank,
    failures::abort_ends_every_wait,
    failures::an_absent_rank_is_named_at_the_deadline,
    failures::a_departed_rank_fails_its_peers_at_once,
];

const TWO_RANKS: &[Body] = bodies![collectives::more_than_2_to_the_31_elements];

fn main() {
    ringwright_runtime::internal::ask_for_all_queues();
    let mut arguments = Arguments::from_args();
    // Each test has the device to itself, as its memory checks and its resident kernels need.
    arguments.test_threads = Some(1);
    let mut trials = Vec::new();
    for target in Target::ALL {
        let missing = !target.is_present();
        for &ranks in target.rank_counts() {
            let several = if ranks > 1 { SEVERAL_RANKS } else { &[] };
            let two = if ranks == 2 { TWO_RANKS } else { &[] };
            for &(name, body) in ANY_RANKS.iter().chain(several).chain(two) {
                let run = move || {
                    body(&Rig::new(target, ranks));
                    Ok(())
                };
                trials.push(
                    Trial::test(format!("{}::{ranks}::{name}", target.name()), run)
                        .with_ignored_flag(missing),
                );
            }
        }
    }
    libtest_mimic::run(&arguments, trials).exit();
}
