//! Sends and receives, and the order in which a group of them is launched.

use rustc_hash::FxHashMap;

use super::Communicator;
use crate::algorithms::point_to_point::Role;
use crate::device::StreamId;
use crate::launch::Job;
use crate::operation::{Collective, DataType, Operation};
use crate::{Address, Rank, Result, require};

#[derive(Clone, Copy, Debug)]
pub struct Transfer {
    /// A send, or else a receive.
    pub outgoing: bool,
    pub peer: Rank,
    pub address: Address,
    pub count: u64,
    pub data_type: DataType,
}

impl Transfer {
    fn operation(&self) -> Operation {
        Operation::new(Collective::SendRecv, self.count, self.data_type)
    }
}

impl Communicator {
    /// Enqueues sends and receives so that they progress together.
    ///
    /// Those that do not fit in one launch follow in later ones. All ranks cut the same global
    /// order, by repetition, distance and sender, so the earliest unfinished one can always run.
    pub(super) fn transfer(&mut self, transfers: &[Transfer], stream: StreamId) -> Result<()> {
        let (rank, ranks) = (self.rank(), self.ranks());
        let mut repeats = FxHashMap::<(bool, Rank), u32>::default();
        let mut own_receives = transfers.iter().filter(|t| t.peer == rank && !t.outgoing);
        let mut jobs = Vec::with_capacity(transfers.len());
        for transfer in transfers.iter().filter(|t| t.peer != rank || t.outgoing) {
            let Transfer { outgoing, peer, address, .. } = *transfer;
            let (role, input, output) = match outgoing {
                true if peer == rank => {
                    (Role::Local, address, own_receives.next().map_or(0, |r| r.address))
                }
                true => (Role::Send, address, 0),
                false => (Role::Receive, 0, address),
            };
            let routine = self.routine(transfer.operation(), Some(role));
            let exposed = self.may_expose_to(peer) && (outgoing || self.is_shareable(address));
            let job = Job {
                reduction: routine.reduction,
                routine,
                input,
                output,
                exposed,
                views: None,
                partner: peer,
            };
            let (sender, receiver) = if outgoing { (rank, peer) } else { (peer, rank) };
            let repeat = repeats.entry((outgoing, peer)).or_default();
            jobs.push(((*repeat, (receiver + ranks - sender) % ranks, sender), job));
            *repeat += 1;
        }
        jobs.sort_by_key(|(order, _)| *order);
        for wave in jobs.chunk_by(|a, b| a.0.0 == b.0.0) {
            for batch in wave.chunks(self.seat.layout.transfers as usize) {
                self.launch(&batch.iter().map(|(_, job)| job.clone()).collect::<Vec<_>>(), stream)?;
            }
        }
        Ok(())
    }

    pub(super) fn check_transfers(&self, transfers: &[Transfer]) -> Result<()> {
        let (rank, ranks) = (self.rank(), self.ranks());
        for transfer in transfers {
            require!(
                transfer.peer < ranks,
                "peer {} is not one of the {ranks} ranks",
                transfer.peer
            );
            transfer.operation().validate(ranks)?;
            super::check_buffer(
                transfer.address,
                transfer.operation().block_bytes(),
                transfer.data_type,
            )?;
        }
        let mut spans: Vec<_> = transfers.iter().filter(|transfer| transfer.count > 0).collect();
        spans.sort_unstable_by_key(|transfer| transfer.address);
        let (mut sends_end, mut receives_end) = (0, 0);
        for transfer in spans {
            let taken = if transfer.outgoing { receives_end } else { sends_end.max(receives_end) };
            require!(transfer.address >= taken, "a receive overlaps another buffer of its group");
            let end = if transfer.outgoing { &mut sends_end } else { &mut receives_end };
            *end = (transfer.address + transfer.operation().block_bytes()).max(*end);
        }
        let own = |outgoing| {
            let to_itself =
                transfers.iter().filter(move |t| t.peer == rank && t.outgoing == outgoing);
            to_itself.map(Transfer::operation)
        };
        require!(
            own(true).eq(own(false)),
            "a rank's send to itself needs a matching receive in the same group"
        );
        Ok(())
    }

    fn may_expose_to(&self, peer: Rank) -> bool {
        let [own, theirs] = [self.rank(), peer].map(|rank| self.members.locations[rank as usize]);
        (own.node, own.process) == (theirs.node, theirs.process)
            && self.members.may_expose(&self.seat.layout)
    }
}
