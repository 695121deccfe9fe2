//! Turns a launch into kernel arguments. Plans are encoded once and kept with their routine.

use bytemuck::{Pod, Zeroable};
use ringwright_engine::arena::{EXPOSED, Mailboxes};
use ringwright_engine::arithmetic::Reduction;
use ringwright_engine::launch::{Job, Launch, Routine, Seat};
use ringwright_engine::plan::{
    Form, Index, Pace, Path, Peers, Plan, Program, Step, Storage, Term, Tiling,
};
use ringwright_engine::{Result, require};

use super::abi::{self, Kind, Mark};
use super::flatten;

const DIRECT_TILE: u64 = 32 << 10;
const JOB_WORDS: usize = size_of::<abi::Job>() / 8;

enum Compiled {
    Packets(Box<abi::Packets>),
    Flat(Box<abi::Flat>),
    /// The programs of the plan and of its fallback.
    Programs([Vec<Vec<u64>>; 2]),
}

fn compiled<'a>(routine: &'a Routine, seat: &Seat) -> &'a Compiled {
    let compile = || {
        if routine.plan.path == Path::Packet {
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

fn term(term: &Term) -> abi::Term {
    let (storage, flag, first, per_tile) = match term.storage {
        Storage::Input => (abi::Storage::Input, 0, 0, 0),
        Storage::Output => (abi::Storage::Output, 0, 0, 0),
        Storage::Slot { flow, pace: Pace::Single } => {
            (abi::Storage::SingleSlot, flow.filled(0), 0, 0)
        }
        Storage::Slot { flow, pace: Pace::Window { first, per_tile } } => {
            (abi::Storage::WindowSlot, flow.filled(0), first, per_tile)
        }
        Storage::Inbox => unreachable!("packet plans are flattened"),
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

fn step(step: &Step) -> (abi::Step, Vec<abi::Term>) {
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
        Step::Reduce { part, span, sources, destinations, .. } => (
            Kind::Reduce,
            *part,
            *span,
            sources.iter().map(term).collect(),
            destinations.iter().map(term).collect(),
        ),
        Step::Copy { part, source, destination } => {
            (Kind::Copy, *part, one, vec![term(source)], vec![term(destination)])
        }
        Step::Wait { peers, flag } => {
            (Kind::Flags, Index::ZERO, one, flags(peers, flag), Vec::new())
        }
        Step::Signal { peers, flag } => {
            (Kind::Flags, Index::ZERO, one, Vec::new(), flags(peers, flag))
        }
    };
    let head = abi::Step {
        part: index(part),
        span: index(span),
        rounds: 1,
        kind: kind as u8,
        marks: if matches!(step, Step::Reduce { completes: true, .. }) {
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
    let steps = program.phases.iter().flatten().map(|body| body.steps.len() as u16).sum();
    let mut bytes = Vec::new();
    append(
        &mut bytes,
        abi::Program {
            greets: program.greets.len() as u16,
            steps,
            needs_slab: program.needs_slab.into(),
        },
    );
    program.greets.iter().for_each(|&set| append(&mut bytes, peers(set)));
    for phase in &program.phases {
        for (loops_left, body) in (0..phase.len()).rev().zip(phase) {
            for (steps_left, each) in (0..body.steps.len()).rev().zip(&body.steps) {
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
        fold: reduction.fold as u16,
        scales: scaling as u32,
    }
}

fn seat(launch: &Launch) -> abi::Seat {
    let (seat, layout, own) = (launch.seat, &launch.seat.layout, launch.seat.own());
    abi::Seat {
        arena: own.arena,
        status: own.status,
        timeout: seat
            .timeout
            .and_then(|limit| limit.as_nanos().try_into().ok())
            .unwrap_or(u64::MAX),
        tag: launch.tag,
        sequences: layout.sequence(0),
        mailboxes: layout.mailbox(0),
        inboxes: layout.inbox(0, [0, 0], 0),
        slab: layout.slab(),
        rank: seat.rank,
        ranks: layout.ranks,
        slab_units: layout.slab_units(),
        channels: layout.resources.channels,
        words: 0,
        one_device: seat.one_device.into(),
    }
}

/// The packet kernel's arguments, if the launch is a packet plan.
pub fn packets(launch: &Launch) -> Option<abi::Packets> {
    let job = &launch.jobs[0];
    let Compiled::Packets(flattened) = compiled(&job.routine, launch.seat) else { return None };
    Some(abi::Packets {
        seat: seat(launch),
        input: job.input,
        output: job.output,
        signature: job.routine.operation.signature(),
        reduction: reduction(job.reduction),
        peers: std::array::from_fn(|rank| abi::PacketPeer {
            arena: launch.seat.peers.get(rank).map_or(0, |peer| peer.arena),
            ..flattened.peers[rank]
        }),
        ..**flattened
    })
}

/// Fills in the plan kernel's arguments for about `lanes` blocks, and returns the exact number.
pub fn plans(launch: &Launch, lanes: u32, arguments: &mut abi::Launch) -> Result<u32> {
    if let [job] = launch.jobs
        && let Compiled::Flat(flat) = compiled(&job.routine, launch.seat)
    {
        return Ok(flat_plans(launch, **flat, lanes, arguments));
    }
    let (mut used, mut blocks) = (launch.jobs.len() * JOB_WORDS, 0);
    let first_program = used;
    for (number, job) in launch.jobs.iter().enumerate() {
        let mut encoded = job_without_programs(launch, job, blocks, lanes);
        let Compiled::Programs(programs) = compiled(&job.routine, launch.seat) else {
            unreachable!("packets and flat plans go alone")
        };
        let may_lend = job.views.is_some() || job.starts_with_fallback(launch.seat);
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
    launch: &Launch,
    mut flat: abi::Flat,
    lanes: u32,
    arguments: &mut abi::Launch,
) -> u32 {
    let job = &launch.jobs[0];
    for ((row, peer), rank) in flat.peers.iter_mut().zip(&*launch.seat.peers).zip(0..) {
        row.arena = peer.arena;
        row.views = job.buffers_for(rank);
    }
    flat.starts_with_fallback = job.starts_with_fallback(launch.seat).into();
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
    let Tiling { mut chunk, mut tiles, part_stride, mut tile_stride, part_end, end } = plan.tiling;
    if plan.path == Path::Direct && chunk > DIRECT_TILE {
        (chunk, tile_stride, tiles) = (DIRECT_TILE, DIRECT_TILE, part_end.div_ceil(DIRECT_TILE));
    }
    let (channels_per_stripe, direct) =
        (plan.channels_per_stripe as u16, (plan.path == Path::Direct).into());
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

fn job_without_programs(launch: &Launch, job: &Job, first_block: u32, lanes: u32) -> abi::Job {
    let (routine, layout) = (&job.routine, &launch.seat.layout);
    let [kind, count] = routine.operation.signature();
    abi::Job {
        input: job.input,
        output: job.output,
        signature: [if job.exposed { kind | EXPOSED } else { kind }, count],
        reduction: reduction(job.reduction),
        plans: [plan(&routine.plan), routine.fallback.as_ref().map_or(Zeroable::zeroed(), plan)],
        partner: job.partner,
        own_set: layout.first_row(routine.mailboxes) as u16,
        peer_set: layout.first_row(routine.mailboxes.opposite()) as u16,
        first_block: first_block as u16,
        blocks: launch.lanes_for(job, lanes) as u16,
        channels: routine.plan.channels as u16,
        has_fallback: routine.fallback.is_some().into(),
        is_collective: (routine.mailboxes == Mailboxes::Collective).into(),
    }
}
