//! A scenario from the dumps of PyTorch's flight recorder.

mod dump;
mod pickle;
mod reconcile;

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use dump::Dump;
pub use dump::is_dump;
use reconcile::{ProcessGroup, Reconciler, list_ranks};
use ringwright_text::{BadInput, file_error, printable};
use ringwright_types::Rank;

use crate::setting::{Imported, Setting};
use crate::steps;
use crate::trace::{CommIndex, Group, Trace, WORLD};

const MAX_ENTRIES: usize = 20_000_000;
const MAX_NAMES_IN_A_NOTE: usize = 8;

fn read_all(files: &[PathBuf]) -> Result<BTreeMap<Rank, Dump>, BadInput> {
    let mut dumps = BTreeMap::new();
    let mut entries = 0;
    for path in files {
        let dump = dump::read(path)?;
        let rank = dump.rank.or((files.len() == 1).then_some(0)).ok_or_else(|| {
            file_error(path, "a dump's rank is the number in its name, and this one has none")
        })?;
        entries += dump.entries.len();
        if dumps.insert(rank, dump).is_some() {
            return Err(file_error(path, format!("it is a second dump of rank {rank}")));
        }
        if entries > MAX_ENTRIES {
            let cause = format!("the dumps have more than the limit of {MAX_ENTRIES} entries");
            return Err(file_error(path, cause));
        }
    }
    Ok(dumps)
}

/// Puts the communicator in a group, and returns the group's name. Disjoint communicators of one
/// description and size share a group.
fn assign_group(trace: &mut Trace, communicator: CommIndex) -> String {
    let members: BTreeSet<Rank> = trace.members(communicator).iter().copied().collect();
    let stem = steps::stem(&trace.communicators[communicator].name);
    let fits = |index: usize| {
        let group = &trace.initial_groups[index];
        if group.name == WORLD {
            return group.communicators.is_empty() && members.len() as u32 == trace.world_size;
        }
        let mut others = group.communicators.iter().flat_map(|&other| trace.members(other));
        group.name == format!("{stem}{index}")
            && trace.members(group.communicators[0]).len() == members.len()
            && !others.any(|rank| members.contains(rank))
    };
    let count = trace.initial_groups.len();
    let index = (0..count).find(|&index| fits(index)).unwrap_or(count);
    if index == count {
        let name = format!("{stem}{index}");
        trace.initial_groups.push(Group { name, communicators: Vec::new() });
    }
    trace.initial_groups[index].communicators.push(communicator);
    trace.initial_groups[index].name.clone()
}

/// Sorts the entries by process group, and adds each group to the trace.
fn process_groups<'a>(
    dumps: &'a BTreeMap<Rank, Dump>,
    trace: &mut Trace,
) -> Result<Vec<ProcessGroup<'a>>, BadInput> {
    let mut groups = BTreeMap::new();
    for (&rank, dump) in dumps {
        for entry in &dump.entries {
            let Some(config) = dump.groups.get(&entry.group) else { continue };
            // Groups that were split off together may share a name.
            let key = (&entry.group, config.members.first().copied().unwrap_or(0));
            let group = groups.entry(key).or_insert_with(|| {
                let mut members = config.members.clone();
                if members.is_empty() {
                    members.extend(0..trace.world_size);
                }
                let communicator = trace.add_communicator(&config.description, members.clone());
                ProcessGroup::new(assign_group(trace, communicator), communicator, members)
            });
            if !group.has_member(rank) {
                let name = printable(&entry.group);
                return Err(BadInput(format!(
                    "rank {rank} is not in its group {name:?}; does each file's name end in its \
                     rank?"
                )));
            }
            group.add(rank, entry);
        }
    }
    Ok(groups.into_values().collect())
}

/// Says what the dumps lack.
fn gaps(dumps: &BTreeMap<Rank, Dump>, world_size: u32) -> Vec<String> {
    let mut notes = Vec::new();
    let missing: Vec<_> = (0..world_size).filter(|rank| !dumps.contains_key(rank)).collect();
    let wrapped: Vec<_> = dumps.keys().copied().filter(|rank| dumps[rank].is_wrapped).collect();
    for (ranks, what) in [
        (missing, "there is no dump of"),
        (wrapped, "early entries were overwritten in the dumps of"),
    ] {
        if !ranks.is_empty() {
            let ranks = list_ranks(&ranks);
            notes.push(format!("{what} {ranks}; what is unknown is taken from the others"));
        }
    }
    let mut left_out = BTreeSet::new();
    for dump in dumps.values() {
        left_out.extend(&dump.unknown);
        let groups = dump.entries.iter().map(|entry| &entry.group);
        left_out.extend(groups.filter(|&group| !dump.groups.contains_key(group)));
    }
    if !left_out.is_empty() {
        let names: Vec<_> = left_out.into_iter().take(MAX_NAMES_IN_A_NOTE).collect();
        notes.push(format!("entries of these kinds or groups are left out: {names:?}"));
    }
    notes
}

pub fn import(files: &[PathBuf]) -> Result<Imported, BadInput> {
    let dumps = read_all(files)?;
    let configs = dumps.values().flat_map(|dump| dump.groups.values());
    let ranks = configs.flat_map(|config| &config.members).chain(dumps.keys());
    let mut trace = Trace {
        world_size: ranks.max().map_or(1, |last| last + 1),
        initial_groups: vec![Group { name: WORLD.into(), communicators: Vec::new() }],
        ..Trace::default()
    };
    let groups = process_groups(&dumps, &mut trace)?;
    let mut reconciler = Reconciler::new(&dumps);
    for group in &groups {
        reconciler.add_group(group);
    }
    let mut notes = reconciler.finish(&mut trace);
    notes.extend(gaps(&dumps, trace.world_size));
    if groups.is_empty() {
        notes.push("the dumps hold no call; set TORCH_NCCL_TRACE_BUFFER_SIZE".into());
    } else {
        notes.push("dumps give no roots, reductions or streams".into());
    }
    let library = dumps.values().find_map(|dump| dump.library.clone());
    Setting { library, notes, ..Setting::default() }.into_scenario("flight-recorder dumps", &trace)
}
