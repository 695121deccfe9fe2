//! A simulation's history as a Perfetto trace: a track for each stream, and one for each GPU's memory.

use std::collections::HashSet;

use prost::Message;
use ringwright_scenarios::Scenario;

use crate::Report;

#[derive(Message)]
struct Trace {
    #[prost(message, repeated, tag = "1")]
    packets: Vec<Packet>,
}

#[derive(Message)]
struct Packet {
    #[prost(uint64, optional, tag = "8")]
    timestamp: Option<u64>,
    #[prost(uint32, tag = "10")]
    sequence: u32,
    #[prost(message, optional, tag = "11")]
    event: Option<Event>,
    #[prost(message, optional, tag = "60")]
    track: Option<Track>,
}

#[derive(Message)]
struct Track {
    #[prost(uint64, tag = "1")]
    uuid: u64,
    #[prost(string, tag = "2")]
    name: String,
    #[prost(message, optional, tag = "8")]
    counter: Option<Counter>,
}

#[derive(Message)]
struct Counter {
    #[prost(int32, tag = "3")]
    unit: i32,
}

#[derive(Message)]
struct Event {
    #[prost(int32, tag = "9")]
    kind: i32,
    #[prost(uint64, tag = "11")]
    track: u64,
    #[prost(string, optional, tag = "23")]
    name: Option<String>,
    #[prost(int64, optional, tag = "30")]
    value: Option<i64>,
}

const BEGIN: i32 = 1;
const END: i32 = 2;
const COUNTER: i32 = 4;
const UNIT_BYTES: i32 = 3;
const FIRST_MEMORY_TRACK: u64 = 1 << 32;

pub fn perfetto(scenario: &Scenario, report: &Report) -> Vec<u8> {
    let workload = &scenario.workload;
    let mut packets = Vec::new();
    let mut described = HashSet::new();
    let mut add = |time: f64, event: Event, name: &dyn Fn() -> String| {
        if described.insert(event.track) {
            let track = Track {
                uuid: event.track,
                name: name(),
                counter: (event.kind == COUNTER).then_some(Counter { unit: UNIT_BYTES }),
            };
            packets.push(Packet { timestamp: None, sequence: 1, event: None, track: Some(track) });
        }
        packets.push(Packet {
            timestamp: Some((time * 1e9).round() as u64),
            sequence: 1,
            event: Some(event),
            track: None,
        });
    };
    for activity in &report.timeline.activities {
        let track = activity.stream as u64 + 1;
        let streams = workload.streams.len();
        let site = activity.tag.and_then(|tag| workload.site_of(tag));
        let name = site.map_or("compute".into(), |site| {
            format!("{} on {}, line {}", site.calls[0].name(), site.group.name, site.line)
        });
        let title = || {
            format!(
                "rank {} {}",
                activity.stream / streams,
                workload.streams[activity.stream % streams]
            )
        };
        add(activity.start, Event { kind: BEGIN, track, name: Some(name), value: None }, &title);
        add(activity.end, Event { kind: END, track, name: None, value: None }, &title);
    }
    for &(time, gpu, bytes) in &report.timeline.memory {
        let event = Event {
            kind: COUNTER,
            track: FIRST_MEMORY_TRACK + u64::from(gpu),
            name: None,
            value: Some(bytes as i64),
        };
        add(time, event, &|| format!("GPU {gpu} memory"));
    }
    Trace { packets }.encode_to_vec()
}
