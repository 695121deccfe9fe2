//! `top` on NCCL's RAS service, and on its saved reports.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;

use serde_json::{Value, json};

use crate::common::{json, ringwright, scenario};
use crate::verdict;

/// Each rank's launches of all-reduces and broadcasts. A rank without counts is dead.
fn report(counts: [Option<[u64; 2]>; 4]) -> String {
    let rank = |(rank, counts): (u32, Option<[u64; 2]>)| {
        let mut report = json!({ "rank": rank, "host": format!("10.0.0.{rank}"), "pid": 70 + rank, "cuda_dev": 0 });
        match counts {
            Some([reductions, broadcasts]) => {
                report["collective_counts"] =
                    json!({ "AllReduce": reductions, "Broadcast": broadcasts });
            }
            None => report["status"] = json!({ "unresponsive": true, "considered_dead": true }),
        }
        report
    };
    let (missing, ranks): (Vec<_>, Vec<Value>) =
        (0..).zip(counts).map(rank).partition(|rank| rank["status"].is_object());
    let world = json!({ "hash": "0x5e", "size": 4, "ranks": ranks, "missing_ranks": missing });
    json!({ "nccl_version": "2.28.9", "communicators": [world] }).to_string()
}

/// Serves on loopback, and returns the address. `answer` gets the number of the request.
fn serve(greeting: &'static str, answer: impl Fn(u64) -> String + Send + 'static) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap().to_string();
    std::thread::spawn(move || {
        for (number, client) in (0..).zip(listener.incoming().flatten()) {
            for line in BufReader::new(&client).lines().map_while(Result::ok) {
                let is_last = line == "STATUS";
                let text = if is_last { answer(number) } else { greeting.into() };
                if (&client).write_all(text.as_bytes()).is_err() || is_last {
                    break;
                }
            }
        }
    });
    address
}

#[test]
fn a_saved_report_names_the_rank_that_is_behind_differs_or_is_dead() {
    let usual = Some([9, 1]);
    for (odd, kind) in [(Some([8, 1]), "absent"), (Some([8, 2]), "other_call"), (None, "died")] {
        let top = json(&["top", &scenario(&report([usual, odd, usual, usual]))], 1);
        assert_eq!(verdict(&top), json!([kind, [1]]));
        assert_eq!(
            json!([top["diagnosis"]["host"], top["diagnosis"]["pid"]]),
            json!(["10.0.0.1", 71])
        );
    }
    json(&["top", &scenario(&report([usual; 4]))], 0);
}

#[test]
fn a_live_rank_that_is_behind_is_named_only_if_it_stays_there() {
    let with_last_at = |count: u64| report([1, 1, 1, 0].map(|ahead| Some([count + ahead, 0])));
    let busy = serve("OK\n", with_last_at);
    let stuck = serve("OK\n", move |_| with_last_at(5));
    std::thread::scope(|scope| {
        scope.spawn(|| json(&["top", "--ras", &busy], 0));
        assert_eq!(verdict(&json(&["top", "--ras", &stuck], 1)), json!(["absent", [3]]));
    });
}

#[test]
fn a_service_that_has_no_json_is_refused_with_the_cause() {
    let old = serve("ERROR: Unknown command\x1b[2J\n", |_| String::new());
    let error = ringwright(&["top", "--ras", &old]).error_text();
    assert!(error.contains("NCCL 2.28.7") && !error.contains('\x1b'), "{error}");
    let error =
        ringwright(&["top", "--ras", &serve("OK\n", |_| "{\"communica".into())]).error_text();
    assert!(error.contains("no report of NCCL's RAS"), "{error}");
}
