//! The steps that the ranks of a job take.

use std::sync::Arc;
use std::time::Duration;

use ringwright_types::Rank;
use ringwright_types::operation::{Collective, DataType, Operation, ReduceOp};
use serde::{Deserialize, Serialize};

/// A launch's tag holds the iteration above the site's number.
pub(crate) const SITE_BITS: u32 = 32;

#[derive(Clone, Debug)]
pub enum Step {
    Alloc {
        name: Arc<str>,
        bytes: u64,
        line: u32,
    },
    Free(Arc<str>),
    Group(Arc<Group>),
    Destroy(Arc<str>),
    Forget(Arc<str>),
    Repeat {
        times: u64,
        steps: Vec<Step>,
    },
    /// `ranks` is sorted.
    Only {
        ranks: Vec<Rank>,
        steps: Vec<Step>,
    },
    Compute {
        time: Duration,
        stream: usize,
    },
    Call(Arc<CallSite>),
    Capture {
        name: Arc<str>,
        stream: usize,
        steps: Vec<Step>,
    },
    Replay {
        name: Arc<str>,
        stream: usize,
    },
    Wait {
        stream: usize,
        earlier: usize,
    },
    /// The host waits for all of the rank's streams.
    Sync,
    /// Only benchmarks have these.
    Bench(BenchStep),
}

#[derive(Clone, Debug)]
pub enum BenchStep {
    /// Fills the site's buffers, and frees all others.
    Prepare(Arc<CallSite>),
    Verify(Arc<CallSite>),
    /// Waits for all ranks, then notes the time.
    Mark,
    /// Notes the time.
    Clock,
}

/// A division of the world into communicators.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct Group {
    pub name: Arc<str>,
    /// Tells this step from others; 0 is `world`.
    pub number: u32,
    pub line: u32,
    pub members: Members,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Members {
    /// Sets of `size` ranks that are `stride` apart.
    Regular { size: u32, stride: u32 },
    /// The sets, and each world rank's place among them.
    Listed(Vec<Vec<Rank>>, Vec<Option<GroupPlace>>),
}

/// A world rank's place in a [`Group`].
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct GroupPlace {
    pub set: u32,
    pub rank: Rank,
    pub ranks: u32,
}

impl Group {
    pub fn world(ranks: u32) -> Arc<Self> {
        Arc::new(Self {
            name: "world".into(),
            number: 0,
            line: 0,
            members: Members::Regular { size: ranks, stride: 1 },
        })
    }

    pub fn place(&self, world_rank: Rank) -> Option<GroupPlace> {
        match self.members {
            Members::Regular { size, stride } => Some(GroupPlace {
                set: world_rank / (size * stride) * stride + world_rank % stride,
                rank: world_rank / stride % size,
                ranks: size,
            }),
            Members::Listed(_, ref places) => places[world_rank as usize],
        }
    }

    pub fn world_rank(&self, set: u32, rank: Rank) -> Rank {
        match self.members {
            Members::Regular { size, stride } => {
                set / stride * size * stride + set % stride + rank * stride
            }
            Members::Listed(ref sets, _) => sets[set as usize][rank as usize],
        }
    }

    /// The sizes that its communicators have.
    pub fn sizes(&self) -> Vec<u32> {
        match &self.members {
            Members::Regular { size, .. } => vec![*size],
            Members::Listed(sets, _) => sets.iter().map(|set| set.len() as u32).collect(),
        }
    }
}

/// A place in the workload that communicates: one call, or a batch on one group.
#[derive(Debug)]
pub struct CallSite {
    pub number: usize,
    pub line: u32,
    pub group: Arc<Group>,
    pub stream: usize,
    pub calls: Vec<Call>,
    /// The allocation on which its one collective works, in place.
    pub buffer: Option<Arc<str>>,
}

impl CallSite {
    pub fn tag(&self, iteration: Option<u64>) -> u64 {
        iteration.unwrap_or(0) << SITE_BITS | self.number as u64
    }

    /// Equal for sites that can use the same test buffers.
    pub fn buffer_key(&self) -> (u32, usize, &[Call]) {
        (self.group.number, self.stream, &self.calls)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Action {
    /// A `SendRecv` is a shift round the ring.
    Collective(Collective),
    Send {
        to: Rank,
    },
    Recv {
        from: Rank,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Call {
    pub action: Action,
    /// The larger of a rank's two buffers.
    pub size: u64,
    pub data_type: DataType,
    pub op: ReduceOp,
    pub root: Rank,
    pub in_place: bool,
}

impl Call {
    pub fn collective(&self) -> Collective {
        if let Action::Collective(collective) = self.action {
            collective
        } else {
            Collective::SendRecv
        }
    }

    pub fn name(&self) -> &'static str {
        match self.action {
            Action::Collective(collective) => collective.name(),
            Action::Send { .. } => "send",
            Action::Recv { .. } => "recv",
        }
    }

    /// The bytes that the size must be a multiple of.
    pub fn granule(&self, ranks: u32) -> u64 {
        self.data_type.bytes() * u64::from(self.collective().blocks(ranks))
    }

    pub fn operation(&self, ranks: u32) -> Operation {
        match self.collective() {
            Collective::Barrier => Operation::barrier(),
            collective => {
                Operation::new(collective, self.size / self.granule(ranks), self.data_type)
                    .with_op(self.op)
                    .with_root(self.root)
            }
        }
    }

    /// The ranks that a member sends to and receives from, if the call is no collective.
    pub fn peers(&self, place: GroupPlace) -> (Option<Rank>, Option<Rank>) {
        let GroupPlace { rank, ranks, .. } = place;
        match self.action {
            Action::Send { to } => (Some(to), None),
            Action::Recv { from } => (None, Some(from)),
            Action::Collective(Collective::SendRecv) => {
                (Some((rank + 1) % ranks), Some((rank + ranks - 1) % ranks))
            }
            Action::Collective(_) => (None, None),
        }
    }
}

/// Visits the steps that `rank` takes, each once.
pub fn visit<'a>(steps: &'a [Step], rank: Rank, each: &mut impl FnMut(&'a Step)) {
    for step in steps {
        each(step);
        match step {
            Step::Repeat { times: 0, .. } => {}
            Step::Only { ranks, .. } if ranks.binary_search(&rank).is_err() => {}
            Step::Repeat { steps, .. } | Step::Only { steps, .. } | Step::Capture { steps, .. } => {
                visit(steps, rank, each)
            }
            _ => {}
        }
    }
}
