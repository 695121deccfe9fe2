//! A vendor's algorithms as plans of the engine.

use ringwright_engine::algorithms::{Algorithm, Grid, PlanRequest, relay, ring};
use ringwright_engine::plan::Opening;
use ringwright_engine::plan::{
    Builder, Chunking, Destination, Edge, Form, Index, Op, Operand, PIPELINE_DEPTH, Peers, Phase,
    Plan, Program, Slots, Source,
};
use ringwright_types::operation::{Collective, Operation};

use super::selection::Choice;
use super::shape::Shape;
use super::variables::{Scheme, VendorProtocol};

/// In each of a connection's buffers.
pub const SLOTS: u64 = 8;
const MIN_CHUNK: u64 = 32 << 10;

pub fn plan(request: &PlanRequest, shape: &Shape, choice: Choice, chunk: u64) -> Plan {
    let collective = request.operation.collective;
    let channels = choice.channels;
    let parts = if collective.has_root() { 1 } else { shape.ranks };
    let slot =
        if choice.protocol == VendorProtocol::Simple { chunk / 4 } else { chunk.min(256 << 10) };
    // A pipeline is cut finer than its buffers demand, so that it fills.
    let piped = |bytes: u64, depth: u32| {
        (bytes / u64::from(channels) / u64::from(depth)).clamp(MIN_CHUNK.min(slot), slot)
    };
    let bytes = request.operation.block_bytes();
    let depth = shape.per_node + shape.nodes.ilog2();
    let (programs, cut, chunk): (Vec<Program>, _, _) = match choice.scheme {
        Scheme::Ring => {
            let chunk = if collective.has_root() { piped(bytes, 4 * shape.ranks) } else { chunk };
            (
                (0..shape.rings.count.min(channels))
                    .map(|order| ordered_ring(request, shape, order))
                    .collect(),
                request.sharding(parts),
                chunk,
            )
        }
        Scheme::Tree => (
            (0..shape.rings.trees().min(channels))
                .map(|tree| chained_tree(request, shape, tree))
                .collect(),
            request.sharding(1),
            piped(bytes, depth),
        ),
        Scheme::Pat => (
            vec![pat(request)],
            request.sharding(parts),
            slot / u64::from(shape.ranks.ilog2() / 2 + 1),
        ),
        Scheme::Nvls | Scheme::NvlsTree | Scheme::CollNet => {
            let algorithm =
                if choice.scheme == Scheme::Nvls { Algorithm::TwoShot } else { Algorithm::Tree };
            let mut request = *request;
            request.resources.channels = channels.max(2);
            request.resources.scratch_bytes /= 2;
            return Plan { pipeline_depth: 2 * PIPELINE_DEPTH, ..algorithm.plan(&request) };
        }
    };
    // Across a network both ends have buffers. A Simple ring's chunk takes half of one.
    let slots = if choice.protocol == VendorProtocol::Simple
        && choice.scheme == Scheme::Ring
        && !collective.has_root()
    {
        PIPELINE_DEPTH
    } else {
        SLOTS
    };
    let pipeline_depth = if shape.nodes > 1
        && (slots == PIPELINE_DEPTH || choice.protocol != VendorProtocol::Simple)
    {
        2 * slots
    } else {
        slots
    };
    Plan {
        rank: request.rank,
        protocol: request.protocol,
        chunking: Chunking::new(cut, channels, chunk),
        programs,
        channels,
        channels_per_group: 1,
        pipeline_depth,
        send_slots: None,
        order: (choice.scheme == Scheme::Ring).then(|| shape.rings.ranks.clone()),
    }
}

/// The engine's ring among the positions of one order, with positions turned back into ranks.
fn ordered_ring(request: &PlanRequest, shape: &Shape, order: u32) -> Program {
    let operation =
        request.operation.with_root(shape.rings.position_of(order, request.operation.root));
    let operation = if operation.collective == Collective::Barrier {
        Operation { collective: Collective::AllReduce, ..operation }
    } else {
        operation
    };
    let by_position =
        &PlanRequest { rank: shape.rings.position_of(order, request.rank), operation, ..*request };
    let mut program = ring::over_nodes(by_position, Grid::new(by_position, 1)).programs.remove(0);
    let relabel = |peers: &mut Peers| peers.rank.base = shape.rings.rank_at(order, peers.rank.base);
    // Blocks belong to ranks, not to positions.
    let to_block = |part: &mut Index| {
        if part.modulus != 0 {
            part.form = Form::Ordered;
            part.base = shape.rings.offset(order);
        }
    };
    for set in &mut program.handshake_sets {
        relabel(set);
    }
    for step in program.stages.iter_mut().flatten().flat_map(|body| &mut body.ops) {
        if let Op::Reduce { shard: part, sources, destinations, .. } = step {
            to_block(part);
            for Operand { peers, at, .. } in sources.iter_mut().chain(destinations) {
                relabel(peers);
                to_block(at);
            }
        }
    }
    program
}

fn chained_tree(request: &PlanRequest, shape: &Shape, tree: u32) -> Program {
    let grid = Grid::new(request, 1);
    let slots = Slots { edges: 4, ..Slots::default() };
    let program = grid.builder(request, slots);
    request.finish(relay::program(
        request,
        grid,
        program,
        slots.edges - 1,
        &shape.rings.tree_node(tree, request.rank),
        0,
    ))
}

/// Parallel aggregated trees: each block travels along a binomial tree of its own.
fn pat(request: &PlanRequest) -> Program {
    let rank = request.rank;
    let ranks = request.topology.ranks;
    let levels = (ranks - 1).ilog2() + 1;
    let reduces = request.operation.collective.reduces();
    let mut program =
        Builder::new(rank, request.protocol, Slots { edges: levels, ..Slots::default() });
    let link = |peer: u32, level: u32| Edge {
        peer: Peers::one(peer % ranks),
        phase: Phase::Reduce,
        slot: level,
    };
    for level in 0..levels {
        program.handshake_with(Peers::one((rank + (1 << level)) % ranks));
        program.handshake_with(Peers::one((rank + ranks - (1 << level)) % ranks));
    }
    // The block's owner is `distance` ahead. The tree's edge towards it clears the lowest bit.
    for distance in (0..ranks).map(|step| if reduces { ranks - 1 - step } else { step }) {
        let level = if distance == 0 { levels } else { distance.trailing_zeros() };
        let parent = (distance > 0).then(|| link(rank + (1 << level), level));
        let children = (0..level)
            .filter(|level| distance + (1 << level) < ranks)
            .map(|level| link(rank + ranks - (1 << level), level));
        let part = Index::constant((rank + distance) % ranks);
        let own = Peers::one(rank);
        if reduces {
            let destination = parent.map_or(Destination::WholeOutput, Destination::Edge);
            program.reduce(
                part,
                children.map(Source::Edge).chain([Source::InputsOf(own)]),
                [destination],
                distance == 0,
            );
        } else {
            let destinations = children.map(Destination::Edge).chain([Destination::OutputsOf(own)]);
            program.reduce(
                part,
                [parent.map_or(Source::WholeInput, Source::Edge)],
                destinations,
                false,
            );
        }
    }
    program.finish(Opening::Plain)
}
