use serde_json::{Value, json};

use crate::common::{file, json, ringwright, scenario};

const CALLS: u64 = 6;

/// A rank of four that has made `CALLS` all-reduces.
pub fn dump() -> Value {
    let entry = |number: u64| {
        json!({
            "record_id": number, "process_group": ["0", "default_pg"], "collective_seq_id": number + 1,
            "profiling_name": "nccl:all_reduce", "time_created_ns": 1000 + number, "state": "completed",
            "input_sizes": [[32, 8]], "output_sizes": [[32, 8]],
            "input_dtypes": ["BFloat16"], "output_dtypes": ["BFloat16"], "frames": [{ "name": "step" }],
        })
    };
    json!({
        "version": "2.9", "nccl_version": "2.27.5", "entries": Value::from_iter((0..CALLS).map(entry)),
        "pg_config": { "0": { "name": "0", "desc": "default_pg", "ranks": "[0, 1, 2, 3]" } },
    })
}

/// Protocol 2.
pub fn pickled(value: &Value) -> Vec<u8> {
    fn part(value: &Value) -> Vec<u8> {
        match value {
            Value::String(text) => {
                [b"X", &(text.len() as u32).to_le_bytes()[..], text.as_bytes()].concat()
            }
            Value::Number(number) => {
                [&b"J"[..], &(number.as_u64().unwrap() as u32).to_le_bytes()].concat()
            }
            Value::Array(items) => {
                [b"](".into(), items.iter().flat_map(part).collect(), vec![b'e']].concat()
            }
            Value::Object(entries) => {
                let pairs =
                    entries.iter().flat_map(|(key, value)| [part(&json!(key)), part(value)]);
                [b"}(".into(), pairs.flatten().collect(), vec![b'u']].concat()
            }
            _ => vec![b'N'],
        }
    }
    [b"\x80\x02".into(), part(value), vec![b'.']].concat()
}

fn entries(dump: &mut Value) -> &mut Vec<Value> {
    dump["entries"].as_array_mut().unwrap()
}

/// All four, with the last call unfinished.
fn stopped() -> Vec<Value> {
    let mut dump = dump();
    entries(&mut dump)[CALLS as usize - 1]["state"] = json!("scheduled");
    vec![dump; 4]
}

/// The scenario, and what it simulates to. A null stands for a missing dump.
fn replay(dumps: &[Value], status: i32) -> (String, Value) {
    let folder = tempfile::tempdir().unwrap();
    for (rank, dump) in dumps.iter().enumerate().filter(|dump| !dump.1.is_null()) {
        let bytes = if rank % 2 == 0 { pickled(dump) } else { dump.to_string().into() };
        std::fs::write(folder.path().join(format!("trace_{rank}")), bytes).unwrap();
    }
    let text = ringwright(&["import", folder.path().to_str().unwrap()]).stdout;
    let report = json(&["sim", &scenario(&text)], status);
    (text, report)
}

#[test]
fn a_healthy_job_folds_and_completes() {
    let (text, report) = replay(&vec![dump(); 4], 0);
    assert!(
        text.ends_with("times: 6, steps: [{all_reduce: {size: 512, dtype: bf16}}]}\n"),
        "{text}"
    );
    assert_eq!(report["library"], "nccl-2.27");
}

#[test]
fn the_rank_that_diverged_is_named() {
    for culprit in 0..4 {
        let mut absent = stopped();
        let mut other = stopped();
        entries(&mut absent[culprit]).pop();
        entries(&mut other[culprit])[CALLS as usize - 1]["profiling_name"] =
            json!("nccl:broadcast");
        for (dumps, words) in [(absent, "never made call 6"), (other, "made another call")] {
            let (text, report) = replay(&dumps, 1);
            assert!(text.contains(&format!("rank {culprit} {words}")), "{text}");
            assert_eq!(report["failure"]["rank"], culprit, "{report:#}");
        }
    }
}

#[test]
fn a_wrapped_buffer_or_a_missing_dump_is_no_divergence() {
    let mut dumps = vec![dump(); 4];
    entries(&mut dumps[1]).drain(..3);
    dumps[2] = Value::Null;
    let (text, report) = replay(&dumps, 0);
    assert!(
        text.contains("no dump of rank 2") && text.contains("overwritten in the dumps of rank 1")
    );
    assert_eq!(report["collectives"][0]["calls"], CALLS);

    let mut dumps = stopped();
    entries(&mut dumps[1]).drain(..3);
    dumps[2] = Value::Null;
    assert_eq!(replay(&dumps, 1).1["failure"]["rank"], 2);
    entries(&mut dumps[3]).pop();
    assert_eq!(replay(&dumps, 1).1["failure"]["rank"], 3);
}

#[test]
fn a_receive_without_its_send_is_named() {
    let mut dumps = vec![dump(); 4];
    let mut receive = entries(&mut dumps[0])[0].clone();
    receive["profiling_name"] = json!("nccl:recv 1<-2");
    receive["state"] = json!("started");
    entries(&mut dumps[1]).push(receive);
    let (text, report) = replay(&dumps, 1);
    assert!(text.contains("rank 2 never sent what rank 1 waits for"), "{text}");
    assert_eq!(report["outcome"], "hang");
}

#[test]
fn a_pickle_is_only_ever_data() {
    let doubling: Vec<u8> = (0..60).flat_map(|_| *b"q\0h\0\x86").collect();
    let cases = [
        (b"\x80\x02cbuiltins\nprint\n)R.".to_vec(), "never run"),
        ([b"\x80\x02N", &doubling[..], b"."].concat(), "beyond the limit"),
        (pickled(&dump())[..200].into(), "cut short"),
        (b"{\"traceEvents\": []}".into(), "profiler"),
    ];
    for (bytes, cause) in cases {
        let error_text = ringwright(&["import", &file(&bytes)]).error_text();
        assert!(error_text.contains(cause), "{error_text}");
    }
}
