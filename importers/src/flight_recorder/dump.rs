//! One rank's dump of PyTorch's flight recorder.

use std::collections::BTreeMap;

use std::io::Read;
use std::path::Path;

use ringwright_engine::comm::MAX_RANKS;
use ringwright_text::{BadInput, decode, file_error, pattern};
use ringwright_types::Rank;
use ringwright_types::operation::{Collective, DataType, Operation};
use ringwright_types::units::{Bytes, MAX_BYTES, MIB};
use serde::Deserialize;
use serde_json::Value;

use super::pickle;

const MAX_FILE_BYTES: u64 = 256 * MIB;
const PICKLE: u8 = 0x80;

pub struct Dump {
    pub rank: Option<Rank>,
    pub library: Option<String>,
    /// By the process group's name.
    pub groups: BTreeMap<String, GroupConfig>,
    pub entries: Vec<Entry>,
    /// Whether early entries have been overwritten.
    pub is_wrapped: bool,
    /// Kinds of entry that have no step.
    pub unknown: Vec<String>,
}

pub struct GroupConfig {
    pub description: String,
    /// Empty if the group has every rank.
    pub members: Vec<Rank>,
}

/// When an entry was made, in nanoseconds, and its number in the dump.
pub type Timestamp = (i64, u64);

/// A send or a receive, between ranks of the process group.
pub struct Transfer {
    pub is_send: bool,
    pub from: Rank,
    pub to: Rank,
}

pub struct Entry {
    pub group: String,
    pub sequence: u64,
    pub time: Timestamp,
    pub is_done: bool,
    /// Its count is of the larger buffer.
    pub operation: Operation,
    pub transfer: Option<Transfer>,
}

#[derive(Deserialize)]
struct Written {
    #[serde(default)]
    entries: Vec<WrittenEntry>,
    #[serde(default)]
    pg_config: BTreeMap<String, Value>,
    #[serde(alias = "comm_lib_version")]
    nccl_version: Option<String>,
    pg_status: Option<Value>,
    #[serde(alias = "traceEvents", alias = "nodes")]
    trace: Option<serde::de::IgnoredAny>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct WrittenEntry {
    record_id: u64,
    process_group: Vec<String>,
    #[serde(alias = "seq_id")]
    collective_seq_id: u64,
    profiling_name: String,
    time_created_ns: Option<i64>,
    state: String,
    input_sizes: Vec<Vec<u64>>,
    output_sizes: Vec<Vec<u64>>,
    input_dtypes: Vec<String>,
    output_dtypes: Vec<String>,
}

fn start_of(path: &Path, count: u64) -> Result<Vec<u8>, BadInput> {
    let mut bytes = Vec::new();
    let read =
        ringwright_text::open(path).and_then(|file| file.take(count).read_to_end(&mut bytes));
    read.map(|_| bytes).map_err(|error| file_error(path, error))
}

pub fn is_dump(path: &Path) -> Result<bool, BadInput> {
    let start = start_of(path, 256)?;
    let text = decode(&start);
    let is_json =
        text.trim_start().starts_with('{') && !pattern!(r#"^\s*\{"log":"#).is_match(&text);
    Ok(is_json || start.first() == Some(&PICKLE))
}

/// Types that NCCL lacks travel as bytes, of which there are then this many for an element.
fn data_type(name: &str) -> Option<(DataType, u64)> {
    use DataType::*;
    let types = [
        ("float", F32, 1),
        ("bfloat16", Bf16, 1),
        ("half", F16, 1),
        ("double", F64, 1),
        ("long", I64, 1),
        ("int", I32, 1),
        ("char", I8, 1),
        ("byte", U8, 1),
        ("bool", U8, 1),
        ("short", U8, 2),
        ("uint32", U32, 1),
        ("uint64", U64, 1),
        ("complexfloat", F32, 2),
        ("complexdouble", F64, 2),
        ("float8_e4m3fn", F8E4M3, 1),
        ("float8_e5m2", F8E5M2, 1),
    ];
    types.into_iter().find(|each| each.0.eq_ignore_ascii_case(name)).map(|each| (each.1, each.2))
}

fn collective(name: &str) -> Option<Collective> {
    use Collective::*;
    let plain = name.replace('_', "");
    // A barrier is an all-reduce of one element.
    let order = [
        AllReduce,
        ReduceScatter,
        AllGather,
        AllToAll,
        Broadcast,
        Reduce,
        Gather,
        Scatter,
        Barrier,
    ];
    let found = order.into_iter().find(|each| plain.contains(&each.name().replace('_', "")));
    found.or((name.contains("send") || name.contains("recv")).then_some(SendRecv))
}

impl WrittenEntry {
    fn read(&self) -> Option<Entry> {
        let name = self.profiling_name.to_lowercase();
        let name = name.strip_prefix("nccl:").or(name.strip_prefix("xccl:"))?;
        let elements = |shapes: &[Vec<u64>]| {
            let each =
                shapes.iter().map(|shape| shape.iter().copied().fold(1, u64::saturating_mul));
            each.fold(0, u64::saturating_add)
        };
        let written_type = self.input_dtypes.iter().chain(&self.output_dtypes).next();
        let (data_type, per_element) =
            written_type.map_or(Some((DataType::F32, 1)), |name| data_type(name))?;
        let count = elements(&self.input_sizes)
            .max(elements(&self.output_sizes))
            .saturating_mul(per_element);
        let operation = Operation::new(
            collective(name)?,
            Some(count).filter(|&count| count < MAX_BYTES / 8)?,
            data_type,
        );
        let transfer = match pattern!(r"(\d{1,7}) *(->|<-) *(\d{1,7})")
            .captures(name)
            .map(|found| found.extract().1)
        {
            Some([from, "->", to]) => {
                Some(Transfer { is_send: true, from: from.parse().ok()?, to: to.parse().ok()? })
            }
            Some([to, _, from]) => {
                Some(Transfer { is_send: false, from: from.parse().ok()?, to: to.parse().ok()? })
            }
            None if operation.collective == Collective::SendRecv => return None,
            None => None,
        };
        Some(Entry {
            group: self.process_group.first()?.clone(),
            sequence: self.collective_seq_id,
            time: (self.time_created_ns.unwrap_or(0), self.record_id),
            is_done: self.state.eq_ignore_ascii_case("completed"),
            operation,
            transfer,
        })
    }
}

fn group(config: &Value) -> Result<GroupConfig, String> {
    let ranks = &config["ranks"];
    let members: Option<Vec<Rank>> = match ranks.as_str() {
        Some(text) => serde_json::from_str(text).ok(),
        None => serde_json::from_value(ranks.clone()).ok(),
    };
    let members = members.filter(|members| members.iter().all(|&rank| rank < MAX_RANKS));
    let members =
        members.ok_or(format!("a group's `ranks` is not a list of ranks below {MAX_RANKS}"))?;
    Ok(GroupConfig { description: config["desc"].as_str().unwrap_or("").into(), members })
}

fn parse(bytes: &[u8]) -> Result<Written, String> {
    let written: Written = match bytes {
        [PICKLE, ..] => serde_json::from_value(pickle::read(bytes, "frames")?),
        _ => serde_json::from_str(&decode(bytes)),
    }
    .map_err(|error| format!("it is no flight-recorder dump: {error}"))?;
    match written {
        Written { trace: Some(_), .. } => {
            Err("it is a profiler's or an execution trace, not a flight-recorder dump".into())
        }
        Written { pg_status: None, .. } if written.pg_config.is_empty() => {
            Err("it is no flight-recorder dump: it has no `pg_config`".into())
        }
        _ => Ok(written),
    }
}

pub fn read(path: &Path) -> Result<Dump, BadInput> {
    let bytes = start_of(path, MAX_FILE_BYTES + 1)?;
    if bytes.len() as u64 > MAX_FILE_BYTES {
        return Err(file_error(
            path,
            format!("the file is over the limit of {}", Bytes(MAX_FILE_BYTES)),
        ));
    }
    let Written { entries, pg_config, nccl_version, .. } =
        parse(&bytes).map_err(|cause| file_error(path, cause))?;
    let name = path.file_name().unwrap_or_default().to_string_lossy().to_lowercase();
    let rank = pattern!(r"rank[-_]?(\d+)")
        .captures_iter(&name)
        .last()
        .or_else(|| pattern!(r"(\d+)\D*$").captures(&name));
    let groups = pg_config.iter().map(|(name, config)| Ok((name.clone(), group(config)?)));
    let skipped = entries
        .iter()
        .filter(|entry| entry.read().is_none())
        .map(|entry| entry.profiling_name.clone());
    Ok(Dump {
        rank: rank.and_then(|found| found[1].parse().ok()).filter(|&rank| rank < MAX_RANKS),
        library: nccl_version.and_then(|text| {
            Some(format!("nccl-{}", pattern!(r"^\d\.\d{1,3}").find(&text)?.as_str()))
        }),
        groups: groups.collect::<Result<_, String>>().map_err(|cause| file_error(path, cause))?,
        is_wrapped: entries.iter().all(|entry| entry.record_id > 0) && !entries.is_empty(),
        unknown: skipped.filter(|name| !name.ends_with(":coalesced")).collect(),
        entries: entries.iter().filter_map(WrittenEntry::read).collect(),
    })
}
