//! Making, asking about and ending communicators.

use std::ffi::{CStr, c_char, c_int};
use std::mem::offset_of;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use ringwright_runtime::internal::Label;
use ringwright_runtime::{CommunicatorId, Joining};

use crate::comm::{Comm, Handle, Ready, wait_until};
use crate::group::{self, Group};
use crate::place::Place;
use crate::status::{Code, In, Out, Outcome, bad_argument, bad_usage, entry_points};

/// After this, an aborted communicator's kernels are queued behind something else, and are left to it.
const ABORT_WAIT: Duration = Duration::from_secs(2);
const UNDEFINED: c_int = c_int::MIN;
const MAGIC: u32 = 0xcafe_beef;
const SHRINK_ABORT: c_int = 1;

#[derive(Clone, Copy)]
#[repr(C)]
struct UniqueId([u8; 128]);

/// The start of `ncclConfig_t`, which every release has.
#[derive(Clone, Copy)]
#[repr(C)]
struct ConfigHead {
    size: usize,
    magic: u32,
    version: u32,
    blocking: c_int,
}

/// As far as its name, which came with 2.27.
#[derive(Clone, Copy)]
#[repr(C)]
struct NamedConfig {
    _earlier: [u64; 6],
    name: *const c_char,
}

#[derive(Default)]
struct Settings {
    is_blocking: Option<bool>,
    name: Option<String>,
}

impl Settings {
    fn read(config: Option<In<ConfigHead>>) -> Outcome<Self> {
        let forced = std::env::var("NCCL_COMM_BLOCKING")
            .ok()
            .and_then(|value| value.trim().parse::<u8>().ok())
            .map(|value| value != 0);
        let Some((config, head)) = config.and_then(|config| Some((config, config.get(0)?))) else {
            return Ok(Self { is_blocking: forced, name: None });
        };
        if head.magic != MAGIC || ![UNDEFINED, 0, 1].contains(&head.blocking) {
            return Err(bad_argument(
                "the config does not come from NCCL_CONFIG_INITIALIZER, or `blocking` is not 0 or 1",
            ));
        }
        let has_name = head.version >= 22_700 && head.size > offset_of!(NamedConfig, name);
        let name = has_name
            .then(|| config.cast::<NamedConfig>().get(0))
            .flatten()
            .map(|named| named.name)
            .filter(|name| !name.is_null());
        // SAFETY: NCCL's interface makes it a C string.
        let name = name.map(|name| unsafe { CStr::from_ptr(name) }.to_string_lossy().into_owned());
        Ok(Self {
            is_blocking: forced.or((head.blocking != UNDEFINED).then_some(head.blocking == 1)),
            name,
        })
    }
}

fn join(
    group: &mut Group,
    place: &'static Place,
    id: CommunicatorId,
    [rank, ranks]: [c_int; 2],
    settings: Settings,
    out: Out<Handle>,
) -> Outcome<()> {
    out.set(0)?;
    let (Ok(rank), Ok(ranks)) = (u32::try_from(rank), u32::try_from(ranks)) else {
        return Err(bad_argument(format!("there is no rank {rank} of {ranks}")));
    };
    let (world_rank, is_world) = place.world_rank(rank, ranks);
    let label = Label {
        name: settings.name.or_else(|| is_world.then(|| "world".into())),
        origin: String::new(),
        world_rank,
    };
    let joining = Joining::create(&place.device, id, (rank, ranks), label)?;
    let comm = Comm::new(place, joining, settings.is_blocking.unwrap_or(true));
    let handle = comm.register();
    group.set_ups.push((comm, handle));
    out.set(handle).map(drop)
}

fn init(
    out: Out<Handle>,
    seat: [c_int; 2],
    id: Option<UniqueId>,
    config: Option<In<ConfigHead>>,
) -> Outcome {
    group::add(|group| {
        let id =
            CommunicatorId::from_bytes(id.ok_or_else(|| bad_argument("there is no unique id"))?.0);
        join(group, Place::current()?, id, seat, Settings::read(config)?, out)
    })
}

/// `begin` also says whether this rank will be a member.
fn derive(
    parent: Handle,
    out: Out<Handle>,
    config: In<ConfigHead>,
    begin: impl FnOnce(&Ready, &str) -> Outcome<(Joining, bool)>,
) -> Outcome {
    group::add(|group| {
        out.set(0)?;
        let (parent, settings) = (Comm::of(parent)?, Settings::read(Some(config))?);
        let (joining, is_member) =
            begin(parent.ready()?, settings.name.as_deref().unwrap_or("split"))?;
        let child =
            Comm::new(parent.place, joining, settings.is_blocking.unwrap_or(parent.is_blocking));
        let handle = if is_member { child.register() } else { 0 };
        if !child.is_blocking {
            parent.adopt(&child);
        }
        group.set_ups.push((child, handle));
        out.set(handle).map(drop)
    })
}

entry_points! {
    fn ncclGetUniqueId(id: Out<UniqueId>) {
        id.set(UniqueId(CommunicatorId::new_shared()?))
    }

    fn ncclCommInitRank(comm: Out<Handle>, ranks: c_int, id: UniqueId, rank: c_int) {
        init(comm, [rank, ranks], Some(id), None)
    }

    fn ncclCommInitRankConfig(comm: Out<Handle>, ranks: c_int, id: UniqueId, rank: c_int, config: In<ConfigHead>) {
        init(comm, [rank, ranks], Some(id), Some(config))
    }

    /// All ranks have the same ids, and the first will do.
    fn ncclCommInitRankScalable(comm: Out<Handle>, ranks: c_int, rank: c_int, count: c_int, ids: In<UniqueId>, config: In<ConfigHead>) {
        init(comm, [rank, ranks], (count > 0).then(|| ids.get(0)).flatten(), Some(config))
    }

    fn ncclCommInitAll(comms: Out<Handle>, ranks: c_int, ordinals: In<c_int>) {
        group::add(|group| {
            let (id, ranks) = (CommunicatorId::unique(), Some(ranks).filter(|&ranks| ranks > 0).ok_or_else(|| bad_argument("there are no devices"))?);
            (0..ranks).try_for_each(|rank| {
                let ordinal = usize::try_from(ordinals.get(rank as usize).unwrap_or(rank)).map_err(|_| bad_argument("a device's number is negative"))?;
                join(group, Place::numbered(ordinal)?, id, [rank, ranks], Settings::default(), comms.at(rank as usize))
            })
        })
    }

    fn ncclCommSplit(parent: Handle, colour: c_int, key: c_int, child: Out<Handle>, config: In<ConfigHead>) {
        derive(parent, child, config, |parent, name| {
            if colour < -1 {
                return Err(bad_argument(format!("{colour} is no colour")));
            }
            Ok((parent.communicator.begin_split(name, colour.try_into().ok(), key.into())?, colour >= 0))
        })
    }

    fn ncclCommShrink(parent: Handle, excluded: In<c_int>, count: c_int, child: Out<Handle>, config: In<ConfigHead>, flags: c_int) {
        derive(parent, child, config, |parent, _| {
            let rank = |index: c_int| u32::try_from(excluded.get(index as usize)?).ok();
            let ranks = (0..count).map(rank).collect::<Option<Vec<_>>>().filter(|_| count >= 0);
            let ranks = ranks.ok_or_else(|| bad_argument("the list of excluded ranks is null, or has a negative number"))?;
            if flags & SHRINK_ABORT != 0 {
                parent.communicator.abort();
            }
            Ok((parent.communicator.begin_shrink(&ranks)?, true))
        })
    }

    fn ncclCommFinalize(comm: Handle) {
        let comm = Comm::of(comm)?;
        let ready = comm.ready()?;
        if comm.is_finalizing.swap(true, Ordering::Relaxed) {
            return Err(bad_usage("the communicator has already been finalized"));
        }
        if comm.is_blocking {
            ready.drain();
        }
        comm.state()
    }

    fn ncclCommDestroy(handle: Handle) {
        if handle != 0 {
            let comm = Comm::of(handle)?;
            match comm.ready() {
                Ok(ready) => {
                    ready.drain();
                    ready.communicator.engine().1.leave();
                }
                Err(_) => comm.abort(),
            }
            drop(comm);
            Comm::unregister(handle);
        }
        Ok(Code::Success)
    }

    fn ncclCommAbort(handle: Handle) {
        if handle != 0 {
            let (comm, start) = (Comm::of(handle)?, Instant::now());
            comm.abort();
            wait_until(|| start.elapsed() >= ABORT_WAIT || comm.ready().map_or(true, |ready| ready.track.is_idle() != Ok(false)));
            drop(comm);
            Comm::unregister(handle);
        }
        Ok(Code::Success)
    }

    fn ncclCommGetAsyncError(comm: Handle, state: Out<Code>) {
        state.set(Comm::of(comm)?.state().unwrap_or_else(|refusal| refusal.report("a communicator has failed")))
    }

    fn ncclCommCount(comm: Handle, ranks: Out<c_int>) {
        ranks.set(Comm::of(comm)?.ready()?.communicator.ranks() as c_int)
    }

    fn ncclCommUserRank(comm: Handle, rank: Out<c_int>) {
        rank.set(Comm::of(comm)?.ready()?.communicator.rank() as c_int)
    }

    fn ncclCommCuDevice(comm: Handle, ordinal: Out<c_int>) {
        ordinal.set(Comm::of(comm)?.place.ordinal as c_int)
    }
}
