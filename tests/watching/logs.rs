//! `top` on the lines of PyTorch's watchdog.

use serde_json::{Value, json};

use crate::common::{json, ringwright, scenario};
use crate::verdict;

fn timeout(rank: u32, (group, place): (&str, u32), number: u32, call: &str) -> String {
    let prefix = format!("7: [rank{rank}]:[E1231 08:15:02.1 ProcessGroupNCCL.cpp:1]");
    format!(
        "{prefix} [Rank {place}] Watchdog caught collective operation timeout: WorkNCCL(SeqNum={number}, \
         OpType={call}, NumelIn=640, NumelOut=640, Timeout(ms)=5000) ran for 5001 milliseconds before timing out.\n\
         {prefix} [PG ID 2 PG GUID {group} Rank {place}]  failure detected by watchdog at work sequence id: \
         {number} PG status: last enqueued work: {number}, last completed work: {}\n",
        number - 1
    )
}

fn in_world(ranks: &[u32]) -> String {
    ranks.iter().map(|&rank| timeout(rank, ("0(default_pg)", rank), 12, "ALLREDUCE")).collect()
}

fn top(log: &str) -> Value {
    json(&["top", &scenario(log)], 1)
}

#[test]
fn the_rank_without_a_line_is_named_however_the_log_is_saved() {
    let log = format!("step 11 loss 2.5\n{}", in_world(&[3, 0, 2]));
    for saved in [log.clone(), log.replace('\n', "\r\n"), log.replace(".\n7: ", "."), log.repeat(2)]
    {
        assert_eq!(verdict(&top(&saved)), json!(["unseen", [1]]), "{saved}");
    }
    let imported = ringwright(&["import", &scenario(&log)]).stdout;
    assert_eq!(json(&["sim", &scenario(&imported)], 1)["failure"]["rank"], 1);
}

#[test]
fn the_last_rank_is_named_only_if_the_log_shows_that_there_is_one() {
    let log = in_world(&[0, 1, 2]);
    assert_eq!(verdict(&top(&log)), json!(["undecided", []]));
    let diagnosis = &top(&format!(
        "node9:812:900 [3] NCCL INFO comm 0x1 rank 3 nranks 4 cudaDev 3 - Init COMPLETE\n{log}"
    ))["diagnosis"];
    assert_eq!(
        json!([diagnosis["rank"], diagnosis["host"], diagnosis["pid"]]),
        json!([3, "node9", 812])
    );
}

#[test]
fn a_rank_in_another_call_or_with_lower_counts_is_named() {
    let others = in_world(&[0, 1, 3]);
    let other_call = timeout(2, ("0(default_pg)", 2), 12, "BROADCAST");
    assert_eq!(verdict(&top(&(others.clone() + &other_call))), json!(["other_call", [2]]));
    let signal = "[rank2]:[E1231 08:15:03.0 ProcessGroupNCCL.cpp:2] [PG ID 0 PG GUID 0(default_pg) Rank 2] Received a \
                  dump signal. Last enqueued NCCL work: 11, last completed NCCL work: 11.\n";
    assert_eq!(verdict(&top(&(others + signal))), json!(["absent", [2]]));
}

#[test]
fn ranks_of_a_group_are_turned_into_world_ranks() {
    let members = [(1, 0), (5, 2), (7, 3)];
    let log: String = members
        .map(|(rank, place)| timeout(rank, ("9(data)", place), 4, "_ALLGATHER_BASE"))
        .concat();
    assert_eq!(verdict(&top(&log)), json!(["unseen", [3]]));
}

#[test]
fn a_log_without_a_timeout_is_refused() {
    let error = ringwright(&["top", &scenario("all is well\n")]).error_text();
    assert!(error.contains("no timeout of PyTorch's watchdog"), "{error}");
}
