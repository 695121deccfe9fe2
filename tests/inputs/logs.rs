use crate::common::{file, json, ringwright, scenario};
use crate::{prefixed, resaved};

/// Four ranks on two hosts: a world, and pairs that are two apart.
pub fn log(steps: usize) -> String {
    let mut text = String::new();
    let mut each = |message: &dyn Fn(u32) -> String| {
        for rank in 0..4 {
            let host = ["north", "south"][rank as usize / 2];
            let process = 700 + rank;
            let device = rank % 2;
            text += &format!("{host}:{process}:{process} [{device}] NCCL INFO {}\n", message(rank));
        }
    };
    let start = |comm: u32, rank: u32, ranks: u32, id: u32| {
        format!(
            "ncclCommInitRank comm {comm:#x} rank {rank} nranks {ranks} cudaDev 0 nvmlDev 0 \
             busId 1000 commId {id:#x} - Init COMPLETE"
        )
    };
    let call = |name: &str, count: u32, kind: &str, comm: u32, ranks: u32| {
        format!(
            "{name}: opCount 0 sendbuff 0x10 recvbuff 0x20 count {count} {kind} root 0 \
             comm {comm:#x} [nranks={ranks}] stream 0x99"
        )
    };
    each(&|_| "NCCL version 2.27.3+cuda12.9".into());
    each(&|_| "Using network Socket".into());
    each(&|_| {
        "6 coll channels, 6 collnet channels, 0 nvls channels, 8 p2p channels, 2 per peer".into()
    });
    each(&|rank| start(0xa0 + rank, rank, 4, 1));
    each(&|rank| start(0xb0 + rank, rank / 2, 2, 2 + rank % 2));
    for _ in 0..steps {
        each(&|rank| call("AllGather", 1024, "datatype 9 op 0", 0xb0 + rank, 2));
        each(&|rank| call("AllReduce", 1 << 20, "datatype 7 op 4", 0xa0 + rank, 4));
    }
    text
}

fn imported(bytes: &[u8]) -> String {
    let finished = ringwright(&["import", &file(bytes)]);
    assert_eq!(finished.status, Some(0), "{finished:?}");
    finished.stdout
}

#[test]
fn a_log_folds_into_a_scenario_with_its_version_channels_and_groups() {
    let text = imported(log(500).as_bytes());
    insta::assert_snapshot!(text);
    let report = json(&["sim", &scenario(&text)], 0);
    assert_eq!(report["library"], "nccl-2.27");
    assert_eq!(report["collectives"][1]["calls"], 500);
    assert_eq!(report["collectives"][1]["channels"], 6);
}

#[test]
fn encodings_prefixes_and_other_output_change_nothing() {
    let text = log(3);
    let expected = imported(log(3).as_bytes());
    let prefixes =
        ["3: ", "[1,0]<stdout>:", "\x1b[36m(Worker pid=9, ip=192.0.2.9)\x1b[0m ", "loss 0.5 | "];
    let others = prefixes.map(|prefix| prefixed(prefix, &text).into_bytes());
    for bytes in resaved(&text).into_iter().chain(others).chain([text.replace('\n', " ").into()]) {
        assert_eq!(imported(&bytes).replace("stream: s1", ""), expected);
    }
}

#[test]
fn a_torn_count_is_left_out_and_not_misread() {
    let torn = "south:703:703 [1] NCCL INFO AllReduce: opCount 0 sendbuff 0x10 recvbuff 0x20 count 10\
                north:700:700 [0] NCCL INFO Connected all rings\n";
    let text = imported((log(3) + torn).as_bytes());
    assert!(text.contains("their lines are torn: 1"), "{text}");
    assert!(text.ends_with(imported(log(3).as_bytes()).split_once("cluster:").unwrap().1));
}

#[test]
fn what_a_log_lacks_is_said() {
    assert!(imported(log(0).as_bytes()).contains("add COLL to NCCL_DEBUG_SUBSYS"));
    assert!(
        ringwright(&["import", &scenario("step 1\n")])
            .error_text()
            .contains("names no communicator")
    );
    let own = scenario(&log(1));
    ringwright(&["import", &own, "-o", &own]).error_text();
    assert_eq!(std::fs::read_to_string(&*own).unwrap(), log(1));
}

fn init_line(device: u32, gpus: u32) -> String {
    format!(
        "box:9:1{device} [{device}] NCCL INFO ncclCommInitAll comm 0xc{device} rank {device} nranks {gpus} \
         cudaDev {device} busId 1000 commId 0x1 - Init COMPLETE\n"
    )
}

/// The thread's current GPU is 0 throughout.
fn call_line(device: u32, gpus: u32, count: usize) -> String {
    format!(
        "box:9:9 [0] NCCL INFO AllReduce: opCount 0 sendbuff 0x10 recvbuff 0x20 count {count} datatype 7 \
         op 0 root 0 comm 0xc{device} [nranks={gpus}] stream 0x9{device}\n"
    )
}

#[test]
fn one_thread_that_drives_several_gpus_makes_each_call_once() {
    let calls = String::from_iter((0..4).map(|device| call_line(device, 4, 1024))).repeat(5);
    let text = imported(
        (String::from_iter((0..4).map(|device| init_line(device, 4))) + &calls).as_bytes(),
    );
    assert!(text.contains("launch: one-thread"), "{text}");
    let report = json(&["sim", &scenario(&text)], 0);
    assert_eq!(report["communicators"].as_array().unwrap().len(), 1);
    assert_eq!([&report["ranks"], &report["collectives"][0]["calls"]], [4, 5]);
}

#[test]
fn the_gpu_and_the_links_that_a_log_names_are_kept() {
    let with = |link: &dyn Fn(u32) -> String| {
        let mut text = String::from(
            "GPU 0: NVIDIA H100 PCIe\nbox:9:10 [0] NCCL INFO === System : maxBw 1.0 ===\n",
        );
        for gpu in 0..4 {
            text += &format!("box:9:10 [0] NCCL INFO + PCI[24.0] - GPU/0-{gpu}000 ({gpu})\n");
            text += &format!("box:9:10 [0] NCCL INFO       {}\n", link(gpu));
        }
        imported((text + &String::from_iter((0..4).map(|device| init_line(device, 4)))).as_bytes())
    };
    let bridged = with(&|gpu| format!("+ NVL[240.0] - GPU/0-{}000", gpu ^ 1));
    for key in ["gpu: h100-pcie", "interconnect: nvlink-bridge", "link_rate: 240GB/s"] {
        assert!(bridged.contains(key), "{bridged}");
    }
    assert!(with(&|_| "+ NVL[370.8] - NVS/0-0".into()).contains("interconnect: nvswitch"));
    assert!(with(&|_| String::new()).contains("interconnect: pcie"));
}

#[test]
fn a_scenario_may_have_as_many_different_calls_as_a_long_log_gives() {
    const CALLS: usize = 51_000;
    let steps =
        String::from_iter((1..=CALLS).map(|count| format!("- reduce: {{size: {}}}\n", 4 * count)));
    let text = format!("cluster: {{ gpu: t4, gpus_per_node: 1 }}\nworkload:\n{steps}");
    assert_eq!(ringwright_scenarios::parse(&text).unwrap().workload.sites.len(), CALLS);
}
