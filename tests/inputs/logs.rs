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
