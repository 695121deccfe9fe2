//! The process's communicators, in a table whose entries are reused and never freed.

use std::collections::{HashMap, HashSet};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicPtr, AtomicU32, AtomicU64};
use std::sync::{Arc, LazyLock, OnceLock};

use parking_lot::Mutex;
use ringwright_types::Rank;

use crate::allocations::Account;
use crate::calls::Calls;
use crate::gpu::Gpu;

const CAPACITY: usize = 4096;
/// Destroyed communicators stay for a while, since other ranks may still wait for them.
const MOST_DESTROYED: usize = 16;
const PEER_ENTRIES: usize = 64;

/// The sends to one peer, or to several whose ranks are the same modulo the entries.
#[derive(Default)]
pub struct Sends {
    pub peer: AtomicU32,
    pub posted: AtomicU64,
    pub delivered: AtomicU64,
}

/// What NCCL's threads read and write.
pub struct Communicator {
    pub id: AtomicU64,
    pub ranks: AtomicU32,
    pub rank: AtomicU32,
    pub account: AtomicU64,
    pub calls: Calls,
    pub sends: [Sends; PEER_ENTRIES],
    /// The context of the plugin that events are passed on to.
    pub next_context: AtomicPtr<std::ffi::c_void>,
}

/// What never changes.
pub struct Identity {
    pub entry: u16,
    pub id: u64,
    /// Empty unless the program has given one.
    pub name: String,
    pub origin: &'static str,
    pub nodes: u32,
    pub ranks: u32,
    pub rank: Rank,
    pub gpu: Option<Gpu>,
    pub account: Account,
    /// The numbers of the last call in its entry, and of the process's last launch, before it was made.
    pub after_call: u64,
    pub after_launch: u64,
}

#[derive(Clone)]
pub struct Listed {
    pub identity: Arc<Identity>,
    pub is_destroyed: bool,
    /// The process's last launch before that.
    pub destroyed_after: u64,
}

static TABLE: [OnceLock<Box<Communicator>>; CAPACITY] = [const { OnceLock::new() }; CAPACITY];
/// In order of creation. Only creation and destruction lock it, and the sampler while it copies it.
static LIST: Mutex<Vec<Listed>> = Mutex::new(Vec::new());
/// Counts the launches of all communicators, which puts their calls in one order.
pub static LAUNCHES: AtomicU64 = AtomicU64::new(0);
/// It is read once, when the first communicator is made, since the program may change its variables at any time.
static LAUNCHER: LazyLock<Option<(Rank, u32)>> =
    LazyLock::new(ringwright_os::launcher::rank_and_size);

pub fn get(entry: u16) -> Option<&'static Communicator> {
    TABLE.get(usize::from(entry))?.get().map(|communicator| &**communicator)
}

pub fn list() -> Vec<Listed> {
    LIST.lock().clone()
}

impl Communicator {
    fn new() -> Box<Self> {
        Box::new(Self {
            id: 0.into(),
            ranks: 0.into(),
            rank: 0.into(),
            account: 0.into(),
            calls: Calls::default(),
            sends: std::array::from_fn(|_| Sends::default()),
            next_context: AtomicPtr::default(),
        })
    }

    pub fn sends_to(&self, peer: Rank) -> &Sends {
        &self.sends[peer as usize % PEER_ENTRIES]
    }
}

impl Identity {
    pub fn communicator(&self) -> &'static Communicator {
        TABLE[usize::from(self.entry)].get_or_init(Communicator::new)
    }
}

/// Fills in the identity's entry and numbers. Returns the entry, unless the table is full.
pub fn add(mut identity: Identity) -> Option<u16> {
    LazyLock::force(&LAUNCHER);
    let mut list = LIST.lock();
    let mut destroyed = list.iter().filter(|listed| listed.is_destroyed).count();
    let most = if list.len() == CAPACITY { 0 } else { MOST_DESTROYED };
    list.retain(|listed| {
        let is_dropped = listed.is_destroyed && destroyed > most;
        destroyed -= usize::from(is_dropped);
        !is_dropped
    });
    let mut is_taken = vec![false; CAPACITY];
    for listed in list.iter() {
        is_taken[usize::from(listed.identity.entry)] = true;
    }
    identity.entry = is_taken.iter().position(|is_taken| !is_taken)? as u16;
    let communicator = identity.communicator();
    communicator.calls.reset();
    communicator.id.store(identity.id, Relaxed);
    communicator.ranks.store(identity.ranks, Relaxed);
    communicator.rank.store(identity.rank, Relaxed);
    communicator.account.store(identity.account, Relaxed);
    for sends in &communicator.sends {
        sends.delivered.store(sends.posted.load(Relaxed), Relaxed);
    }
    identity.after_call = communicator.calls.latest.load(Relaxed);
    identity.after_launch = LAUNCHES.load(Relaxed);
    let entry = identity.entry;
    list.push(Listed { identity: Arc::new(identity), is_destroyed: false, destroyed_after: 0 });
    Some(entry)
}

pub fn destroy(entry: u16) -> Option<Arc<Identity>> {
    let mut list = LIST.lock();
    let listed = list.iter_mut().find(|listed| listed.identity.entry == entry)?;
    listed.is_destroyed = true;
    listed.destroyed_after = LAUNCHES.load(Relaxed);
    Some(listed.identity.clone())
}

/// Each communicator's world rank. NCCL does not tell a plugin, so it comes from the launcher, or from
/// the largest communicator on the same GPU.
pub fn world_ranks(list: &[Listed]) -> Vec<Rank> {
    let all = || list.iter().map(|listed| &*listed.identity);
    let mut ids = HashSet::new();
    let has_several_ranks = !all().all(|identity| ids.insert(identity.id));
    // A launcher may have started one process for each machine, which has then started the ranks.
    let counts_ranks = |&(_, size): &(Rank, u32)| all().all(|identity| identity.ranks <= size);
    if let Some((rank, _)) = LAUNCHER.filter(counts_ranks).filter(|_| !has_several_ranks) {
        return vec![rank; list.len()];
    }
    let mut gpus = HashSet::new();
    let has_a_gpu_each = all().all(|identity| gpus.insert((identity.id, &identity.gpu)));
    let mut largest = HashMap::<_, &Identity>::new();
    for identity in all() {
        let known = largest.entry(&identity.gpu).or_insert(identity);
        *known = if identity.ranks > known.ranks { identity } else { known };
    }
    all()
        .map(|identity| if has_a_gpu_each { largest[&identity.gpu].rank } else { identity.rank })
        .collect()
}
