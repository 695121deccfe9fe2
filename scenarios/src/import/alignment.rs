//! Flight-recorder dumps, aligned by group and sequence number.
//!
//! A rank that has no dump, or whose buffer has lost an entry, is taken to do what most others do.
//! Only what a dump shows counts as a divergence.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use ringwright_telemetry::trace::Called;
use ringwright_types::Rank;
use ringwright_types::operation::{Collective, Operation};

use super::dump::{Dump, Entry};
use super::{Imported, Setting, dump};
use crate::lines::refusal;
use crate::transcript::fold::Folded;
use crate::transcript::words;
use crate::{BadInput, printable};

const MAX_ENTRIES: usize = 20_000_000;

/// A process group.
struct Set<'a> {
    members: Vec<Rank>,
    /// The `group` step that makes it.
    family: usize,
    /// By sequence number and rank.
    collectives: BTreeMap<u64, BTreeMap<Rank, Vec<&'a Entry>>>,
    /// By sender and receiver, numbered within it: the receives, and the sends.
    transfers: BTreeMap<(Rank, Rank), [Vec<&'a Entry>; 2]>,
}

struct Family {
    name: String,
    sets: Vec<Vec<Rank>>,
}

/// Steps at which the job has stopped come last.
type Order = (bool, (i64, u64));

struct Aligner<'a> {
    dumps: &'a BTreeMap<Rank, Dump>,
    families: Vec<Family>,
    /// By family, sequence number and text.
    shared: BTreeMap<(usize, u64, String), (Order, Vec<Rank>)>,
    steps: Vec<(Order, String)>,
    notes: Vec<String>,
}

fn listed(ranks: &[Rank]) -> String {
    match ranks {
        [only] => format!("rank {only}"),
        [_, _, _, _, _, _, _, _, more @ ..] if !more.is_empty() => {
            format!("ranks {:?} and {} more", &ranks[..8], more.len())
        }
        _ => format!("ranks {ranks:?}"),
    }
}

fn calls(entries: &[&Entry], ranks: u32) -> Vec<Called> {
    let call = |entry: &&Entry| {
        let count = entry.operation.count.div_ceil(entry.operation.collective.blocks(ranks).into());
        Called { operation: Operation { count, ..entry.operation }, transfer: None }
    };
    entries.iter().map(call).collect()
}

/// What ranks must agree on. The sizes of some collectives may differ between them.
fn signature(calls: &[Called]) -> Vec<Operation> {
    let fixed = |&Called { operation, .. }: &Called| match operation.collective {
        Collective::AllToAll | Collective::Gather | Collective::Scatter => {
            Operation { count: 0, ..operation }
        }
        _ => operation,
    };
    calls.iter().map(fixed).collect()
}

impl Aligner<'_> {
    fn collectives(&mut self, set: &Set) {
        let (ranks, name) = (set.members.len() as u32, self.families[set.family].name.clone());
        let (mut seen, mut waiting) = (BTreeSet::<Rank>::new(), BTreeSet::<Rank>::new());
        for (&sequence, holders) in &set.collectives {
            let mut variants = Vec::<(Vec<Called>, Vec<Rank>)>::new();
            for (&rank, entries) in holders {
                let own = calls(entries, ranks);
                match variants.iter_mut().find(|known| signature(&known.0) == signature(&own)) {
                    Some((known, takers)) => {
                        known.iter_mut().zip(own).for_each(|(a, b)| {
                            a.operation.count = a.operation.count.max(b.operation.count)
                        });
                        takers.push(rank);
                    }
                    None => variants.push((own, vec![rank])),
                }
            }
            variants.sort_by_key(|variant| std::cmp::Reverse(variant.1.len()));
            let is_done = holders.values().flatten().any(|entry| entry.is_done);
            // A rank that waits in an earlier call has had no chance to make this one.
            let has_stayed_away = |rank: &Rank| {
                let has_lost_it = |dump: &Dump| dump.is_wrapped && !seen.contains(rank);
                !is_done
                    && !waiting.contains(rank)
                    && self.dumps.get(rank).is_some_and(|dump| !has_lost_it(dump))
            };
            let absent = set.members.iter().copied().filter(|rank| !holders.contains_key(rank));
            let (away, unknown): (Vec<_>, Vec<_>) = absent.partition(has_stayed_away);
            let diverges = variants.len() > 1 || !away.is_empty();
            let odd: Vec<_> = variants[1..].iter().flat_map(|variant| variant.1.clone()).collect();
            for (ranks, what) in
                [(&odd, "made another call than the others as"), (&away, "never made")]
            {
                self.notes.extend(
                    (!ranks.is_empty())
                        .then(|| format!("{} {what} call {sequence} of `{name}`", listed(ranks))),
                );
            }
            if !diverges && !is_done && waiting.is_empty() && !unknown.is_empty() {
                self.notes.push(format!("call {sequence} of `{name}` had not finished, and nothing is known of it for {}", listed(&unknown)));
            }
            for (index, (calls, takers)) in variants.iter().enumerate() {
                let (key, order) = (
                    (set.family, sequence, words::calls(calls, &name, ranks, 0)),
                    (diverges, holders[&takers[0]][0].time),
                );
                let step = self.shared.entry(key).or_insert((order, Vec::new()));
                step.0.0 |= diverges;
                step.1.extend(takers.iter().chain(unknown.iter().filter(|_| index == 0)));
            }
            if diverges {
                return;
            }
            seen.extend(holders.keys());
            waiting.extend(holders.keys().filter(|_| !is_done));
        }
    }

    fn transfers(&mut self, set: &Set) {
        let name = &self.families[set.family].name;
        for (&(from, to), sides) in &set.transfers {
            let ends = [to, from].map(|number| set.members.get(number as usize).copied());
            let [Some(receiver), Some(sender)] = ends else { continue };
            let dumps = [receiver, sender].map(|rank| self.dumps.get(&rank));
            let is_whole = dumps.iter().flatten().all(|dump| !dump.is_wrapped);
            let waits =
                sides.each_ref().map(|side| side.last().is_some_and(|entry| !entry.is_done));
            let lead = usize::from(if is_whole {
                sides[1].len() >= sides[0].len()
            } else {
                waits[1] || !waits[0] && sides[1].len() >= sides[0].len()
            });
            for (index, entry) in sides[lead].iter().enumerate() {
                let has_no_match =
                    if is_whole { index >= sides[1 - lead].len() } else { !waits[1 - lead] };
                let is_alone = !entry.is_done && dumps[1 - lead].is_some() && has_no_match;
                for (side, rank, peer) in [(0, receiver, from), (1, sender, to)]
                    .into_iter()
                    .filter(|end| !is_alone || end.0 == lead)
                {
                    let call =
                        Called { operation: entry.operation, transfer: Some((side == 1, peer)) };
                    self.steps.push((
                        (is_alone, entry.time),
                        words::only(&[rank], &words::calls(&[call], name, 1, 0)),
                    ));
                }
                if is_alone {
                    let (rank, what) = [(sender, "sent"), (receiver, "received")][lead];
                    self.notes.push(format!(
                        "rank {rank} never {what} what rank {} waits for in `{name}`",
                        [receiver, sender][lead]
                    ));
                    break;
                }
            }
        }
    }

    /// Groups of one description and size that do not overlap are made by one step.
    fn family_of(&mut self, description: &str, members: &[Rank], world: u32) -> usize {
        if members.len() as u32 == world && self.families[0].sets.is_empty() {
            self.families[0].sets.push(members.into());
            return 0;
        }
        let (stem, own) = (words::stem(description), BTreeSet::from_iter(members));
        let fits = |(at, family): &(usize, &Family)| {
            family.name == format!("{stem}{at}")
                && family.sets[0].len() == members.len()
                && !family.sets.iter().flatten().any(|rank| own.contains(rank))
        };
        let at = self
            .families
            .iter()
            .enumerate()
            .find(fits)
            .map_or(self.families.len(), |found| found.0);
        self.families.extend(
            (at == self.families.len())
                .then(|| Family { name: format!("{stem}{at}"), sets: Vec::new() }),
        );
        self.families[at].sets.push(members.into());
        at
    }

    fn fold(mut self, world: u32) -> (Folded, Vec<String>) {
        let mut folded = Folded::default();
        for Family { name, sets } in &mut self.families[1..] {
            sets.sort();
            folded.push(words::group(
                name,
                &sets.iter().map(Vec::as_slice).collect::<Vec<_>>(),
                world,
            ));
        }
        for ((family, _, text), (order, mut takers)) in self.shared {
            takers.sort_unstable();
            let is_for_all =
                takers.len() == self.families[family].sets.iter().map(Vec::len).sum::<usize>();
            self.steps.push((order, if is_for_all { text } else { words::only(&takers, &text) }));
        }
        self.steps.sort_by_key(|step| step.0);
        for ((is_last, _), text) in self.steps {
            if is_last || !folded.is_full() {
                folded.push(text);
            }
        }
        self.notes.extend(
            folded
                .is_full()
                .then(|| "the job repeats too little for all of its calls to fit".into()),
        );
        (folded, self.notes)
    }
}

fn read_all(files: &[PathBuf]) -> Result<BTreeMap<Rank, Dump>, BadInput> {
    let (mut dumps, mut entries) = (BTreeMap::new(), 0);
    for path in files {
        let dump = dump::read(path)?;
        let rank = dump.rank.or((files.len() == 1).then_some(0));
        let rank = rank.ok_or_else(|| {
            refusal(path, "a dump's rank is the number in its name, and this one has none")
        })?;
        entries += dump.entries.len();
        if dumps.insert(rank, dump).is_some() {
            return Err(refusal(path, format!("it is a second dump of rank {rank}")));
        }
        if entries > MAX_ENTRIES {
            return Err(refusal(
                path,
                format!("the dumps have more than the limit of {MAX_ENTRIES} entries"),
            ));
        }
    }
    Ok(dumps)
}

pub fn import(files: &[PathBuf]) -> Result<Imported, BadInput> {
    let dumps = read_all(files)?;
    let members = dumps.values().flat_map(|dump| dump.groups.values()).flat_map(|group| &group.1);
    let world = 1 + members.chain(dumps.keys()).max().copied().unwrap_or(0);
    let families = vec![Family { name: "world".into(), sets: Vec::new() }];
    let mut aligner = Aligner {
        dumps: &dumps,
        families,
        shared: BTreeMap::new(),
        steps: Vec::new(),
        notes: Vec::new(),
    };
    let (mut sets, mut strays) = (BTreeMap::<(&str, Rank), Set>::new(), BTreeSet::new());
    for (&rank, dump) in &dumps {
        for entry in &dump.entries {
            let Some((description, members)) = dump.groups.get(&entry.group) else {
                strays.insert(entry.group.clone());
                continue;
            };
            // Groups that were split off together may share a name.
            let set = sets
                .entry((&entry.group, members.first().copied().unwrap_or(0)))
                .or_insert_with(|| {
                    let members =
                        if members.is_empty() { (0..world).collect() } else { members.clone() };
                    let family = aligner.family_of(description, &members, world);
                    Set {
                        members,
                        family,
                        collectives: BTreeMap::new(),
                        transfers: BTreeMap::new(),
                    }
                });
            if set.members.binary_search(&rank).is_err() && !set.members.contains(&rank) {
                let group = printable(&entry.group);
                return Err(BadInput(format!(
                    "rank {rank} is not in its group {group:?}; does each file's name end in its rank?"
                )));
            }
            match entry.transfer {
                Some((is_send, from, to)) => {
                    set.transfers.entry((from, to)).or_default()[usize::from(is_send)].push(entry)
                }
                None => set
                    .collectives
                    .entry(entry.sequence)
                    .or_default()
                    .entry(rank)
                    .or_default()
                    .push(entry),
            }
        }
    }
    for set in sets.values() {
        aligner.collectives(set);
        aligner.transfers(set);
    }
    let (steps, mut notes) = aligner.fold(world);
    let missing: Vec<_> = (0..world).filter(|rank| !dumps.contains_key(rank)).collect();
    let wrapped: Vec<_> =
        dumps.iter().filter(|dump| dump.1.is_wrapped).map(|dump| *dump.0).collect();
    for (ranks, what) in [
        (missing, "there is no dump of"),
        (wrapped, "early entries were overwritten in the dumps of"),
    ] {
        notes.extend((!ranks.is_empty()).then(|| {
            format!("{what} {}; what is unknown is taken from the others", listed(&ranks))
        }));
    }
    let unknown: BTreeSet<_> =
        dumps.values().flat_map(|dump| &dump.unknown).chain(&strays).collect();
    let unknown: Vec<_> = unknown.into_iter().take(8).collect();
    notes.extend(
        (!unknown.is_empty())
            .then(|| format!("entries of these kinds or groups are left out: {unknown:?}")),
    );
    notes.push(
        if sets.is_empty() {
            "the dumps hold no call; set TORCH_NCCL_TRACE_BUFFER_SIZE"
        } else {
            "dumps give no roots, reductions or streams"
        }
        .into(),
    );
    let library = dumps.values().find_map(|dump| dump.library.clone());
    Setting { ranks: world, library, notes, ..Setting::default() }
        .with("flight-recorder dumps", steps)
}
