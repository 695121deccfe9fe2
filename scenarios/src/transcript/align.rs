//! One list of steps from each rank's own. Any list that keeps each rank's order is true to the job;
//! this one lets ranks share a step wherever it can.

use std::collections::{BTreeMap, HashMap};
use std::rc::Rc;

use ringwright_telemetry::trace::{Called, Event, Joined, Line};
use ringwright_types::Rank;

use super::fold::Folded;
use super::{Transcript, words};
use crate::read::MAX_STREAMS;

/// A `group` step: communicators that were made side by side.
struct Family<'a> {
    name: String,
    /// By communicator.
    sets: BTreeMap<&'a str, &'a [Rank]>,
}

struct Cursor<'a> {
    rest: &'a [u32],
    /// In the order of their first use.
    streams: Vec<u64>,
}

struct Aligner<'a> {
    lines: &'a [Line],
    world: u32,
    /// Of the ranks that were seen.
    cursors: BTreeMap<Rank, Cursor<'a>>,
    /// By communicator.
    families: HashMap<&'a str, Rc<Family<'a>>>,
    /// For each name in use, the ranks that were seen and have not left.
    staying: HashMap<String, usize>,
    steps: Folded,
}

/// The steps, and what they leave out.
pub fn steps(transcript: &Transcript, world: u32) -> (Folded, Vec<String>) {
    let cursors =
        transcript.ranks.iter().map(|(&rank, rest)| (rank, Cursor { rest, streams: Vec::new() }));
    let (families, staying, steps) = Default::default();
    let mut aligner = Aligner {
        lines: &transcript.lines,
        world,
        cursors: cursors.collect(),
        families,
        staying,
        steps,
    };
    while !aligner.steps.is_full() && aligner.advance() {}
    let cut = aligner
        .steps
        .is_full()
        .then(|| "the job repeats too little, so only its start fits".into());
    (aligner.steps, Vec::from_iter(cut))
}

impl<'a> Aligner<'a> {
    fn head(&self, rank: Rank) -> Option<&'a Line> {
        Some(&self.lines[*self.cursors.get(&rank)?.rest.first()? as usize])
    }

    fn pop(&mut self, rank: Rank) {
        let head = self.head(rank).map(|line| &line.event);
        let Some(Cursor { rest, streams }) = self.cursors.get_mut(&rank) else { return };
        *rest = &rest[1..];
        if let Some(Event::Called { stream, .. }) = head
            && !streams.contains(stream)
        {
            streams.push(*stream);
        }
    }

    fn seen<'s>(&'s self, ranks: &'s [Rank]) -> impl Iterator<Item = Rank> + 's {
        ranks.iter().copied().filter(|rank| self.cursors.contains_key(rank))
    }

    /// Whether all that were seen of `members` are at the same event of the communicator.
    fn are_at(&self, members: &[Rank], id: &str, event: &Event) -> bool {
        let is_same = |line: &Line| match (&line.event, event) {
            (Event::Called { calls, .. }, Event::Called { calls: own, .. }) => calls == own,
            (Event::Joined(_), Event::Joined(_)) => true,
            _ => false,
        };
        self.seen(members)
            .all(|rank| self.head(rank).is_some_and(|line| line.group == id && is_same(line)))
    }

    /// Low for an event that is worth writing now; high for one that others have yet to reach.
    fn urgency(&self, Line { group: id, event, .. }: &Line) -> u8 {
        match (event, self.families.get(&**id)) {
            (Event::Joined(joined), None) => {
                if self.are_at(&joined.members, id, event) {
                    3
                } else {
                    4
                }
            }
            (Event::Called { calls, .. }, Some(family)) => match family.sets[&**id] {
                _ if family.sets.iter().all(|(id, set)| self.are_at(set, id, event)) => 0,
                _ if calls.iter().any(|call| call.transfer.is_some()) => 1,
                set if self.are_at(set, id, event) => 2,
                _ => 5,
            },
            _ => 0,
        }
    }

    fn advance(&mut self) -> bool {
        let mut best = None;
        for line in self.cursors.keys().filter_map(|&rank| self.head(rank)) {
            let urgency = self.urgency(line);
            best = best.filter(|&(least, _)| least <= urgency).or(Some((urgency, line)));
            if urgency == 0 {
                break;
            }
        }
        let Some((urgency, line)) = best else { return false };
        match (&line.event, self.families.get(&*line.group).cloned()) {
            (Event::Joined(joined), None) => self.create(line, joined),
            (Event::Called { stream, calls }, Some(family)) if !calls.is_empty() => {
                let (step, is_for_all) = (self.spell(line, *stream, calls, &family), urgency == 0);
                let sets = family.sets.iter().filter(|(id, _)| is_for_all || **id == line.group);
                let is_shared = matches!(urgency, 0 | 2);
                let takers: Vec<_> = sets
                    .flat_map(|set| set.1.iter().copied())
                    .filter(|&rank| is_shared || rank == line.rank)
                    .collect();
                self.steps.push(if is_for_all { step } else { words::only(&takers, &step) });
                takers.into_iter().for_each(|rank| self.pop(rank));
                if !is_shared {
                    self.answer_for_the_unseen(line, calls, &family);
                }
            }
            (event, family) => {
                self.pop(line.rank);
                family
                    .filter(|_| *event == Event::Left)
                    .into_iter()
                    .for_each(|family| self.leave(&family.name));
            }
        }
        true
    }

    fn spell(&self, line: &Line, stream: u64, calls: &[Called], family: &Family) -> String {
        let streams = &self.cursors[&line.rank].streams;
        let number = streams.iter().position(|&known| known == stream).unwrap_or(streams.len());
        let ranks = family.sets[&*line.group].len() as u32;
        words::calls(calls, &family.name, ranks, number.min(MAX_STREAMS - 1))
    }

    /// A rank on another machine has received what this one sent, and the other way round.
    fn answer_for_the_unseen(&mut self, line: &Line, calls: &[Called], family: &Family) {
        let (set, mut answers) = (family.sets[&*line.group], BTreeMap::<Rank, Vec<_>>::new());
        let own = set.iter().position(|&rank| rank == line.rank).unwrap_or(0) as Rank;
        for call in calls {
            if let Some((is_send, peer)) = call.transfer
                && let Some(peer) =
                    set.get(peer as usize).filter(|peer| !self.cursors.contains_key(peer))
            {
                answers
                    .entry(*peer)
                    .or_default()
                    .push(Called { transfer: Some((!is_send, own)), ..*call });
            }
        }
        for (peer, calls) in answers {
            self.steps.push(words::only(
                &[peer],
                &words::calls(&calls, &family.name, set.len() as u32, 0),
            ));
        }
    }

    /// The lines that make it are passed over afterwards, when each rank comes to its own.
    fn create(&mut self, line: &'a Line, joined: &'a Joined) {
        let (stem, mut sets) =
            (words::stem(&joined.name), BTreeMap::from([(&*line.group, &joined.members[..])]));
        for Line { group: id, event, .. } in self.cursors.keys().filter_map(|&rank| self.head(rank))
        {
            if let Event::Joined(Joined { name, members, .. }) = event
                && !self.families.contains_key(&**id)
                && (members.len(), words::stem(name)) == (joined.members.len(), stem.clone())
                && sets.values().all(|set| !set.iter().any(|rank| members.contains(rank)))
                && self.are_at(members, id, event)
            {
                sets.insert(id, members);
            }
        }
        let mut members: Vec<_> = sets.values().copied().collect();
        members.sort();
        let name = if joined.members.iter().copied().eq(0..self.world)
            && !self.staying.contains_key("world")
        {
            "world".into()
        } else {
            let mut names = (1..).map(|number| format!("{stem}{number}"));
            let name = names.find(|name| !self.staying.contains_key(name)).unwrap_or_default();
            self.steps.push(words::group(&name, &members, self.world));
            name
        };
        self.staying.insert(name.clone(), members.iter().map(|set| self.seen(set).count()).sum());
        let family = Rc::new(Family { name, sets });
        self.families.extend(family.sets.keys().map(|&id| (id, family.clone())));
    }

    fn leave(&mut self, name: &str) {
        match self.staying.get_mut(name) {
            _ if name == "world" => {}
            Some(staying @ 2..) => *staying -= 1,
            _ => {
                self.staying.remove(name);
                self.steps.push(format!("destroy: {name}"));
            }
        }
    }
}
