//! Jobs of real processes that are killed, stopped, cut off, or called by strangers.

mod commands;
#[path = "../common/mod.rs"]
mod common;
#[path = "../common/machines.rs"]
mod machines;
#[path = "../common/plugin.rs"]
mod plugin;
mod ranks;

use std::io::{Read, Write};
use std::net::TcpStream;
use std::process::Command;
use std::sync::Mutex;
use std::time::Instant;

use commands::*;
use libtest_mimic::{Arguments, Trial};
use machines::{LIBFABRIC, Machines, Processes};
use plugin::CopyPlugin;
use ringwright_os::libraries;
use rustix::process::{Pid, Signal, kill_process};

const ROLE_VARIABLE: &str = "PROCESSES_ROLE";
const ROLES: [(&str, fn()); 3] = [
    ("fail", ranks::reduce_until_failure),
    ("pause", ranks::reduce_after_a_pause),
    ("cycle", ranks::create_and_destroy),
];

fn program(role: &str, variables: &[(&str, &str)]) -> Command {
    let mut command = Command::new(std::env::current_exe().unwrap());
    command.env(ROLE_VARIABLE, role).envs(variables.iter().copied());
    command
}

fn go_on(job: &mut Processes) {
    for child in job.children.iter_mut() {
        drop(child.stdin.take());
    }
}

fn survivors_name_a_killed_rank_and_shrink(machines: u32, variables: &[(&str, &str)]) {
    let machines = Machines::new(machines);
    // The first rank's process is also where the ranks meet.
    for victim in [0, 2] {
        let mut job =
            machines.launch(program("fail", variables).env("RINGWRIGHT_TIMEOUT", "none"), 4);
        assert_eq!(job.lines(4)[0].1.contains("libfabric"), variables == LIBFABRIC);
        job.children[victim].kill().unwrap();
        let start = Instant::now();
        let errors = job.lines(3);
        eprintln!("all survivors knew after {:?}", start.elapsed());
        assert!(
            errors.iter().all(|error| error.1 == format!("rank {victim} has died")),
            "{errors:?}"
        );
        go_on(&mut job);
        assert_eq!(job.end().1, format!("{}\n", 6 - victim).repeat(3));
    }
}

fn a_stopped_rank_is_named_at_the_deadline(machines: u32, variables: &[(&str, &str)]) {
    let machines = Machines::new(machines);
    let job = machines.launch(program("fail", variables).env("RINGWRIGHT_TIMEOUT", "3s"), 2);
    job.lines(2);
    kill_process(Pid::from_child(&job.children[1]), Signal::STOP).unwrap();
    assert_eq!(job.lines(1), [(0, "rank 0 gave up on rank 1 after 3 s".into())]);
}

fn a_cut_link_ends_at_the_deadline(machines: u32, variables: &[(&str, &str)]) {
    let machines = Machines::new(machines);
    let mut job = machines.launch(program("fail", variables).env("RINGWRIGHT_TIMEOUT", "3s"), 2);
    job.lines(2);
    machines.cut(1);
    let gave_up = |rank: u32| (rank, format!("rank {rank} gave up on rank {} after 3 s", 1 - rank));
    assert_eq!(job.lines(2), [0, 1].map(gave_up));
    go_on(&mut job);
    job.finish();
}

fn a_cut_link_ends_without_a_deadline(machines: u32, variables: &[(&str, &str)]) {
    let machines = Machines::new(machines);
    let job = machines.launch(program("fail", variables).env("RINGWRIGHT_TIMEOUT", "none"), 2);
    job.lines(2);
    machines.cut(1);
    assert_eq!(job.lines(2), [0, 1].map(|rank| (rank, format!("rank {} has died", 1 - rank))));
}

/// The loopback ports on which a process of this test listens.
fn ports_of(process: u32) -> Vec<u16> {
    let links = std::fs::read_dir(format!("/proc/{process}/fd")).unwrap().flatten();
    let sockets: Vec<_> = links.flat_map(|link| std::fs::read_link(link.path())).collect();
    let table = std::fs::read_to_string("/proc/net/tcp").unwrap();
    let port = |line: &str| {
        let fields: Vec<_> = line.split_whitespace().collect();
        let is_own =
            fields[3] == "0A" && sockets.contains(&format!("socket:[{}]", fields[9]).into());
        u16::from_str_radix(fields[1].strip_prefix("0100007F:").filter(|_| is_own)?, 16).ok()
    };
    table.lines().filter_map(port).collect()
}

fn strangers_are_dropped_and_disturb_nobody(machines: u32, _: &[(&str, &str)]) {
    let mut job =
        Machines::new(machines).launch(&program("pause", &[("RINGWRIGHT_TRANSPORT", "tcp")]), 3);
    job.lines(3);
    let ports: Vec<_> = job.children.iter().flat_map(|child| ports_of(child.id())).collect();
    // The port at which the id was handed out may have closed by now.
    let call = |port: u16, bytes: &[u8]| {
        let mut stranger = TcpStream::connect(("127.0.0.1", port)).ok()?;
        stranger.write_all(bytes).ok().map(|()| (stranger, bytes.starts_with(b"GET")))
    };
    let words: [&[u8]; 4] =
        [b"", b"hi", b"GET / HTTP/1.1\r\nHost: localhost\r\n\r\n", &[0xff; 4096]];
    let strangers: Vec<_> =
        ports.iter().flat_map(|&port| words.map(|bytes| call(port, bytes))).flatten().collect();
    assert!(strangers.len() >= 3 * words.len());
    for mut stranger in strangers.iter().filter(|each| each.1).map(|each| &each.0) {
        assert!(!matches!(stranger.read(&mut [0]), Ok(1)), "a stranger was answered");
    }
    go_on(&mut job);
    assert_eq!(job.finish(), "3\n".repeat(3));
}

fn nothing_grows_over_10_000_communicators(machines: u32, _: &[(&str, &str)]) {
    Machines::new(machines).launch(&program("cycle", &[]), 2).finish();
}

fn an_unusable_provider_falls_back_to_tcp(machines: u32, _: &[(&str, &str)]) {
    let machines = Machines::new(machines);
    // The second opens on the first interface, which leads nowhere.
    for (provider, cause) in
        [("no-such-provider", "finding a provider failed"), ("tcp", "libfabric")]
    {
        let mut job = machines.launch(&program("pause", &[("FI_PROVIDER", provider)]), 2);
        let said = job.lines(2);
        assert!(
            said.iter().all(|(_, line)| line.contains("falls back to TCP") && line.contains(cause)),
            "{said:?}"
        );
        go_on(&mut job);
        assert_eq!(job.finish(), "1\n1\n");
    }
}

/// Runs a job over a libfabric that refuses some sends, as `fault` says.
fn over_faulty_provider(machines: &Machines, role: &str, fault: (&str, &str)) -> Processes {
    let source = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/processes/faulty_fabric.c");
    let folder = concat!(env!("CARGO_TARGET_TMPDIR"), "/faulty-fabric");
    let build = r#"mkdir -p "$1" && real=$(cc -print-file-name=libfabric.so) &&
        cc -Wall -Werror -shared -fPIC -DREAL="\"$real\"" "$0" -o "$1/libfabric.so.1""#;
    assert!(Command::new("sh").args(["-c", build, source, folder]).status().unwrap().success());
    let mut command = program(role, LIBFABRIC);
    command.envs([fault, ("LD_LIBRARY_PATH", folder), ("RINGWRIGHT_TIMEOUT", "none")]);
    machines.launch(&command, 2)
}

fn a_provider_for_small_messages_only_falls_back_to_tcp(machines: u32, _: &[(&str, &str)]) {
    let machines = Machines::new(machines);
    let mut job = over_faulty_provider(&machines, "pause", ("FAULTY_FABRIC_MAX_BYTES", "8192"));
    let said = job.lines(2);
    assert!(said.iter().all(|(_, line)| line.contains("falls back to TCP")), "{said:?}");
    go_on(&mut job);
    assert_eq!(job.finish(), "1\n1\n");
}

fn an_error_of_the_provider_fails_every_rank(machines: u32, _: &[(&str, &str)]) {
    let machines = Machines::new(machines);
    let mut job = over_faulty_provider(&machines, "fail", ("FAULTY_FABRIC_SENDS", "2000"));
    job.lines(2);
    let errors = job.lines(2);
    let names_the_cause =
        |line: &str| line.contains("cannot reach rank") && line.contains("libfabric");
    assert!(errors.iter().all(|(_, line)| names_the_cause(line)), "{errors:?}");
    go_on(&mut job);
    job.finish();
}

fn every_version_of_a_net_plugin_carries_a_job(machines: u32, _: &[(&str, &str)]) {
    let machines = Machines::new(machines);
    for version in 9..=11 {
        let plugin = CopyPlugin::build(version);
        let variables = [("NCCL_NET_PLUGIN", &*plugin.path())];
        let job = machines.launch(&program("fail", &variables), 2);
        let said = job.lines(2);
        assert!(said.iter().all(|(_, line)| line.contains("a net plugin")), "{version}: {said:?}");
        let mut job = machines.launch(&program("pause", &variables), 2);
        job.lines(2);
        go_on(&mut job);
        assert_eq!(job.finish(), "1\n1\n");
    }
}

fn a_missing_plugin_falls_back_to_tcp(machines: u32, _: &[(&str, &str)]) {
    let machines = Machines::new(machines);
    let mut job = machines.launch(&program("pause", &[("NCCL_NET_PLUGIN", "absent")]), 2);
    let said = job.lines(2);
    let names_the_cause =
        |line: &str| line.contains("falls back to TCP") && line.contains("absent");
    assert!(said.iter().all(|(_, line)| names_the_cause(line)), "{said:?}");
    go_on(&mut job);
    assert_eq!(job.finish(), "1\n1\n");
}

fn an_error_of_the_plugin_fails_every_rank(machines: u32, _: &[(&str, &str)]) {
    let machines = Machines::new(machines);
    let plugin = CopyPlugin::build(11);
    let variables = [
        ("NCCL_NET_PLUGIN", &*plugin.path()),
        ("COPY_PLUGIN_FAULT", "2000"),
        ("RINGWRIGHT_TIMEOUT", "none"),
    ];
    let mut job = machines.launch(&program("fail", &variables), 2);
    job.lines(2);
    let errors = job.lines(2);
    let names_the_cause =
        |line: &str| line.contains("cannot reach rank") && line.contains("the link is down");
    assert!(errors.iter().all(|(_, line)| names_the_cause(line)), "{errors:?}");
    go_on(&mut job);
    job.finish();
}

fn containers_with_their_own_process_ids_share_memory(machines: u32, _: &[(&str, &str)]) {
    let mut contained = Command::new("unshare");
    contained.args(["-Urpf", "--mount-proc", "--kill-child"]).arg(std::env::current_exe().unwrap());
    let job = Machines::new(machines).launch(contained.env(ROLE_VARIABLE, "fail"), 2);
    let said = job.lines(2);
    assert!(said.iter().all(|(_, line)| line.contains("shared device memory")), "{said:?}");
}

/// Tests take turns, since they keep the cores busy and measure time.
static TURN: Mutex<()> = Mutex::new(());

fn main() {
    if let Ok(role) = std::env::var(ROLE_VARIABLE) {
        return ROLES.iter().find(|known| known.0 == role).unwrap().1();
    }
    let mut trials = Vec::new();
    let has_libfabric = libraries::find(&["libfabric.so.1"]).is_some();
    // This one only waits, for a minute, so it runs beside the others.
    let waits_long = Trial::test("tcp::a_cut_link_ends_without_a_deadline", || {
        a_cut_link_ends_without_a_deadline(2, &[]);
        Ok(())
    });
    trials.push(waits_long.with_ignored_flag(!Machines::can_be_made()));
    macro_rules! add {
        ($setting:literal, $machines:literal, $variables:expr, $is_present:expr, [$($test:ident),+]) => {$(
            let trial = Trial::test(concat!($setting, "::", stringify!($test)), || {
                let _turn = TURN.lock().unwrap_or_else(|poisoned| poisoned.into_inner());
                $test($machines, $variables);
                Ok(())
            });
            trials.push(trial.with_ignored_flag(!$is_present));
        )+};
    }
    add!(
        "one_machine",
        1,
        &[],
        true,
        [
            survivors_name_a_killed_rank_and_shrink,
            a_stopped_rank_is_named_at_the_deadline,
            strangers_are_dropped_and_disturb_nobody,
            nothing_grows_over_10_000_communicators,
            the_flag_divides_ranks_among_processes,
            a_failure_in_any_process_is_the_jobs,
            a_failed_run_leaves_dumps,
            bench_uses_and_names_the_transport_that_is_asked_for,
            the_report_names_a_killed_process
        ]
    );
    add!(
        "tcp",
        2,
        &[],
        Machines::can_be_made(),
        [
            survivors_name_a_killed_rank_and_shrink,
            a_stopped_rank_is_named_at_the_deadline,
            a_cut_link_ends_at_the_deadline,
            a_launchers_processes_give_one_report
        ]
    );
    add!(
        "one_machine",
        1,
        &[],
        Machines::can_be_made(),
        [containers_with_their_own_process_ids_share_memory]
    );
    add!(
        "plugin",
        2,
        &[],
        Machines::can_be_made(),
        [
            every_version_of_a_net_plugin_carries_a_job,
            a_missing_plugin_falls_back_to_tcp,
            an_error_of_the_plugin_fails_every_rank
        ]
    );
    add!("tcp", 4, &[], Machines::can_be_slowed(), [pairs_name_the_slow_machine]);
    add!(
        "fabric",
        2,
        LIBFABRIC,
        Machines::can_be_made() && has_libfabric,
        [
            survivors_name_a_killed_rank_and_shrink,
            a_cut_link_ends_at_the_deadline,
            an_unusable_provider_falls_back_to_tcp,
            a_launchers_processes_give_one_report
        ]
    );
    add!(
        "fabric",
        2,
        LIBFABRIC,
        Machines::can_be_made() && std::path::Path::new("/usr/include/rdma/fabric.h").exists(),
        [
            a_provider_for_small_messages_only_falls_back_to_tcp,
            an_error_of_the_provider_fails_every_rank
        ]
    );
    libtest_mimic::run(&Arguments { test_threads: Some(2), ..Arguments::from_args() }, trials)
        .exit();
}
