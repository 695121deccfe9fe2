//! What a process has done with its communicators: a file of JSON lines for `ringwright exec`, and
//! the last few calls for a dump. Ranks are world ranks, but for roots and peers.

use std::collections::VecDeque;
use std::fs::File;
use std::io::Write;
use std::path::Path;
use std::sync::LazyLock;

use parking_lot::Mutex;
use ringwright_engine::Rank;
use ringwright_engine::communicator::{Arguments, Communicator, Health, Transfer};
use ringwright_engine::device::StreamId;
use ringwright_engine::operation::Operation;
use serde::{Deserialize, Serialize};

use super::dump;

pub const FOLDER_VARIABLE: &str = "RINGWRIGHT_JOURNAL_DIR";
/// If it is set, the file has the calls too.
pub const CALLS_VARIABLE: &str = "RINGWRIGHT_JOURNAL_CALLS";
const RECENT: usize = 64;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Line {
    pub rank: Rank,
    /// The communicator's id.
    pub group: String,
    pub event: Event,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Event {
    Joined(Joined),
    Called { stream: u64, calls: Vec<Called> },
    Left,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Joined {
    pub name: String,
    pub members: Vec<Rank>,
    pub transport: String,
    pub bytes: u64,
    /// All that the library then holds on the device.
    pub library_bytes: u64,
    pub device: String,
    pub device_bytes: u64,
    pub nodes: u32,
    pub ranks_per_device: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Called {
    pub operation: Operation,
    /// For a send or a receive: whether it is a send, and the peer.
    pub transfer: Option<(bool, Rank)>,
}

struct Journal {
    file: Option<File>,
    recent: VecDeque<(Rank, String)>,
}

static JOURNAL: LazyLock<Mutex<Journal>> = LazyLock::new(|| {
    let open = |folder: std::ffi::OsString| {
        let path = Path::new(&folder).join(dump::file_stem() + ".jsonl");
        File::options().append(true).create(true).open(path).ok()
    };
    Mutex::new(Journal {
        file: std::env::var_os(FOLDER_VARIABLE).and_then(open),
        recent: VecDeque::new(),
    })
});
static WRITES_CALLS: LazyLock<bool> = LazyLock::new(|| std::env::var_os(CALLS_VARIABLE).is_some());

/// Each line is written at once, since the process may end in any way.
fn write(health: &Health, event: impl FnOnce() -> Event) {
    let file = &mut JOURNAL.lock().file;
    let Some(open) = file else { return };
    let line = Line {
        rank: health.identity.world_rank,
        group: format!("{:x}", health.identity.id),
        event: event(),
    };
    if let Err(error) =
        open.write_all((serde_json::to_string(&line).unwrap_or_default() + "\n").as_bytes())
    {
        tracing::warn!("the record of this process's calls ends here: {error}");
        *file = None;
    }
}

pub(crate) fn joined(communicator: &Communicator) {
    let health = communicator.health();
    let (context, members) = (&health.identity.context, &health.seat.members);
    write(health, || {
        Event::Joined(Joined {
            name: health.identity.name.to_string(),
            members: members.world_ranks.clone(),
            transport: health.transport(),
            bytes: communicator.bytes(),
            library_bytes: context.totals().library,
            device: context.device.info().name.clone(),
            device_bytes: context.device.memory().map_or(0, |memory| memory.total),
            nodes: members.topology.nodes,
            ranks_per_device: members.topology.ranks_per_device,
        })
    });
}

pub(crate) fn left(health: &Health) {
    write(health, || Event::Left);
}

fn listed(collectives: &[Arguments], transfers: &[Transfer]) -> Vec<Called> {
    let transfer = |each: &Transfer| Called {
        operation: each.operation(),
        transfer: Some((each.outgoing, each.peer)),
    };
    let collective = |each: &Arguments| Called { operation: each.operation, transfer: None };
    collectives.iter().map(collective).chain(transfers.iter().map(transfer)).collect()
}

/// Keeps the calls for a dump, if one may be wanted.
pub fn note_recent(communicator: &Communicator, collectives: &[Arguments], transfers: &[Transfer]) {
    if dump::FOLDER.is_none() {
        return;
    }
    let identity = &communicator.health().identity;
    let recent = &mut JOURNAL.lock().recent;
    for call in listed(collectives, transfers) {
        recent.drain(..recent.len().saturating_sub(RECENT - 1));
        recent.push_back((identity.world_rank, format!("{call} on `{}`", identity.name)));
    }
}

pub fn called(
    communicator: &Communicator,
    collectives: &[Arguments],
    transfers: &[Transfer],
    stream: StreamId,
) {
    note_recent(communicator, collectives, transfers);
    if *WRITES_CALLS {
        let calls = listed(collectives, transfers);
        write(communicator.health(), || Event::Called { stream: stream.0, calls });
    }
}

pub(super) fn recent() -> Vec<(Rank, String)> {
    JOURNAL.lock().recent.iter().cloned().collect()
}

impl std::fmt::Display for Called {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Operation { count, data_type, .. } = self.operation;
        match self.transfer {
            Some((true, peer)) => write!(f, "send({count} × {data_type}, to {peer})"),
            Some((false, peer)) => write!(f, "recv({count} × {data_type}, from {peer})"),
            None => self.operation.fmt(f),
        }
    }
}
