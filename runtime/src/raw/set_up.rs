//! Joining a communicator in steps, so that a rank's peers learn of its failure at each of them.

use std::sync::Arc;

use ringwright_engine::bootstrap::{self, RankAndSize, RoundId};
use ringwright_engine::config::{CommOptions, Nvls};

use crate::communicator::Label;
use crate::{CommunicatorId, Device, Error, PendingCommunicator, Result};

/// The settings of one communicator.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Options {
    /// Its name in messages and in `ringwright top`.
    pub name: Option<String>,
    /// The most thread blocks that a call may use.
    pub max_blocks: u32,
    /// If it is false, traffic goes through host memory.
    pub allows_peer_access: bool,
    /// Whether processes that share a GPU run on it one at a time, as they do without MPS.
    pub is_time_sliced: bool,
    /// Whether captured calls register their buffers, for as long as their graph lives.
    pub registers_graphs: bool,
    /// Whether copy engines run the collectives that they can. See [`super::Call::with_copy_engines`].
    pub prefers_copy_engines: bool,
    /// If it is false, GPUs of different machines do not use NVLink.
    pub mnnvl: bool,
    /// When NVLink's switches sum, unless the device's settings ask for more.
    pub nvls: Nvls,
}

impl Default for Options {
    fn default() -> Self {
        let CommOptions {
            max_blocks,
            allows_peer_access,
            is_time_sliced,
            registers_graphs,
            prefers_copy_engines,
            mnnvl,
            nvls,
            ..
        } = CommOptions::default();
        Self {
            name: None,
            max_blocks,
            allows_peer_access,
            is_time_sliced,
            registers_graphs,
            prefers_copy_engines,
            mnnvl,
            nvls,
        }
    }
}

impl Options {
    pub(super) fn lower(&self) -> CommOptions {
        let Self {
            max_blocks,
            allows_peer_access,
            is_time_sliced,
            registers_graphs,
            prefers_copy_engines,
            mnnvl,
            nvls,
            ..
        } = *self;
        CommOptions {
            max_blocks,
            allows_peer_access,
            is_time_sliced,
            registers_graphs,
            prefers_copy_engines,
            mnnvl,
            nvls,
            ..CommOptions::default()
        }
    }
}

/// The place where the ranks of a new communicator meet.
pub struct Rendezvous {
    id: u128,
    inner: Arc<bootstrap::Rendezvous>,
}

impl Rendezvous {
    /// Finds the place that an id names.
    pub fn open(id: CommunicatorId) -> Result<Self> {
        let (id, inner) = id.resolve()?;
        Ok(Self { id, inner })
    }

    /// Says that this process will join as `rank`, so that the others notice if it dies first. Call
    /// it before anything slow, such as opening a GPU.
    pub fn announce(&self, rank: u32, ranks: u32) {
        self.inner.reserve(self.id, RankAndSize { rank, ranks });
    }

    /// Fails the other ranks' set-ups.
    pub fn fail(&self, error: Error) {
        self.inner.fail(RoundId::first(self.id), error);
    }

    /// Starts to join. `world_rank` is the rank's number in the whole job, by which messages name it.
    pub fn join(
        &self,
        device: &Device,
        rank: u32,
        ranks: u32,
        world_rank: u32,
        options: &Options,
    ) -> Result<PendingCommunicator> {
        let label = Label { name: options.name.clone(), origin: String::new(), world_rank };
        let place = (self.id, self.inner.clone());
        PendingCommunicator::create(
            device,
            place,
            RankAndSize { rank, ranks },
            label,
            options.lower(),
        )
    }
}
