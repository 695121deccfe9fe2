//! Works out the operands of small communicators' plans, so that a kernel need not interpret them.

use bytemuck::Zeroable;
use ringwright_engine::plan::{
    Actions, BufferKind, Cursor, FlowControl, Index, Op, Operand, Phase, Plan, Storage,
};
use ringwright_engine::protocol::ExecutionPlan;
use ringwright_types::Rank;

use super::abi;
use super::abi::{FlatStorage, Kind, NO_OPERAND, NOWHERE};

/// A packet plan is one exchange: pushes from the input, then pulls that are stored or folded.
pub fn packets(plan: &Plan) -> abi::Packets {
    let mut packets = abi::Packets {
        chunk: plan.chunking.chunk_bytes as u32,
        bytes: plan.chunking.shard_end as u32,
        channels: plan.channels,
        peers: [abi::PacketPeer { arena: 0, push: NOWHERE, pull: NOWHERE }; _],
        ..Zeroable::zeroed()
    };
    let (mut cursor, mut actions) = (Cursor::new(plan, 0, 0), Actions::default());
    while cursor.next(plan, &mut actions) {
        for each in &actions.reduce_copies {
            let (sources, destinations) = (actions.sources(each), actions.destinations(each));
            for (source, destination) in
                sources.iter().flat_map(|s| destinations.iter().map(move |d| (s, d)))
            {
                let sender = match source.kind {
                    BufferKind::LlBuffer { sender } => sender,
                    _ => {
                        packets.peers[destination.rank as usize].push = source.offset as u32;
                        plan.rank
                    }
                };
                if destination.kind == BufferKind::Output {
                    packets.peers[sender as usize].pull = destination.offset as u32;
                }
            }
            packets.folds |= u32::from(sources.len() > 1);
        }
    }
    packets
}

/// `None` unless the routine is flat, and its steps fit in the lists.
pub fn flat(routine: &ExecutionPlan, ranks: u32) -> Option<abi::Flat> {
    routine.is_flat(ranks).then_some(())?;
    let (mut flat, mut number) = (abi::Flat::zeroed(), 0);
    for (attempt, plan) in [&routine.plan].into_iter().chain(&routine.fallback).enumerate() {
        let program = plan.program(0);
        for step in program.stages.iter().flatten().flat_map(|body| &body.ops) {
            let (listing, sides) = operands(step, plan.rank)?;
            *flat.listings.get_mut(number)? = listing;
            for (operands, column) in sides.iter().zip(2 * number..) {
                deal_out(operands, &mut flat.peers[..ranks as usize], column)?;
            }
            flat.steps[attempt] += 1;
            number += 1;
        }
        (flat.needs_slab[attempt], flat.turns) = (program.needs_scratch.into(), plan.iterations(0));
    }
    Some(flat)
}

/// With the peer that it involves.
type Resolved = (Option<Rank>, abi::FlatOperand);

/// Gives each operand to its peer's thread, and then this rank's own to those that are left.
fn deal_out(operands: &[Resolved], rows: &mut [abi::FlatPeer], column: usize) -> Option<()> {
    let is_free = |row: &abi::FlatPeer| row.operands[column].storage == FlatStorage::Unused as u8;
    let mut numbered: Vec<_> = operands.iter().zip(0..).collect();
    numbered.sort_by_key(|((peer, _), _)| peer.is_none());
    for (&(peer, operand), position) in numbered {
        let row = peer.map(|peer| peer as usize).or_else(|| rows.iter().position(is_free))?;
        rows.get_mut(row).filter(|row| is_free(row))?.operands[column] =
            abi::FlatOperand { position, ..operand };
    }
    Some(())
}

/// A step's sources and destinations.
fn operands(step: &Op, rank: Rank) -> Option<(abi::Listing, [Vec<Resolved>; 2])> {
    let all = |terms: &[Operand], part: Index, incoming| {
        let members = terms.iter().flat_map(|term| (0..term.peers.count).map(move |at| (term, at)));
        members
            .map(|member| operand(member, part.at(0, 0, 0), rank, incoming))
            .collect::<Option<Vec<_>>>()
    };
    let (kind, completes, sides) = match step {
        Op::Reduce { shard: part, span, sources, destinations, is_last_reduction: completes }
            if *span == Index::constant(1) =>
        {
            (
                Kind::Reduce,
                *completes,
                [all(sources, *part, true)?, all(destinations, *part, false)?],
            )
        }
        Op::Copy { shard: part, source, destination } => {
            let is_to_itself = |term: &Operand, member| {
                matches!(term.storage, Storage::Slot { .. })
                    && term.peers.rank.at(0, member, 0) == rank
            };
            let members = (0..source.peers.count.max(destination.peers.count)).filter(|&member| {
                !is_to_itself(source, member) && !is_to_itself(destination, member)
            });
            let side = |term, incoming| {
                let of = |member| operand((term, member), part.at(0, member, 0), rank, incoming);
                members.clone().map(of).collect::<Option<Vec<_>>>()
            };
            (Kind::Copy, false, [side(source, true)?, side(destination, false)?])
        }
        _ => return None,
    };
    let own_input = sides[0].iter().position(|each| each.1.storage == FlatStorage::OwnInput as u8);
    let listing = abi::Listing {
        kind: kind as u8,
        completes: completes.into(),
        sources: sides[0].len() as u8,
        destinations: sides[1].len() as u8,
        own_input: own_input.map_or(NO_OPERAND, |position| position as u32),
    };
    Some((listing, sides))
}

fn operand(
    (term, member): (&Operand, u32),
    part: u32,
    rank: Rank,
    incoming: bool,
) -> Option<Resolved> {
    const ONE_A_TILE: FlowControl = FlowControl::Credits { first: 0, per_chunk: 1 };
    let peer = Some(term.peers.rank.at(0, member, 0)).filter(|&peer| peer != rank);
    let at = term.at.at(0, member, 0);
    let (storage, at) = match (term.storage, peer) {
        (Storage::Input, None) => (FlatStorage::OwnInput, at),
        (Storage::Output, None) => (FlatStorage::OwnOutput, at),
        (Storage::Input, _) => (FlatStorage::PeerInput, at),
        (Storage::Output, _) => (FlatStorage::PeerOutput, at),
        (_, None) if incoming => (FlatStorage::OwnInput, part),
        (_, None) => (FlatStorage::OwnOutput, part),
        (Storage::Slot { phase: Phase::Reduce, flow_control: ONE_A_TILE }, _) => {
            (FlatStorage::InwardSlot, at)
        }
        (Storage::Slot { phase: Phase::Broadcast, flow_control: ONE_A_TILE }, _) => {
            (FlatStorage::OutwardSlot, at)
        }
        _ => return None,
    };
    let (at, part) = (at.try_into().ok()?, part.try_into().ok()?);
    Some((peer, abi::FlatOperand { storage: storage as u8, position: 0, at, part }))
}
