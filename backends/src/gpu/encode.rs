//! Turns a launch into kernel arguments. Plans are encoded once and kept with their routine.

use bytemuck::{Pod, Zeroable};
use ringwright_engine::arithmetic::Reduction;
use ringwright_engine::plan::{
    Chunking, FlowControl, Form, Index, Op, Operand, Peers, Plan, Program, Protocol, Storage,
};
use ringwright_engine::protocol::layout::PEER_ACCESSIBLE;
use ringwright_engine::protocol::{DevComm, ExecutionPlan, PadSet, Work, WorkBatch};
use ringwright_types::{Result, require};

use super::abi::{Kind, Mark};
use super::{abi, flatten};

const DIRECT_TILE: u64 = 32 << 10;
const JOB_WORDS: usize = size_of::<abi::Job>() / 8;

enum Compiled {
    Packets(Box<abi::Packets>),
    Flat(Box<abi::Flat>),
    /// The programs of the plan and of its fallback.
    Programs([Vec<Vec<u64>>; 2]),
}

fn compiled<'a>(routine: &'a ExecutionPlan, seat: &DevComm) -> &'a Compiled {
    let compile = || {
        if routine.plan.protocol == Protocol::Ll {
            return Compiled::Packets(Box::new(flatten::packets(&routine.plan)));
        }
        match flatten::flat(routine, seat.layout.ranks) {
            Some(flat) => Compiled::Flat(Box::new(flat)),
            None => Compiled::Programs(
                [Some(&routine.plan), routine.fallback.as_ref()]
                    .map(|plan| plan.iter().flat_map(|plan| &plan.programs).map(program).collect()),
            ),
        }
    };
    let compiled = routine.compiled.get_or_init(|| Box::new(compile()));
    compiled.downcast_ref().expect("a routine belongs to one device")
}

fn index(index: Index) -> abi::Index {
    let Index { form, base, start, per_round, per_member, modulus } = index;
    let forms = [Form::Linear, Form::Power, Form::Flip, Form::Half, Form::OtherHalf, Form::Partner];
    let form = forms.iter().position(|&known| known == form).expect("real plans rotate nothing");
    abi::Index { base, start, modulus, per_round, per_member, form: form as u32 }
}

fn peers(peers: Peers) -> abi::Peers {
    abi::Peers { rank: index(peers.rank), count: peers.count }
}

fn term(term: &Operand) -> abi::Term {
    let (storage, flag, first, per_tile) = match term.storage {
        Storage::Input => (abi::Storage::Input, 0, 0, 0),
        Storage::Output => (abi::Storage::Output, 0, 0, 0),
        Storage::Slot { phase: flow, flow_control: FlowControl::Implicit } => {
            (abi::Storage::SingleSlot, flow.data_ready(0), 0, 0)
        }
        Storage::Slot {
            phase: flow,
            flow_control: FlowControl::Credits { first, per_chunk: per_tile },
        } => (abi::Storage::WindowSlot, flow.data_ready(0), first, per_tile),
        Storage::LlBuffer => unreachable!("packet plans are flattened"),
    };
    abi::Term {
        peers: peers(term.peers),
        at: index(term.at),
        first,
        per_tile,
        storage: storage as u16,
        flag: flag.into(),
    }
}

fn step(step: &Op) -> (abi::Step, Vec<abi::Term>) {
    let one = Index::constant(1);
    let flags = |set: &Peers, flag: &u8| {
        vec![abi::Term {
            peers: peers(*set),
            storage: abi::Storage::Flag as u16,
            flag: (*flag).into(),
            ..Zeroable::zeroed()
        }]
    };
    let (kind, part, span, from, to) = match step {
        Op::Reduce { shard: part, span, sources, destinations, .. } => (
            Kind::Reduce,
            *part,
            *span,
            sources.iter().map(term).collect(),
            destinations.iter().map(term).collect(),
        ),
        Op::Copy { shard: part, source, destination } => {
            (Kind::Copy, *part, one, vec![term(source)], vec![term(destination)])
        }
        Op::Wait { peers, semaphore: flag } => {
            (Kind::Flags, Index::ZERO, one, flags(peers, flag), Vec::new())
        }
        Op::Signal { peers, semaphore: flag } => {
            (Kind::Flags, Index::ZERO, one, Vec::new(), flags(peers, flag))
        }
    };
    let head = abi::Step {
        part: index(part),
        span: index(span),
        rounds: 1,
        kind: kind as u8,
        marks: if matches!(step, Op::Reduce { is_last_reduction: true, .. }) {
            Mark::Completes as u8
        } else {
            0
        },
        sources: from.len() as u8,
        destinations: to.len() as u8,
    };
    (head, [from, to].concat())
}

fn program(program: &Program) -> Vec<u64> {
    fn append(bytes: &mut Vec<u8>, value: impl Pod) {
        bytes.extend_from_slice(bytemuck::bytes_of(&value));
    }
    let steps = program.stages.iter().flatten().map(|body| body.ops.len() as u16).sum();
    let mut bytes = Vec::new();
    append(
        &mut bytes,
        abi::Program {
            greets: program.handshake_sets.len() as u16,
            steps,
            needs_slab: program.needs_scratch.into(),
        },
    );
    program.handshake_sets.iter().for_each(|&set| append(&mut bytes, peers(set)));
    for phase in &program.stages {
        for (loops_left, body) in (0..phase.len()).rev().zip(phase) {
            for (steps_left, each) in (0..body.ops.len()).rev().zip(&body.ops) {
                let (mut head, terms) = step(each);
                if steps_left == 0 {
                    head.rounds = body.rounds;
                    head.marks |= Mark::EndsLoop as u8
                        | if loops_left == 0 { Mark::EndsPhase as u8 } else { 0 };
                }
                append(&mut bytes, head);
                terms.into_iter().for_each(|term| append(&mut bytes, term));
            }
        }
    }
    bytes.as_chunks().0.iter().map(|word| u64::from_ne_bytes(*word)).collect()
}

fn reduction(reduction: Reduction) -> abi::Reduction {
    let scaling = match reduction.scale {
        None => abi::Scaling::Unscaled,
        Some(_) if reduction.is_scale_in_memory => abi::Scaling::InMemory,
        Some(_) => abi::Scaling::Given,
    };
    abi::Reduction {
        scale: reduction.scale.unwrap_or(0),
        divisor: reduction.divisor.unwrap_or(0.0),
        data_type: reduction.data_type as u16,
        fold: reduction.op as u16,
        scales: scaling as u32,
    }
}

fn seat(launch: &WorkBatch) -> abi::Seat {
    let (seat, layout, own) = (launch.dev_comm, &launch.dev_comm.layout, launch.dev_comm.own());
    abi::Seat {
        arena: own.comm_buffer,
        status: own.status,
        timeout: seat
            .timeout
            .and_then(|limit| limit.as_nanos().try_into().ok())
            .unwrap_or(u64::MAX),
        tag: launch.tag,
        sequences: layout.sequence(0),
        mailboxes: layout.signal_pad(0),
        inboxes: layout.ll_buffer(0, 0, 0, 0),
        slab: layout.scratch(),
        rank: seat.rank,
        ranks: layout.ranks,
        slab_units: layout.scratch_units(),
        channels: layout.resources.channels,
        words: 0,
        one_device: seat.one_device.into(),
    }
}

/// The packet kernel's arguments, if the launch is a packet plan.
pub fn packets(launch: &WorkBatch) -> Option<abi::Packets> {
    let job = &launch.works[0];
    let Compiled::Packets(flattened) = compiled(&job.execution_plan, launch.dev_comm) else {
        return None;
    };
    Some(abi::Packets {
        seat: seat(launch),
        input: job.input,
        output: job.output,
        signature: job.execution_plan.operation.signature(),
        reduction: reduction(job.reduction),
        peers: std::array::from_fn(|rank| abi::PacketPeer {
            arena: launch.dev_comm.peers.get(rank).map_or(0, |peer| peer.comm_buffer),
            ..flattened.peers[rank]
        }),
        ..**flattened
    })
}

/// Fills in the plan kernel's arguments for about `lanes` blocks, and returns the exact number.
pub fn plans(launch: &WorkBatch, lanes: u32, arguments: &mut abi::Launch) -> Result<u32> {
    if let [job] = launch.works
        && let Compiled::Flat(flat) = compiled(&job.execution_plan, launch.dev_comm)
    {
        return Ok(flat_plans(launch, **flat, lanes, arguments));
    }
    let (mut used, mut blocks) = (launch.works.len() * JOB_WORDS, 0);
    let first_program = used;
    for (number, job) in launch.works.iter().enumerate() {
        let mut encoded = job_without_programs(launch, job, blocks, lanes);
        let Compiled::Programs(programs) = compiled(&job.execution_plan, launch.dev_comm) else {
            unreachable!("packets and flat plans go alone")
        };
        let may_lend = job.remote_addrs.is_some() || job.starts_with_fallback(launch.dev_comm);
        require!(!may_lend, "a plan for registered buffers is not flat");
        for (plan, programs) in encoded.plans.iter_mut().zip(programs) {
            for (parity, words) in programs.iter().enumerate() {
                // A group's sends all have one program, and so have its receives.
                let earlier = (number > 0).then(|| {
                    arguments.words[first_program..used]
                        .windows(words.len())
                        .position(|w| w == words)
                });
                let at = earlier.flatten().map_or(used, |found| first_program + found);
                used = used.max(at + words.len());
                require!(
                    used <= abi::LAUNCH_WORDS && parity < 2,
                    "the plan does not fit in a kernel's arguments"
                );
                arguments.words[at..][..words.len()].copy_from_slice(words);
                plan.programs[parity..].fill(at as u16);
            }
        }
        arguments.words[number * JOB_WORDS..][..JOB_WORDS]
            .copy_from_slice(bytemuck::cast_slice(&[encoded]));
        blocks += u32::from(encoded.blocks);
    }
    arguments.seat = abi::Seat { words: used as u32, ..seat(launch) };
    Ok(blocks)
}

fn flat_plans(
    launch: &WorkBatch,
    mut flat: abi::Flat,
    lanes: u32,
    arguments: &mut abi::Launch,
) -> u32 {
    let job = &launch.works[0];
    for ((row, peer), rank) in flat.peers.iter_mut().zip(&*launch.dev_comm.peers).zip(0..) {
        row.arena = peer.comm_buffer;
        row.views = job.buffers_for(rank);
    }
    flat.starts_with_fallback = job.starts_with_fallback(launch.dev_comm).into();
    let (encoded, (head, rest)) =
        (job_without_programs(launch, job, 0, lanes), arguments.words.split_at_mut(JOB_WORDS));
    head.copy_from_slice(bytemuck::cast_slice(&[encoded]));
    rest[..size_of_val(&flat) / 8].copy_from_slice(bytemuck::cast_slice(&[flat]));
    arguments.seat = seat(launch);
    encoded.blocks.into()
}

/// A direct plan has no flags between its tiles, so the kernel sweeps all of a channel's at once.
/// Small ones keep the channels close together in memory, which is 3% faster on an H200.
fn plan(plan: &Plan) -> abi::Plan {
    let Chunking {
        chunk_bytes: mut chunk,
        chunks: mut tiles,
        shard_stride: part_stride,
        chunk_stride: mut tile_stride,
        shard_end: part_end,
        end,
    } = plan.chunking;
    if plan.protocol == Protocol::Direct && chunk > DIRECT_TILE {
        (chunk, tile_stride, tiles) = (DIRECT_TILE, DIRECT_TILE, part_end.div_ceil(DIRECT_TILE));
    }
    let (channels_per_stripe, direct) =
        (plan.channels_per_group as u16, (plan.protocol == Protocol::Direct).into());
    abi::Plan {
        chunk,
        tiles,
        part_stride,
        tile_stride,
        part_end,
        end,
        programs: [0; 2],
        channels_per_stripe,
        direct,
    }
}

fn job_without_programs(launch: &WorkBatch, job: &Work, first_block: u32, lanes: u32) -> abi::Job {
    let (routine, layout) = (&job.execution_plan, &launch.dev_comm.layout);
    let [kind, count] = routine.operation.signature();
    abi::Job {
        input: job.input,
        output: job.output,
        signature: [if job.peer_accessible { kind | PEER_ACCESSIBLE } else { kind }, count],
        reduction: reduction(job.reduction),
        plans: [plan(&routine.plan), routine.fallback.as_ref().map_or(Zeroable::zeroed(), plan)],
        partner: job.partner,
        own_set: layout.first_row(routine.pad_set) as u16,
        peer_set: layout.first_row(routine.pad_set.opposite()) as u16,
        first_block: first_block as u16,
        blocks: launch.blocks_for(job, lanes) as u16,
        channels: routine.plan.channels as u16,
        has_fallback: routine.fallback.is_some().into(),
        is_collective: (routine.pad_set == PadSet::Collective).into(),
    }
}
