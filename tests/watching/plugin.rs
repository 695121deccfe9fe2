//! The profiler plugin and the allocation hooks, under a stand-in for NCCL.

use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};
use tempfile::{TempDir, tempdir};

use crate::common::{Finished, json, ringwright, scenario};
use crate::stand_ins::StandIns;
use crate::{path, verdict};

const DEADLINE: Duration = Duration::from_secs(60);
const MIB: u64 = 1 << 20;

struct Job {
    watch: Option<Child>,
    folder: TempDir,
}

impl Job {
    fn start(mut watch: Command, program: &[&str]) -> Self {
        let folder = tempdir().unwrap();
        watch.args(["--dir", path(&folder), "--"]).args(program).stderr(Stdio::piped());
        Self { watch: Some(watch.spawn().unwrap()), folder }
    }

    fn with_fault(stand_ins: &StandIns, fault: &str) -> Self {
        Self::start(stand_ins.watch(), &[stand_ins.job().to_str().unwrap(), fault, "5000"])
    }

    /// The first snapshot of `top`'s that `is_wanted`.
    fn wait_for(&self, flags: &[&str], is_wanted: impl Fn(&Value) -> bool) -> Value {
        let start = Instant::now();
        loop {
            let top = ringwright(&[&["top", path(&self.folder), "--json"], flags].concat());
            match serde_json::from_str(&top.stdout) {
                Ok(snapshot) if is_wanted(&snapshot) => return snapshot,
                _ => assert!(start.elapsed() < DEADLINE, "{top:?}"),
            }
            std::thread::sleep(Duration::from_millis(400));
        }
    }

    fn end(&mut self) -> Option<Finished> {
        let watch = self.watch.take()?;
        kill_process(Pid::from_child(&watch), Signal::TERM).unwrap();
        Some(watch.wait_with_output().unwrap().into())
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        self.end();
    }
}

#[test]
fn each_fault_is_told_apart_and_its_rank_is_named() {
    let faults = [
        ("skip", "absent"),
        ("count", "other_call"),
        ("kernel", "gpu"),
        ("network", "network"),
        ("stop", "silent"),
        ("kill", "died"),
    ];
    let versions = [StandIns::build(4, 2), StandIns::build(5, 2)];
    let jobs = versions.iter().flat_map(|stand_ins| {
        faults.map(|(fault, kind)| (Job::with_fault(stand_ins, fault), kind))
    });
    // Only version 5 shows a call before NCCL has connected for it.
    let at_first_use = (Job::with_fault(&versions[1], "skip-first"), "absent");
    for (mut job, kind) in Vec::from_iter(jobs.chain([at_first_use])) {
        let top = job.wait_for(&[], |top| !top["diagnosis"].is_null());
        assert_eq!(verdict(&top), json!([kind, [2]]), "{:#}", top["diagnosis"]);
        assert_eq!(top["diagnosis"]["pid"], top["ranks"][2]["process"]["pid"]);
        assert_eq!(top["diagnosis"]["host"], ringwright_os::machine::host_name());
        let ended = job.end().unwrap();
        if kind != "silent" {
            assert!(ended.stderr.contains("rank 2"), "{kind}: {ended:?}");
            assert_eq!(verdict(&json(&["top", path(&job.folder)], 1)), json!([kind, [2]]));
        }
    }
}

#[test]
fn a_slow_rank_is_a_straggler_and_a_healthy_job_raises_nothing() {
    let stand_ins = StandIns::build(5, 2);
    let [slow, healthy] = ["slow", "none"].map(|fault| Job::with_fault(&stand_ins, fault));
    let top = slow.wait_for(&[], |top| top["stragglers"][0].is_object());
    assert_eq!(
        (top["stragglers"].as_array().unwrap().len(), &top["stragglers"][0]["rank"]),
        (1, &json!(2))
    );
    assert!(top["diagnosis"].is_null());

    let is_measured =
        |top: &Value| top["groups"][0]["members"][3]["queue"]["busy_share"].is_number();
    let top = healthy.wait_for(&[], is_measured);
    assert_eq!(
        json!([top["diagnosis"], top["stragglers"], top["library"]]),
        json!([null, [], "nccl-2.28"])
    );

    // The stand-in takes 1 ms for 16 MiB, which is slow over NVLink but not over PCIe.
    for (cluster, is_slow) in [("preset: dgx-h100", true), ("gpu: t4, gpus_per_node: 4", false)] {
        let file = scenario(&format!("{{ cluster: {{ {cluster} }}, library: nccl }}"));
        let top = healthy.wait_for(&["--scenario", &file], is_measured);
        let call = &top["comparisons"][0];
        assert_eq!(
            json!([call["size_bytes"], call["time_us"], call["is_slow"]]),
            json!([16 * MIB, 1000.0, is_slow]),
            "{top:#}"
        );
    }
}

#[test]
fn leaked_communicators_have_their_memory_and_their_line_of_python() {
    let program = "\
import ctypes, time
nccl = ctypes.CDLL('libnccl.so.2', ctypes.RTLD_GLOBAL)
class Id(ctypes.Structure): _fields_ = [('words', ctypes.c_uint64 * 16)]
stream = (ctypes.c_int * 5)(0, 0, 0, 0, -1)
for number in range(32):
    comm = ctypes.c_void_p()
    ctypes.CDLL(None).ncclCommInitRank(ctypes.byref(comm), 1, Id((0, number)), 0)
    nccl.ncclAllReduce(ctypes.c_size_t(8), comm, stream)
time.sleep(100)
";
    let folder = tempdir().unwrap();
    let script = folder.path().join("train.py");
    std::fs::write(&script, program).unwrap();
    let stand_ins = StandIns::build(5, 2);
    let job = Job::start(stand_ins.watch(), &["python3", script.to_str().unwrap()]);
    let top = job.wait_for(&[], |top| top["groups"][31]["members"][0]["moved_bytes"] == 32);
    let entries = top["ledgers"][0].as_array().unwrap();
    assert!(entries.iter().all(|entry| entry["origin"] == "train.py:7"), "{entries:#?}");
    let bytes = |is_counted: &dyn Fn(&&Value) -> bool| -> u64 {
        entries.iter().filter(is_counted).map(|entry| entry["bytes"].as_u64().unwrap()).sum()
    };
    assert_eq!(bytes(&|entry| entry["number"] == 5), 10 * MIB);
    assert_eq!(bytes(&|entry| entry["is_leaked"] == true), 310 * MIB);
    assert_eq!(top["calls"][0]["place"], "train.py:8");
}

#[test]
fn a_job_gives_a_report_a_scenario_and_metrics_and_keeps_its_own_plugin() {
    for version in [4, 5] {
        let stand_ins = StandIns::build(version, 2);
        let folder = tempdir().unwrap();
        let mut watch = stand_ins.watch();
        watch
            .current_dir(&folder)
            .env("NCCL_PROFILER_PLUGIN", "other")
            .env("RINGWRIGHT_SOCKET_DIR", path(&folder));
        watch.args([
            "--report",
            "report.json",
            "--emit-scenario",
            "job.yaml",
            "--metrics",
            "job.prom",
            "--",
        ]);
        let finished =
            Finished::from(watch.arg(stand_ins.job()).args(["none", "12"]).output().unwrap());
        assert_eq!(finished.status, Some(0), "{finished:?}");
        assert_eq!(finished.stdout, "the other plugin saw 12 starts and 12 stops\n".repeat(4));

        let read = |name: &str| std::fs::read_to_string(folder.path().join(name)).unwrap();
        let report: Value = serde_json::from_str(&read("report.json")).unwrap();
        assert_eq!(report["memory"]["library_peak_bytes"], 10 * MIB);
        assert_eq!(report["communicators"][0]["leaked"], false);
        let simulated = json(&["sim", &scenario(&read("job.yaml"))], 0);
        let call = &simulated["collectives"][0];
        assert_eq!(
            json!([simulated["ranks"], call["calls"], call["size_bytes"]]),
            json!([4, 12, 16 * MIB])
        );
        assert!(simulated["library"].as_str().unwrap().starts_with("nccl"));
        let moved = format!("}} {}", 12 * 16 * MIB);
        let is_total = |line: &&str| {
            line.starts_with("ringwright_moved_bytes_total{") && line.ends_with(&moved)
        };
        assert_eq!(read("job.prom").lines().filter(is_total).count(), 4);
    }
}

#[test]
fn graphs_are_followed_only_when_that_is_asked_for() {
    let stand_ins = StandIns::build(5, 2);
    // Of eight calls, all but the first and the last are captured.
    for (flags, profiled, issued, warnings) in
        [(&[][..], "2\n", 2, 1), (&["--graphs"], "8\n", 8, 0)]
    {
        let folder = tempdir().unwrap();
        let mut watch = stand_ins.watch();
        watch.args(flags).args(["--dir", path(&folder), "--"]).arg(stand_ins.job());
        assert_eq!(Finished::from(watch.args(["graph", "8"]).output().unwrap()).stdout, profiled);
        let top = json(&["top", path(&folder)], 0);
        let queue = &top["groups"][0]["members"][0]["queue"];
        assert_eq!(queue["issued"], issued);
        assert!(queue["calls"].as_array().unwrap().iter().all(|call| call["state"] == "finished"));
        assert_eq!(top["warnings"].to_string().matches("--graphs").count(), warnings);
    }
}

#[test]
fn the_printed_variables_are_enough_without_the_command() {
    let stand_ins = StandIns::build(5, 2);
    let folder = tempdir().unwrap();
    let printed = ringwright(&["watch", "--dir", path(&folder), "--print-env"]).stdout;
    let mut job = Command::new(stand_ins.job());
    job.envs(printed.lines().map(|line| line.split_once('=').unwrap()));
    job.env("LD_LIBRARY_PATH", stand_ins.job().parent().unwrap()).env("GROUP_NAME", "\x1b[2J\"\n");
    assert!(job.args(["none", "3"]).status().unwrap().success());
    let top = json(&["top", path(&folder)], 0);
    assert_eq!(
        json!([top["ranks"][3]["state"], top["groups"][0]["members"][3]["queue"]["issued"]]),
        json!(["finished", 3])
    );
    assert!(!ringwright(&["top", path(&folder)]).stdout.contains('\x1b'));
}

#[test]
fn a_folder_that_cannot_be_written_does_not_harm_the_job() {
    let stand_ins = StandIns::build(5, 2);
    let mut watch = stand_ins.watch();
    watch.args(["--", "env", "RINGWRIGHT_WATCH_DIR=/dev/null/none"]).arg(stand_ins.job());
    let finished = Finished::from(watch.args(["none", "3"]).output().unwrap());
    assert_eq!(finished.status, Some(0), "{finished:?}");
    assert!(finished.stderr.contains("cannot write to RINGWRIGHT_WATCH_DIR"), "{finished:?}");
}
