//! A C program written for NCCL, under `exec`: its results, its reports, and `top` on it.

#[path = "../common/mod.rs"]
mod common;

use std::io::{BufRead, BufReader, Lines};
use std::path::Path;
use std::process::{Child, ChildStdout, Command, Stdio};
use std::sync::LazyLock;

use common::{Finished, json, ringwright};
use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;
use tempfile::TempDir;

/// Starts each of `$RANKS`, and fails if one of them does.
const LAUNCHER: &str = r#"for rank in $RANKS; do RANK=$rank "$@" & all="$all $!"; done
for each in $all; do wait $each || failed=1; done; exit ${failed:-0}"#;

static PROGRAM: LazyLock<String> = LazyLock::new(|| compile("program"));

/// The program is linked against the library, and keeps no path to it.
fn compile(name: &str) -> String {
    let source = format!("{}/tests/c_interface/{name}.c", env!("CARGO_MANIFEST_DIR"));
    let program = format!("{}/nccl-{name}", env!("CARGO_TARGET_TMPDIR"));
    let build = r#"cc -Wall -Werror "$0" "$VLLM_NCCL_SO_PATH" -lm -o "$1.$$" && mv "$1.$$" "$1""#;
    succeeded(ringwright(&["exec", "--", "sh", "-c", build, &source, &program]));
    program
}

#[track_caller]
fn succeeded(finished: Finished) -> Finished {
    assert_eq!(finished.status, Some(0), "{finished:?}");
    finished
}

/// Holds a job's id, sockets and outputs.
struct Job(TempDir);

impl Job {
    fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    fn path(&self, name: &str) -> String {
        self.0.path().join(name).to_str().unwrap().into()
    }

    fn command(&self, arguments: &[&str]) -> Command {
        let mut command = common::command(arguments);
        command.current_dir(self.0.path()).env("RINGWRIGHT_SOCKET_DIR", self.0.path());
        command.envs([("RINGWRIGHT_BACKEND", "host"), ("NCCL_SOCKET_IFNAME", "=lo")]);
        command
    }

    fn exec(&self, flags: &[&str], mode: &str, ranks: &str, world: u32) -> Command {
        let program = ["--", "sh", "-c", LAUNCHER, "sh", &PROGRAM, mode, "id"];
        let mut command = self.command(&[&["exec"], flags, &program].concat());
        command.env("RANKS", ranks).env("WORLD_SIZE", world.to_string());
        command
    }

    /// Three ranks, of which the last stays away, and their process ids.
    fn withhold(
        &self,
        variables: &[(&str, &str)],
    ) -> (Child, Lines<BufReader<ChildStdout>>, Vec<Pid>) {
        let mut command = self.exec(&[], "withhold", "0 1 2", 3);
        command.envs(variables.iter().copied()).stdout(Stdio::piped()).stderr(Stdio::null());
        let mut child = command.spawn().unwrap();
        let mut lines = BufReader::new(child.stdout.take().unwrap()).lines();
        let mut ranks: Vec<_> = lines
            .by_ref()
            .take(3)
            .map(|line| Pid::from_raw(line.unwrap().parse().unwrap()).unwrap())
            .collect();
        let rank = |pid: &Pid| {
            let variables =
                std::fs::read_to_string(format!("/proc/{}/environ", pid.as_raw_pid())).unwrap();
            variables.split('\0').find_map(|each| each.strip_prefix("RANK=")).map(String::from)
        };
        ranks.sort_by_key(rank);
        (child, lines, ranks)
    }

    fn top(&self, source: &[&str]) -> Value {
        let finished = run(&mut self.command(&[&["top", "--json"], source].concat()));
        assert_eq!(finished.status, Some(1), "{finished:?}");
        serde_json::from_str(&finished.stdout).unwrap()
    }
}

fn run(command: &mut Command) -> Finished {
    command.output().unwrap().into()
}

#[test]
fn every_collective_is_right_across_processes() {
    let finished =
        succeeded(run(Job::new().exec(&[], "collectives", "0 1 2", 3).env("NCCL_DEBUG", "INFO")));
    assert_eq!(finished.stdout.matches("of 3 in \"world\" is ready").count(), 3, "{finished:?}");
    assert_eq!(finished.stderr, "");
}

#[test]
fn one_thread_drives_two_ranks_and_bad_calls_are_refused() {
    let finished = succeeded(run(&mut Job::new().command(&["exec", &PROGRAM, "one-thread"])));
    assert!(finished.stderr.contains("ncclAllReduce: 99 is no data type"), "{finished:?}");
}

/// Runs a program that forks its own ranks, over shared memory and then over TCP.
fn over_both_transports(name: &str, arguments: &[&str]) -> [String; 2] {
    let program = compile(name);
    [None, Some(("RINGWRIGHT_TRANSPORT", "tcp"))].map(|transport| {
        let job = Job::new();
        let mut command = job.command(&["exec", &program]);
        succeeded(run(command.args(arguments).envs(transport))).stdout
    })
}

#[test]
fn no_rank_waits_for_one_that_can_never_come() {
    for printed in over_both_transports("faults", &[]) {
        assert_eq!(printed.matches("ok ").count(), 19, "{printed}");
    }
}

#[test]
fn communicators_are_configured_suspended_revoked_and_grown() {
    for printed in over_both_transports("management", &[]) {
        assert_eq!(printed.matches("ok ").count(), 9, "{printed}");
    }
}

#[test]
fn survivors_of_a_kill_at_any_moment_shrink_and_go_on() {
    let seeds = std::env::var("KILL_SEEDS").unwrap_or("20".into());
    for printed in over_both_transports("kills", &["0", &seeds]) {
        println!("{printed}");
        assert!(printed.contains("\n0 failures"), "{printed}");
    }
}

#[test]
fn variables_without_effect_are_named_once_and_no_socket_is_left() {
    let job = Job::new();
    let mut command = job.exec(&[], "train", "0 1 2 3", 4);
    command.envs([("NCCL_ALGO", "Ring"), ("NCCL_IB_TC", "106"), ("NCCL_MAX_CTAS", "4")]);
    let said = succeeded(run(command.env("NCCL_VERSION", "2.32.7"))).stderr;
    assert_eq!(said.lines().count(), 1, "{said}");
    assert!(said.ends_with("have no effect: NCCL_ALGO, NCCL_IB_TC\n"), "{said}");
    let sockets = job.path(&format!("ringwright-{}", rustix::process::geteuid().as_raw()));
    assert_eq!(std::fs::read_dir(sockets).unwrap().count(), 0);
}

#[test]
fn the_library_has_every_symbol_that_nccl_exports_or_frameworks_use() {
    let list = ["exec", "--", "sh", "-c", r#"readelf -dsW --dyn-syms "$VLLM_NCCL_SO_PATH""#];
    let listing = succeeded(ringwright(&list)).stdout;
    assert!(listing.contains("Library soname: [libnccl.so.2]"));
    let is_defined = |line: &&str| line.contains("GLOBAL") && !line.contains("UND");
    let names = listing.lines().filter(is_defined).filter_map(|line| line.split(' ').next_back());
    let defined: Vec<_> = names.collect();
    for name in include_str!("symbols.txt").lines().filter(|line| !line.starts_with('#')) {
        assert!(defined.contains(&name), "{name} is missing");
    }
}

#[test]
fn bench_times_another_library_through_the_same_interface() {
    let job = Job::new();
    succeeded(run(&mut job.command(&["exec", "sh", "-c", r#"cp "$VLLM_NCCL_SO_PATH" other.so"#])));
    let bench = |collective: &str, more: &[&str]| {
        let flags = ["--backend", "host", "--sizes", "1K,300K", "-n", "3", "--against"];
        run(job.command(&["bench", collective]).args(flags).args(more))
    };
    for (collective, place) in [("all_reduce", "--ranks"), ("sendrecv", "--processes")] {
        let printed = succeeded(bench(collective, &["other.so", place, "3", "--json"])).stdout;
        let results: Value = serde_json::from_str(&printed).unwrap();
        let row = &results["rows"][1];
        assert_eq!([&row["ringwright"]["wrong"], &row["other"]["wrong"]], [0, 0]);
        let [own, other] =
            ["ringwright", "other"].map(|side| row[side]["eager_us"].as_f64().unwrap());
        assert!((row["eager_ratio"].as_f64().unwrap() * own / other - 1.0).abs() < 1e-9);
        assert!(results["ringwright"]["transport"].as_str().unwrap().contains("device memory"));
    }
    let error_text = bench("all_reduce", &["libc.so.6", "--ranks", "2"]).error_text();
    assert!(error_text.contains("ncclGetVersion"), "{error_text}");
    assert!(bench("barrier", &["other.so", "--ranks", "2"]).error_text().contains("no barrier"));
}

#[test]
fn a_job_becomes_a_short_scenario_and_a_memory_report() {
    let job = Job::new();
    let flags = ["--emit-scenario", "job.yaml", "--report", "memory.json"];
    succeeded(run(&mut job.exec(&flags, "train", "0 1 2 3", 4)));
    insta::assert_snapshot!(std::fs::read_to_string(job.path("job.yaml")).unwrap());
    assert_eq!(json(&["sim", &job.path("job.yaml")], 0)["collectives"][0]["calls"], 150);
    json(&["run", &job.path("job.yaml"), "--backend", "host"], 0);

    let report: Value =
        serde_json::from_slice(&std::fs::read(job.path("memory.json")).unwrap()).unwrap();
    let [world, pair] = [0, 1].map(|index| &report["communicators"][index]);
    assert_eq!([&world["leaked"], &pair["leaked"]], [false, true]);
    let comm_buffers = world["bytes"].as_u64().unwrap() + pair["bytes"].as_u64().unwrap();
    assert_eq!(report["memory"]["library_peak_bytes"], comm_buffers + (64 << 20));
}

#[test]
fn one_machines_share_of_a_job_is_a_scenario_that_completes() {
    let job = Job::new();
    let mut others = job.exec(&[], "train", "2 3", 4).spawn().unwrap();
    let own = succeeded(run(&mut job.exec(&["--emit-scenario", "job.yaml"], "train", "0 1", 4)));
    assert!(others.wait().unwrap().success());
    assert!(own.stderr.contains("2 of the job's 4 ranks ran here"), "{own:?}");
    assert_eq!(json(&["sim", &job.path("job.yaml")], 0)["ranks"], 4);
}

#[test]
fn top_shows_all_local_ranks_and_survivors_name_a_killed_one() {
    let job = Job::new();
    let (mut child, lines, ranks) = job.withhold(&[]);
    let views = [job.top(&[]), job.top(&[&ranks[2].as_raw_pid().to_string()])];
    kill_process(ranks[2], Signal::KILL).unwrap();
    let errors: Vec<_> = lines.map(Result::unwrap).collect();
    child.wait().unwrap();
    assert_eq!(errors, ["ncclAllReduce: rank 2 has died"; 2]);
    for view in views {
        assert_eq!(
            [&view["ranks"], &view["devices"]].map(|all| all.as_array().unwrap().len()),
            [3, 1]
        );
        let cause = view["diagnosis"]["cause"].as_str().unwrap();
        assert!(cause.starts_with("rank 2 waits for nobody"), "{cause}");
    }
}

#[test]
fn dumps_at_a_deadline_and_on_sigterm_merge_into_one_diagnosis() {
    let job = Job::new();
    let variables = [("RINGWRIGHT_DUMP_DIR", "dumps"), ("RINGWRIGHT_TIMEOUT", "3s")];
    let (mut child, mut lines, ranks) = job.withhold(&variables);
    let errors: Vec<_> = lines.by_ref().take(2).map(Result::unwrap).collect();
    let without_the_missing_rank = job.top(&["dumps"]);
    kill_process(ranks[2], Signal::TERM).unwrap();
    assert_eq!(child.wait().unwrap().code(), Some(1));
    assert!(errors.iter().all(|error| error.contains("gave up on rank 2 after 3 s")), "{errors:?}");
    assert_eq!(without_the_missing_rank["diagnosis"]["rank"], 2);
    assert!(
        without_the_missing_rank["warnings"].to_string().contains("without a dump include [2]")
    );

    std::fs::write(job.path("dumps/damaged.rec"), "junk").unwrap();
    let text = run(&mut job.command(&["top", "dumps"]))
        .stdout
        .split_whitespace()
        .collect::<Vec<_>>()
        .join(" ");
    for words in [
        "Rank 2 waits for nobody",
        "rank 2: all_gather(1024 × i32) on `world` rank 0",
        "told to end",
        "damaged.rec",
    ] {
        assert!(text.contains(words), "no {words:?} in {text}");
    }
    assert!(ringwright(&["top", &job.path("")]).error_text().contains("holds no dump"));
}

#[test]
fn exec_passes_status_and_signals_on_and_leaves_nothing() {
    let ended = ringwright(&["exec", "--", "sh", "-c", r#"echo "$VLLM_NCCL_SO_PATH"; exit 7"#]);
    assert!(
        ended.status == Some(7) && ended.stderr.contains("no call reached Ringwright"),
        "{ended:?}"
    );
    assert!(!Path::new(ended.stdout.trim()).parent().unwrap().exists());
    let told = ringwright(&["exec", "--", "sh", "-c", "kill -TERM $PPID; exec sleep 60"]);
    assert_eq!(told.status, Some(128 + 15));
}

#[test]
fn exec_refuses_what_cannot_work_before_the_job_starts() {
    let script = common::file(b"echo started");
    for (arguments, cause) in [
        (&["no-such-program"][..], "cannot run \"no-such-program\""),
        (&["--report", "/no/such/folder/report", "sh", &script], "cannot write"),
        (&["--report", &script, "sh", &script], "would overwrite"),
    ] {
        let error_text = ringwright(&[&["exec"], arguments].concat()).error_text();
        assert!(error_text.contains(cause), "{error_text}");
    }
}
