//! Making communicators: from a unique id, or from another communicator.

use std::ffi::c_int;
use std::sync::atomic::Ordering;

use ringwright_runtime::raw::Rendezvous;
use ringwright_runtime::{CommunicatorId, Error, PendingCommunicator, config_from_env};

use crate::comm::Comm;
use crate::config::{Header, Settings};
use crate::device_context::DeviceContext;
use crate::group;
use crate::group::{Group, SetUp};
use crate::status::{Handle, In, NcclResult, Out, bad_argument, entry_points};

const SHRINK_ABORT: c_int = 1;

#[derive(Clone, Copy)]
#[repr(C)]
struct UniqueId([u8; 128]);

/// The arguments with which a rank joins a new id.
#[derive(Clone, Copy)]
struct InitRank {
    id: CommunicatorId,
    rank: c_int,
    ranks: c_int,
    config: In<Header>,
    /// Without one, it is the calling thread's.
    device: Option<usize>,
}

impl InitRank {
    /// If this rank cannot even start, the others' set-ups fail too.
    fn join(self, group: &mut Group, out: Out<Handle>) -> NcclResult<()> {
        let cleared = out.set(0);
        let rendezvous = Rendezvous::open(self.id)?;
        let (Ok(rank), Ok(ranks)) = (u32::try_from(self.rank), u32::try_from(self.ranks)) else {
            let error = Error::Invalid(format!("there is no rank {} of {}", self.rank, self.ranks));
            rendezvous.fail(error.clone());
            return Err(error.into());
        };
        // Opening a GPU takes seconds, and a death meanwhile must not go unnoticed.
        rendezvous.announce(rank, ranks);
        cleared.and_then(|_| self.start(group, &rendezvous, rank, ranks, out)).inspect_err(
            |error| {
                let cause = Box::new(Error::Unavailable(error.1.clone()));
                rendezvous.fail(Error::PeerFailed { rank, cause });
            },
        )
    }

    fn start(
        self,
        group: &mut Group,
        rendezvous: &Rendezvous,
        rank: u32,
        ranks: u32,
        out: Out<Handle>,
    ) -> NcclResult<()> {
        let settings = Settings::read(self.config, None)?;
        let device_context =
            self.device.map_or_else(DeviceContext::current, DeviceContext::numbered)?;
        let (world_rank, is_world) = device_context.world_rank(rank, ranks);
        let mut options = settings.options.clone();
        if is_world {
            options.name.get_or_insert("world".into());
        }
        let pending = rendezvous.join(&device_context.device, rank, ranks, world_rank, &options)?;
        let comm = Comm::new(device_context, pending, settings);
        let handle = comm.register();
        let is_blocking = comm.settings.is_blocking;
        group.set_ups.push(SetUp { comm, handle, out, is_blocking });
        out.set(handle).map(drop)
    }
}

fn init(
    out: Out<Handle>,
    rank: c_int,
    ranks: c_int,
    id: Option<UniqueId>,
    config: In<Header>,
) -> NcclResult {
    group::add(|group| {
        let id = id.ok_or_else(|| bad_argument("there is no unique id"))?;
        let id = CommunicatorId::from_bytes(id.0);
        InitRank { id, rank, ranks, config, device: None }.join(group, out)
    })
}

/// `begin` also says whether this rank will be a member.
fn derive(
    parent: Handle,
    out: Out<Handle>,
    config: In<Header>,
    begin: impl FnOnce(&Comm, &Settings) -> NcclResult<(PendingCommunicator, bool)>,
) -> NcclResult {
    group::add(|group| {
        out.set(0)?;
        let parent = Comm::of(parent)?;
        let settings = Settings::read(config, Some(&parent.settings))?;
        let (pending, is_member) = begin(&parent, &settings)?;
        let child = Comm::new(parent.device_context, pending, settings);
        let handle = if is_member { child.register() } else { 0 };
        parent.add_child(&child);
        group.set_ups.push(SetUp {
            comm: child,
            handle,
            out,
            is_blocking: parent.settings.is_blocking,
        });
        out.set(handle).map(drop)
    })
}

fn read_ranks(list: In<c_int>, count: c_int) -> Option<Vec<u32>> {
    let rank = |index| u32::try_from(list.get(index)?).ok();
    (0..usize::try_from(count).ok()?).map(rank).collect()
}

entry_points! {
    fn ncclGetUniqueId(id: Out<UniqueId>) {
        id.set(UniqueId(CommunicatorId::new_shared()?))
    }

    fn ncclCommInitRank(comm: Out<Handle>, ranks: c_int, id: UniqueId, rank: c_int) {
        init(comm, rank, ranks, Some(id), In::NULL)
    }

    fn ncclCommInitRankConfig(comm: Out<Handle>, ranks: c_int, id: UniqueId, rank: c_int, config: In<Header>) {
        init(comm, rank, ranks, Some(id), config)
    }

    /// All ranks have the same ids, and the first will do.
    fn ncclCommInitRankScalable(
        comm: Out<Handle>, ranks: c_int, rank: c_int, count: c_int, ids: In<UniqueId>, config: In<Header>
    ) {
        init(comm, rank, ranks, (count > 0).then(|| ids.get(0)).flatten(), config)
    }

    fn ncclCommInitAll(comms: Out<Handle>, ranks: c_int, ordinals: In<c_int>) {
        group::add(|group| {
            if ranks <= 0 {
                return Err(bad_argument("there are no devices"));
            }
            let id = CommunicatorId::for_transport(config_from_env()?.transport)?;
            for rank in 0..ranks {
                let ordinal = usize::try_from(ordinals.get(rank as usize).unwrap_or(rank));
                let device = Some(ordinal.map_err(|_| bad_argument("a device's number is negative"))?);
                InitRank { id, rank, ranks, config: In::NULL, device }.join(group, comms.at(rank as usize))?;
            }
            Ok(())
        })
    }

    fn ncclCommSplit(parent: Handle, colour: c_int, key: c_int, child: Out<Handle>, config: In<Header>) {
        derive(parent, child, config, |parent, settings| {
            if colour < -1 {
                return Err(bad_argument(format!("{colour} is no colour")));
            }
            let colour = u32::try_from(colour).ok();
            let pending = parent.ready()?.split(colour, key.into(), &settings.options)?;
            Ok((pending, colour.is_some()))
        })
    }

    fn ncclCommShrink(
        parent: Handle, excluded: In<c_int>, count: c_int, child: Out<Handle>, config: In<Header>, flags: c_int
    ) {
        derive(parent, child, config, |parent, settings| {
            let bad_list = || bad_argument("the list of excluded ranks is null, or has a negative number");
            let excluded = read_ranks(excluded, count).ok_or_else(bad_list)?;
            let communicator = parent.ready()?;
            if flags & SHRINK_ABORT != 0 {
                communicator.abort();
            }
            let pending = communicator.shrink(&excluded, &settings.options)?;
            if communicator.status().is_err() {
                parent.is_closed.store(true, Ordering::Relaxed);
            }
            Ok((pending, true))
        })
    }

    fn ncclCommGetUniqueId(comm: Handle, id: Out<UniqueId>) {
        let comm = Comm::of(comm)?;
        let bytes = comm.ready()?.grown_id()?;
        *comm.grown_id.lock() = Some(CommunicatorId::from_bytes(bytes));
        id.set(UniqueId(bytes))
    }

    /// The parent's ranks need no id, since each can work it out.
    fn ncclCommGrow(
        parent: Handle, ranks: c_int, id: In<UniqueId>, rank: c_int, child: Out<Handle>, config: In<Header>
    ) {
        if parent == 0 {
            return init(child, rank, ranks, id.get(0), config);
        }
        derive(parent, child, config, |parent, settings| {
            if rank != -1 {
                return Err(bad_argument(format!("a rank of the parent passes -1 as its rank, not {rank}")));
            }
            let ranks = ranks.try_into().map_err(|_| bad_argument(format!("there cannot be {ranks} ranks")))?;
            let pending = parent.ready()?.grow(ranks, &settings.options)?;
            *parent.grown_id.lock() = None;
            Ok((pending, true))
        })
    }
}
