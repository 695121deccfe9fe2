//! Groups and calls as a scenario spells them.

use ringwright_telemetry::trace::Called;
use ringwright_types::Rank;
use ringwright_types::operation::{Collective, DataType, Operation, ReduceOp};
use ringwright_types::units::{GIB, KIB, MIB};

/// Exact, unlike a size in a report.
fn size(bytes: u64) -> String {
    let fits = |&(unit, _): &(u64, _)| bytes > 0 && bytes.is_multiple_of(unit);
    let (unit, name) =
        [(GIB, "GiB"), (MIB, "MiB"), (KIB, "KiB")].into_iter().find(fits).unwrap_or((1, ""));
    format!("{}{name}", bytes / unit)
}

/// What the communicator's name has that is the same in every run and needs no quotes.
pub fn stem(name: &str) -> String {
    let plain: String =
        name.chars().filter(|c| c.is_ascii_alphanumeric() || *c == '_').take(40).collect();
    let is_given = !name.starts_with("comm-") && !["world", "split", "undefined"].contains(&name);
    if is_given && plain.starts_with(char::is_alphabetic) { plain } else { "group".into() }
}

pub fn group(name: &str, sets: &[&[Rank]], world: u32) -> String {
    let size = sets[0].len() as u32;
    let stride = sets[0].get(1).map_or(1, |second| second.saturating_sub(sets[0][0]).max(1));
    let is_regular = |set: &&[Rank]| {
        (set[0] / stride).is_multiple_of(size)
            && set.iter().copied().eq((0..size).map(|at| set[0] + at * stride))
    };
    let members = match stride {
        _ if sets.len() as u32 * size != world || !sets.iter().all(is_regular) => {
            format!("ranks: {sets:?}")
        }
        1 => format!("size: {size}"),
        _ => format!("size: {size}, stride: {stride}"),
    };
    format!("group: {{ name: {name}, {members} }}")
}

/// One call or a batch, on a group of `ranks`. Stream 0 is `main`.
pub fn calls(calls: &[Called], group: &str, ranks: u32, stream: usize) -> String {
    let call = |&Called { operation, transfer }: &Called| {
        let Operation { collective, data_type, op, root, .. } = operation;
        let (name, peer) = match transfer {
            Some((true, peer)) => ("send", Some(format!("to: {peer}"))),
            Some((false, peer)) => ("recv", Some(format!("from: {peer}"))),
            None => (collective.name(), None),
        };
        let has_data = collective != Collective::Barrier;
        let fields = [
            peer,
            has_data.then(|| format!("size: {}", size(operation.size(ranks)))),
            (has_data && data_type != DataType::F32).then(|| format!("dtype: {data_type}")),
            (collective.reduces() && op != ReduceOp::Sum).then(|| format!("op: {op}")),
            (collective.has_root() && root > 0).then(|| format!("root: {root}")),
            (group != "world").then(|| format!("group: {group}")),
            (stream > 0).then(|| format!("stream: s{stream}")),
        ];
        format!("{name}: {{ {} }}", fields.into_iter().flatten().collect::<Vec<_>>().join(", "))
    };
    match calls {
        [only] => call(only),
        _ => {
            format!("batch: [{{ {} }}]", calls.iter().map(call).collect::<Vec<_>>().join(" }, { "))
        }
    }
}

pub fn only(ranks: &[Rank], step: &str) -> String {
    format!("only: {{ ranks: {ranks:?}, steps: [{{ {step} }}] }}")
}
