//! The hub's part: it gathers meetings' messages, and passes news among a communicator's processes.
//! It has no socket; each call returns the frames to send.

use std::collections::{BTreeSet, HashMap, HashSet, VecDeque};

use ringwright_engine::communicator::{MAX_RANKS, Meeting};
use ringwright_engine::{Error, Rank};

use super::frame::{Frame, Key};

/// Set-ups whose processes are remembered from one round to the next.
const RECENT: usize = 256;

/// Each frame with the process that it is for.
pub type Mail = Vec<(u64, Frame)>;

struct Gathering {
    /// Each rank's process and message.
    posts: Vec<Option<(u64, Vec<u8>)>>,
    missing: usize,
}

/// A set-up that has been through a round.
struct Recent {
    id: u128,
    processes: Vec<u64>,
    deserter: Option<Rank>,
}

struct Roster {
    processes: Vec<u64>,
    /// The ranks that have neither gone nor died.
    present: BTreeSet<Rank>,
}

#[derive(Default)]
pub struct Hub {
    gatherings: HashMap<Meeting, Gathering>,
    recent: VecDeque<Recent>,
    rosters: HashMap<Key, Roster>,
    dead: HashSet<u64>,
}

fn to_each(processes: impl IntoIterator<Item = u64>, frame: Frame) -> Mail {
    BTreeSet::from_iter(processes).into_iter().map(|process| (process, frame.clone())).collect()
}

impl Hub {
    pub fn handle(&mut self, from: u64, frame: Frame) -> Mail {
        match frame {
            Frame::Post { meeting, rank, ranks, message } => {
                self.post(meeting, (rank, ranks), (from, message))
            }
            Frame::Withdraw { meeting, rank } => {
                let Some(gathering) = self.gatherings.get_mut(&meeting) else { return Mail::new() };
                let withdrawn = gathering
                    .posts
                    .get_mut(rank as usize)
                    .and_then(|post| post.take_if(|post| post.0 == from));
                gathering.missing += usize::from(withdrawn.is_some());
                self.gatherings.retain(|_, gathering| gathering.missing < gathering.posts.len());
                Mail::new()
            }
            Frame::Desert { id, rank } => {
                self.recent
                    .iter_mut()
                    .filter(|each| each.id == id)
                    .for_each(|each| _ = each.deserter.get_or_insert(rank));
                self.end_hopeless()
            }
            Frame::WhoIsAbsent { meeting } => {
                let absent = self
                    .gatherings
                    .get(&meeting)
                    .and_then(|each| each.posts.iter().position(Option::is_none));
                absent
                    .map(|rank| (from, Frame::Absent { meeting, rank: rank as Rank }))
                    .into_iter()
                    .collect()
            }
            Frame::Announce { key, news, told } => {
                let all = self.rosters.get(&key).into_iter().flat_map(|roster| &roster.processes);
                to_each(
                    all.copied().filter(|process| !told.contains(process)),
                    Frame::News { key, news },
                )
            }
            Frame::Gone { key, rank } => {
                self.rosters.entry(key).and_modify(|roster| _ = roster.present.remove(&rank));
                self.release(key)
            }
            _ => Mail::new(),
        }
    }

    fn post(&mut self, meeting: Meeting, (rank, ranks): (Rank, u32), post: (u64, Vec<u8>)) -> Mail {
        let (from, count) = (post.0, ranks as usize);
        let refuse = |cause: String| {
            vec![(
                from,
                Frame::Answer { meeting, rank: Some(rank), messages: Err(Error::Invalid(cause)) },
            )]
        };
        if rank >= ranks || ranks > MAX_RANKS {
            return refuse(format!("there is no rank {rank} of {ranks}"));
        }
        let gathering = self
            .gatherings
            .entry(meeting)
            .or_insert_with(|| Gathering { posts: vec![None; count], missing: count });
        match gathering.posts.len() {
            expected if expected != count => {
                return refuse(format!(
                    "rank {rank} expects {ranks} ranks, another rank {expected}"
                ));
            }
            _ if gathering.posts[rank as usize].is_some() => {
                return refuse(format!("two members both claim to be rank {rank}"));
            }
            _ => {
                (gathering.posts[rank as usize], gathering.missing) =
                    (Some(post), gathering.missing - 1)
            }
        }
        if gathering.missing > 0 {
            return self.end_hopeless();
        }
        let posts = self
            .gatherings
            .remove(&meeting)
            .into_iter()
            .flat_map(|gathering| gathering.posts)
            .flatten();
        let (processes, messages): (Vec<_>, _) = posts.unzip();
        let mail = to_each(
            processes.iter().copied(),
            Frame::Answer { meeting, rank: None, messages: Ok(messages) },
        );
        if meeting.1 == 0 {
            self.recent.retain(|each| each.id != meeting.0);
            self.recent.push_front(Recent { id: meeting.0, processes, deserter: None });
            self.recent.truncate(RECENT);
        }
        mail
    }

    /// Why a meeting can never be complete.
    fn obstacle(&self, (id, round): Meeting, gathering: &Gathering) -> Option<Error> {
        let recent = self.recent.iter().find(|each| each.id == id && round > 0);
        if let Some(rank) = recent.and_then(|recent| recent.deserter) {
            return Some(Error::Aborted { rank });
        }
        if self.dead.is_empty() {
            return None;
        }
        let roster = self
            .rosters
            .iter()
            .find(|(key, _)| key.0 == id && round > 0)
            .map(|(_, roster)| &roster.processes);
        let known = recent.map(|recent| &recent.processes).or(roster);
        let process = |rank: usize| {
            gathering.posts[rank]
                .as_ref()
                .map(|post| post.0)
                .or(known.and_then(|known| known.get(rank).copied()))
        };
        let is_dead =
            |&rank: &usize| process(rank).is_some_and(|process| self.dead.contains(&process));
        (0..gathering.posts.len()).find(is_dead).map(|rank| Error::Died { rank: rank as Rank })
    }

    fn end_hopeless(&mut self) -> Mail {
        let all = self.gatherings.iter();
        let hopeless: Vec<_> = all
            .filter_map(|(&meeting, each)| Some((meeting, self.obstacle(meeting, each)?)))
            .collect();
        let end = |(meeting, error)| {
            let posts =
                self.gatherings.remove(&meeting).into_iter().flat_map(|each| each.posts).flatten();
            to_each(
                posts.map(|post| post.0),
                Frame::Answer { meeting, rank: None, messages: Err(error) },
            )
        };
        hopeless.into_iter().flat_map(end).collect()
    }

    /// Starts to watch over a communicator whose ranks are in these processes.
    pub fn enrol(&mut self, key: Key, processes: Vec<u64>) -> Mail {
        let present = (0..)
            .zip(&processes)
            .filter(|each| !self.dead.contains(each.1))
            .map(|each| each.0)
            .collect();
        let mail = to_each(processes.iter().copied(), Frame::Present);
        self.rosters.insert(key, Roster { processes, present });
        mail
    }

    pub fn strike_off(&mut self, key: Key) {
        self.rosters.remove(&key);
    }

    fn release(&mut self, key: Key) -> Mail {
        let is_empty = self.rosters.get(&key).is_some_and(|roster| roster.present.is_empty());
        let roster = is_empty.then(|| self.rosters.remove(&key)).flatten();
        to_each(roster.into_iter().flat_map(|roster| roster.processes), Frame::Released { key })
    }

    pub fn note_death(&mut self, process: u64) -> Mail {
        self.dead.insert(process);
        let (mut mail, mut bereaved, mut keys) = (self.end_hopeless(), Vec::new(), Vec::new());
        for (&key, Roster { processes, present }) in
            self.rosters.iter_mut().filter(|each| each.1.processes.contains(&process))
        {
            present.retain(|&rank| processes[rank as usize] != process);
            bereaved.extend(&*processes);
            keys.push(key);
        }
        mail.extend(to_each(bereaved, Frame::Dead { process }));
        mail.extend(keys.into_iter().flat_map(|key| self.release(key)));
        mail
    }
}
