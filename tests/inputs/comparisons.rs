use serde_json::Value;

use crate::common::{File, file, json, ringwright, scenario};
use crate::{prefixed, resaved};

pub const CLUSTER: &str = "cluster: { gpu: a100-sxm-80gb, gpus_per_node: 4, nodes: 2, \
                       network: { speed: 200Gb/s } }\nlibrary: nccl-2.23";

pub const LOG: &str = "# nThread 1 nGpus 1 minBytes 1024 maxBytes 1073741824 step: 1024(factor)
#       size    count  type  redop  root   time   algbw   busbw #wrong   time   algbw   busbw #wrong
        1024      256  float   sum    -1  20.48    0.05    0.09      0  20.00    0.05    0.09      0
     1048576   262144  float   sum    -1  104.9   10.00   17.50      0  104.0   10.08   17.64      0
  1073741824 268435456 float   sum    -1  21475   50.00   87.50      0  21400   50.17   87.81      0
# Out of bounds values : 0 OK
# Avg bus bandwidth    : 35.07
";

const OLD_LOG: &str =
    "#  size  count  type  redop  time  algbw  busbw  error  time  algbw  busbw  error
  1024  256  float  sum  20.48  0.05  0.09  5e-07  20.00  0.05  0.09  5e-07
  1048576  262144  float  sum  104.9  10.00  17.50  5e-07  104.0  10.08  17.64  5e-07
  1073741824  268435456  float  sum  21475  50.00  87.50  5e-07  21400  50.17  87.81  5e-07
# Avg bus bandwidth : 35.07
";

pub fn json_log() -> String {
    let row = |(size, time): (u64, f64)| {
        let algbw = size as f64 / time / 1e3;
        let row = serde_json::json!({
            "name": "AllReduce", "nodes": 2, "ranks": 8, "size": size, "type": "float", "inPlace": 0,
            "time": time, "algBw": algbw, "busBw": 1.75 * algbw, "wrong": "0",
        });
        format!("{row}\n")
    };
    [(1 << 10, 20.48), (1 << 20, 104.9), (1 << 30, 21475.0)].map(row).concat()
}

fn compare(log: &str, status: i32) -> Value {
    json(&["compare", log, "--scenario", &scenario(CLUSTER)], status)
}

fn bench(cluster: &str, changes: &[&str]) -> Vec<Value> {
    let mut arguments =
        vec!["bench", "all_reduce", "--scenario", cluster, "-b", "1K", "-e", "4G", "-f", "4"];
    arguments.extend(changes.iter().flat_map(|change| ["--set", change]));
    json(&arguments, 0)["rows"].as_array().unwrap().clone()
}

/// What nccl-tests would print on the changed cluster.
fn log_with(changes: &[&str]) -> File {
    let line = |row: &Value| {
        let [time, algbw, busbw] =
            ["time_us", "algbw_gbs", "busbw_gbs"].map(|key| row[key].as_f64().unwrap());
        format!("{} 0 float sum -1 {time:.1} {algbw:.2} {busbw:.2} 0\n", row["size_bytes"])
    };
    let rows: String = bench(&scenario(CLUSTER), changes).iter().map(line).collect();
    scenario(&(rows + "# Avg bus bandwidth : 1\n"))
}

#[test]
fn every_layout_reads_to_the_same_figures() {
    let torn = LOG.replace("-1  104.9", "-1north:7:7 [0] NCCL INFO Connected all trees\n  104.9");
    let others = [torn, OLD_LOG.into(), json_log(), LOG.replace("# ", "")];
    let tagged = [" 0: ", "[1,0]<stdout>:", "2026-01-05T10:00:00Z "].map(|tag| prefixed(tag, LOG));
    for bytes in
        resaved(LOG).into_iter().chain(others.into_iter().chain(tagged).map(String::into_bytes))
    {
        let verdict = compare(&file(&bytes), 0);
        let rows = verdict["sweeps"][0]["rows"].as_array().unwrap();
        let times: Vec<_> = rows.iter().map(|row| row["time_us"].as_f64().unwrap()).collect();
        assert_eq!(
            (&times[..], &verdict["truncated"]),
            (&[20.48, 104.9, 21475.0][..], &false.into())
        );
    }
}

#[test]
fn a_fault_is_among_the_causes_of_its_curve() {
    assert_eq!(compare(&log_with(&[]), 0)["healthy"], true);
    for (change, cause) in [
        ("faults=[{slow_link: {node: 1, nic: 2, factor: 0.25}}]", "one slow NIC at 25%"),
        ("cluster.network.gpudirect=false", "no GPUDirect"),
        ("cluster.p2p=false", "no P2P"),
    ] {
        let causes = compare(&log_with(&[change]), 1)["sweeps"][0]["causes"].to_string();
        assert!(causes.contains(cause), "{causes}");
    }
}

/// A cluster whose NICs are its limit.
const SLOW: &str = "cluster.network.speed=50Gb/s";

fn calibrated(log: &str) -> (File, String) {
    let out = scenario("");
    let cluster = scenario(CLUSTER);
    let finished =
        ringwright(&["compare", log, "--scenario", &cluster, "--set", SLOW, "--calibrate", &out]);
    assert_eq!(finished.status, Some(0), "{finished:?}");
    (out, finished.stderr)
}

#[test]
fn a_calibration_on_two_nodes_holds_on_sixteen() {
    for truth in [
        "cluster.network.rate=2GB/s",
        "cluster.network.rate=5GB/s",
        "cluster.network.speed=100Gb/s",
    ] {
        let changes = [SLOW, truth, "cluster.network.latency=5us", "cluster.nodes=16"];
        let (cluster, notes) = calibrated(&log_with(&changes[..3]));
        let predicted = bench(&cluster, &changes[3..]);
        let real = bench(&scenario(CLUSTER), &changes);
        for at in [0, real.len() - 2, real.len() - 1] {
            let ratio =
                predicted[at]["time_us"].as_f64().unwrap() / real[at]["time_us"].as_f64().unwrap();
            assert!((ratio - 1.0).abs() < 0.1, "{truth}: {ratio} at row {at}; {notes}");
        }
    }
}

#[test]
fn a_log_that_does_not_settle_the_rate_leaves_it() {
    let short = LOG.lines().filter(|line| !line.contains("21475")).collect::<Vec<_>>().join("\n");
    for (log, why) in [
        (scenario(&short), "no size at which"),
        (log_with(&[SLOW, "env.NCCL_ALGO=Ring"]), "a ring over these"),
    ] {
        let (cluster, notes) = calibrated(&log);
        assert!(notes.contains(why), "{notes}");
        assert!(!std::fs::read_to_string(&*cluster).unwrap().contains("rate:"));
    }
}

#[test]
fn a_damaged_or_foreign_log_calibrates_nothing() {
    let out = scenario("kept");
    let cluster = scenario(CLUSTER);
    for (log, cause) in [
        (LOG[..LOG.find("# Out").unwrap()].into(), "is truncated"),
        (LOG.replace("17.64      0", "17.64     96"), "has wrong elements"),
        (LOG.replace("0 OK", "2 FAILED"), "has wrong elements"),
        (LOG.replace("87.50", "93.75"), "fit no collective on 8 ranks"),
        (CLUSTER.into(), "no row of nccl-tests"),
    ] {
        let arguments = ["compare", &scenario(&log), "--scenario", &cluster, "--calibrate", &out];
        let error_text = ringwright(&arguments).error_text();
        assert!(error_text.contains(cause), "{error_text}");
        assert_eq!(std::fs::read_to_string(&*out).unwrap(), "kept");
    }
}

#[test]
fn old_all_gathers_and_times_in_milliseconds_are_read() {
    for log in [
        "# size count type time algbw busbw error\n 800000000 25000000 float 10000 70.00 70.00 0e+00\n",
        "# bytes N type time algbw busbw res\n 800000000 25000000 float 10.000 70.00 70.00 0e+00\n",
    ] {
        let arguments = [
            "compare",
            &scenario(log),
            "--scenario",
            &scenario(CLUSTER),
            "--collective",
            "all_gather",
        ];
        assert_eq!(json(&arguments, 0)["sweeps"][0]["rows"][0]["time_us"], 10000.0);
    }
}

#[test]
fn a_run_on_part_of_a_mesh_is_judged_by_its_own_links() {
    let devices =
        String::from_iter((0..2).map(|rank| format!("# Rank {rank} Pid 7 on box device {rank}\n")));
    let log = scenario(
        &(devices + "1000000000 0 float sum -1 70000 14.29 14.29 0\n# Avg bus bandwidth : 1\n"),
    );
    let cluster = scenario("cluster: { gpu: max-1550, gpus_per_node: 8 }\nlibrary: oneccl");
    let verdict = json(&["compare", &log, "--scenario", &cluster, "--collective", "all_reduce"], 0);
    assert!((verdict["sweeps"][0]["slowdown"].as_f64().unwrap() - 1.0).abs() < 0.1, "{verdict}");
}
