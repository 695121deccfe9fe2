//! The lines that PyTorch's watchdog logs when a call times out, as dumps of the little that they show.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use ringwright_engine::comm::MAX_RANKS;
use ringwright_telemetry::snapshot::{CallState, Process};
use ringwright_text::{BadInput, lines, pattern};
use ringwright_types::Rank;
use ringwright_types::operation::{Collective, DataType, Operation};
use ringwright_types::units::MAX_BYTES;

use super::dump::{Counts, Dump, Entry, GroupConfig, Transfer, collective};

const DEFAULT_GROUP: &str = "default_pg";
/// The watchdog does not name the peer of a send or a receive.
const UNKNOWN_PEER: Rank = Rank::MAX;

/// A process group's name and its description.
type GroupName = (String, String);

#[derive(Clone, Copy, PartialEq)]
struct Timeout {
    sequence: u64,
    operation: Operation,
    is_send: bool,
}

/// What one rank has logged of one group.
#[derive(Default)]
struct Standing {
    /// The rank within the group.
    place: Rank,
    /// With the number of its line among the watchdog's.
    timeout: Option<(Timeout, u64)>,
    counts: Option<Counts>,
}

#[derive(Default)]
struct RankLines {
    /// A timeout's own line names no group. The next line does.
    unplaced: Option<(Timeout, Rank)>,
    groups: BTreeMap<GroupName, Standing>,
}

#[derive(Default)]
pub struct WatchdogLog {
    /// By the `[rankN]` with which newer releases start each line.
    prefixed: BTreeMap<Rank, RankLines>,
    /// By the rank within the group, which is all that older releases log.
    bare: BTreeMap<Rank, RankLines>,
    timeouts: u64,
    world_size: u32,
    /// From NCCL's lines, each with the size of the communicator that gave it.
    processes: BTreeMap<Rank, (u32, Process)>,
    /// Whether NCCL has logged its calls too.
    pub has_calls: bool,
}

fn rank_in(text: &str) -> Option<Rank> {
    text.parse().ok().filter(|&rank| rank < MAX_RANKS)
}

fn timeout_in(text: &str) -> Option<(Timeout, Rank)> {
    let found = pattern!(
        r"\[rank ([0-9]+)\] watchdog caught collective operation timeout: worknccl\((?:seqnum=([0-9]+), )?optype=(\w+)(?:, numelin=([0-9]+), numelout=([0-9]+))?"
    )
    .captures(text)?;
    let number = |index| found.get(index).and_then(|text| text.as_str().parse::<u64>().ok());
    let count = number(4).max(number(5)).filter(|&count| count < MAX_BYTES / 8).unwrap_or(0);
    // A coalesced call is nearly always a batch of sends and receives.
    let collective = collective(&found[3]).unwrap_or(Collective::SendRecv);
    let operation = Operation::new(collective, count, DataType::F32);
    let timeout =
        Timeout { sequence: number(2).unwrap_or(1), operation, is_send: &found[3] == "send" };
    Some((timeout, rank_in(&found[1])?))
}

fn group_in(text: &str) -> Option<(GroupName, Rank)> {
    let found =
        pattern!(r"\[pg (?:id [0-9]+ pg guid )?([^ (\]]+) ?(?:\(([^)]*)\))? rank ([0-9]+)\]")
            .captures(text)?;
    let usual = if &found[1] == "0" { DEFAULT_GROUP } else { "" };
    let description = found.get(2).map_or(usual, |description| description.as_str());
    Some(((found[1].into(), description.into()), rank_in(&found[3])?))
}

fn counts_in(text: &str) -> Option<Counts> {
    let found = pattern!(
        r"last enqueued (?:nccl )?work: (-?[0-9]+).*last completed (?:nccl )?work: (-?[0-9]+)"
    );
    let (_, numbers) = found.captures(text)?.extract();
    let [enqueued, completed] = numbers.map(|number| number.parse().unwrap_or(0));
    Some(Counts { enqueued, completed })
}

impl RankLines {
    fn place_timeout(&mut self, group: GroupName, number: u64) {
        if let Some((timeout, place)) = self.unplaced.take() {
            let standing = self.groups.entry(group).or_default();
            standing.place = place;
            standing.timeout = Some((timeout, number));
        }
    }

    /// The same timeout is logged again when it becomes an exception.
    fn knows(&self, timeout: Timeout) -> bool {
        self.groups
            .values()
            .any(|standing| standing.timeout.is_some_and(|known| known.0 == timeout))
    }
}

/// The members of each group that has these world ranks at these places. Groups are taken to have
/// evenly spaced members, and several may share a name.
fn members_by_rank(places: &[(Rank, Rank)], size: u32) -> BTreeMap<Rank, Vec<Rank>> {
    let first_of =
        |stride: u32, (rank, place): (Rank, Rank)| rank.checked_sub(place.checked_mul(stride)?);
    let groups_with = |stride| {
        let firsts = places.iter().map(|&each| first_of(stride, each));
        Some((firsts.collect::<Option<BTreeSet<_>>>()?.len(), stride))
    };
    let &(first_rank, first_place) = &places[0];
    let strides = places.iter().filter(|(_, place)| *place > first_place);
    let strides = BTreeSet::from_iter(
        strides.map(|(rank, place)| (rank - first_rank) / (place - first_place)),
    );
    let stride =
        strides.into_iter().filter(|&stride| stride > 0).take(64).filter_map(groups_with).min();
    let members = |&(rank, place): &(Rank, Rank)| {
        let spaced = stride.and_then(|(_, stride)| {
            let all = (first_of(stride, (rank, place))?..MAX_RANKS).step_by(stride as usize);
            Some(all.take(size as usize).collect())
        });
        (rank, spaced.unwrap_or(vec![rank]))
    };
    places.iter().map(members).collect()
}

impl WatchdogLog {
    pub fn add_file(&mut self, path: &Path) -> Result<(), BadInput> {
        lines::read(path, |line| {
            // Ranks that write to one file run into each other's lines.
            let starts = pattern!(r"\[rank[0-9]+\]:").find_iter(line).map(|found| found.start());
            let bounds = Vec::from_iter([0].into_iter().chain(starts).chain([line.len()]));
            bounds.windows(2).for_each(|pair| self.add_message(&line[pair[0]..pair[1]]));
            Ok(())
        })
    }

    pub fn has_timeouts(&self) -> bool {
        self.timeouts > 0
    }

    fn add_message(&mut self, text: &str) {
        let prefix =
            pattern!(r"^\[rank([0-9]+)\]:").captures(text).and_then(|found| rank_in(&found[1]));
        self.world_size = self.world_size.max(prefix.map_or(0, |rank| rank + 1));
        if text.contains("nccl info") {
            return self.add_nccls_line(text);
        }
        let timeout = timeout_in(text);
        let group = group_in(text);
        let Some(place) = timeout.map(|found| found.1).or(group.as_ref().map(|found| found.1))
        else {
            return;
        };
        let lines = match prefix {
            Some(rank) => self.prefixed.entry(rank).or_default(),
            None => self.bare.entry(place).or_default(),
        };
        if timeout.is_some_and(|(timeout, _)| !lines.knows(timeout)) {
            lines.unplaced = timeout;
            self.timeouts += 1;
        }
        let counts = counts_in(text);
        if let Some((group, place)) = group.filter(|_| timeout.is_some() || counts.is_some()) {
            // The default group logs the dump signal, whichever group has timed out.
            if !text.contains("dump signal") {
                lines.place_timeout(group.clone(), self.timeouts);
            }
            let standing = lines.groups.entry(group).or_default();
            standing.place = place;
            standing.counts = counts.or(standing.counts);
        }
    }

    fn add_nccls_line(&mut self, text: &str) {
        self.has_calls |= text.contains(": opcount ");
        let init = pattern!(
            r"([\w.-]+):([0-9]+):[0-9]+ \[[0-9]+\] nccl info .*rank ([0-9]+) nranks ([0-9]+)"
        );
        let Some((_, [host, pid, rank, ranks])) = init.captures(text).map(|found| found.extract())
        else {
            return;
        };
        let (Ok(pid), Some(rank), Some(ranks)) = (pid.parse(), rank_in(rank), rank_in(ranks))
        else {
            return;
        };
        self.world_size = self.world_size.max(ranks);
        if self.processes.get(&rank).is_none_or(|known| known.0 <= ranks) {
            self.processes.insert(rank, (ranks, Process { host: host.into(), pid }));
        }
    }

    pub fn process_of(&self, rank: Rank) -> Option<Process> {
        let (ranks, process) = self.processes.get(&rank)?;
        (*ranks == self.world_size).then(|| process.clone())
    }

    pub fn take_dumps(&mut self) -> BTreeMap<Rank, Dump> {
        let has_prefixes = !self.prefixed.is_empty();
        let mut ranks =
            std::mem::take(if has_prefixes { &mut self.prefixed } else { &mut self.bare });
        ranks.retain(|_, lines| lines.unplaced.is_some() || !lines.groups.is_empty());
        self.world_size = self.world_size.max(ranks.keys().max().map_or(0, |last| last + 1));
        let mut places = BTreeMap::<GroupName, Vec<(Rank, Rank)>>::new();
        let mut sizes = BTreeMap::<String, u32>::new();
        for (&rank, lines) in &mut ranks {
            let is_world = lines.unplaced.is_some_and(|(_, place)| place == rank);
            let group = if is_world { ("0", DEFAULT_GROUP) } else { ("without a name", "") };
            lines.place_timeout((group.0.into(), group.1.into()), u64::MAX);
            for (group, standing) in &lines.groups {
                places.entry(group.clone()).or_default().push((rank, standing.place));
                let size = sizes.entry(Self::kind_of(group).into()).or_default();
                *size = (standing.place + 1).max(*size);
            }
        }
        let mut dumps = BTreeMap::<Rank, Dump>::new();
        for (group @ (name, description), places) in &places {
            let size = sizes[Self::kind_of(group)];
            let is_world = description == DEFAULT_GROUP
                || places.iter().all(|(rank, place)| rank == place) && 2 * size > self.world_size;
            let world = std::sync::Arc::from_iter(0..self.world_size);
            let mut members =
                if is_world { BTreeMap::new() } else { members_by_rank(places, size) };
            for &(rank, _) in places {
                let blank = || Dump {
                    is_from_log: true,
                    is_wrapped: true,
                    process: self.process_of(rank),
                    ..Dump::default()
                };
                let dump = dumps.entry(rank).or_insert_with(blank);
                let members = members.remove(&rank).map_or(world.clone(), Into::into);
                dump.groups.insert(
                    name.clone(),
                    GroupConfig { description: description.clone(), members },
                );
                let standing = &ranks[&rank].groups[group];
                dump.counts.extend(standing.counts.map(|counts| (name.clone(), counts)));
                dump.entries.extend(standing.entry(name));
            }
        }
        dumps
    }

    /// Groups of one kind have one size.
    fn kind_of((name, description): &GroupName) -> &str {
        if description.is_empty() || description == "undefined" { name } else { description }
    }
}

impl Standing {
    fn entry(&self, group: &str) -> Option<Entry> {
        let (Timeout { sequence, operation, is_send }, number) = self.timeout?;
        let [from, to] =
            if is_send { [self.place, UNKNOWN_PEER] } else { [UNKNOWN_PEER, self.place] };
        Some(Entry {
            group: group.into(),
            sequence,
            time: (0, number),
            state: CallState::Unfinished,
            batch: number,
            follows_transfers: false,
            call_site: String::new(),
            operation,
            transfer: (operation.collective == Collective::SendRecv).then_some(Transfer {
                is_send,
                from,
                to,
            }),
        })
    }
}
