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
    pub fn operation(&self) -> Operation {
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
                self.launch(
                    &batch.iter().map(|(_, job)| job.clone()).collect::<Vec<_>>(),
                    u32::MAX,
                    stream,
                )?;
            }
        }
        Ok(())
    }

    /// Refuses a send or receive that would be invalid in any group.
    pub fn check_transfer(&self, transfer: &Transfer) -> Result<()> {
        let ranks = self.ranks();
        require!(transfer.peer < ranks, "peer {} is not one of the {ranks} ranks", transfer.peer);
        let operation = transfer.operation();
        operation.validate(ranks)?;
        super::check_buffer(transfer.address, operation.block_bytes(), &operation)
    }

    /// A receive may overlap other buffers of its group, as in NCCL. Their values are then undefined.
    pub(super) fn check_transfers(&self, transfers: &[Transfer]) -> Result<()> {
        transfers.iter().try_for_each(|transfer| self.check_transfer(transfer))?;
        let rank = self.rank();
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
