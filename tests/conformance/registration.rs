//! Registered buffers between processes.

use ringwright_runtime::{Buffer, Call, Op};

use crate::fixture::{Fixture, Member, config};

/// The least that is registered, 2 MiB.
const LEN: usize = 1 << 19;

fn register(member: &Member, buffer: &Buffer<u32>) -> Option<u64> {
    member.communicator.engine().register(buffer.address() + 64)
}

/// After a call in which the peers have had the chance to map it.
fn is_registered(member: &Member, address: u64) -> bool {
    member.threads.wait();
    member.communicator.enqueue(&member.stream, Call::barrier()).unwrap();
    member.stream.synchronize().unwrap();
    member.communicator.engine().is_mapped_by_peers(address, 4 * LEN as u64)
}

/// Runs each kind of direct plan from one part of the buffer to another.
fn check_calls(member: &Member, buffer: &Buffer<u32>) {
    let rank = member.rank as usize;
    let ranks = member.ranks as usize;
    let block = 50_001;
    let all = block * ranks;
    let value = |rank: usize, at: usize| (rank * LEN + at) as u32;
    let sum = |at: usize| (0..ranks).map(|peer| value(peer, at)).sum::<u32>();
    let from = |len| buffer.slice(1..=len).unwrap();
    let to = |len| buffer.slice(LEN - len..).unwrap();
    let cases: [(_, _, &dyn Fn(usize) -> u32); 5] = [
        (Call::all_reduce(from(all), to(all), Op::Sum), all, &sum),
        (Call::reduce_scatter(from(all), to(block), Op::Sum), block, &|at| sum(rank * block + at)),
        (Call::all_gather(from(block), to(all)), all, &|at| value(at / block, at % block)),
        (Call::all_to_all(from(all), to(all)), all, &|at| {
            value(at / block, rank * block + at % block)
        }),
        (Call::broadcast(from(all), to(all), 1), all, &|at| value(1, at)),
    ];
    from(all).write(&Vec::from_iter((0..all).map(|at| value(rank, at)))).unwrap();
    for (number, (call, len, expected)) in cases.into_iter().enumerate() {
        member.communicator.enqueue(&member.stream, call).unwrap();
        assert!(to(len).to_vec().unwrap().into_iter().eq((0..len).map(expected)), "case {number}");
    }
}

pub fn registered_buffers_go_direct_whoever_else_has_registered(fixture: &Fixture) {
    fixture.run(&config(|_| {}), |member| {
        let buffer = member.device.zeros::<u32>(LEN).unwrap();
        let deregister = |number| member.communicator.engine().deregister(number);
        let early = (member.rank == 1).then(|| register(&member, &buffer).unwrap());
        assert_eq!(is_registered(&member, buffer.address()), early.is_some());
        check_calls(&member, &buffer);

        let number = register(&member, &buffer).unwrap();
        if let Some(each) = early {
            deregister(each);
        }
        assert!(is_registered(&member, buffer.address()));
        check_calls(&member, &buffer);

        deregister(number);
        assert!(!is_registered(&member, buffer.address()));
        check_calls(&member, &buffer);
    });
}

pub fn registrations_are_bounded_and_end_with_their_memory(fixture: &Fixture) {
    fixture.run(&config(|_| {}), |member| {
        let new_buffer = || member.device.zeros::<u32>(LEN).unwrap();
        let buffers: Vec<_> = (0..70).map(|_| new_buffer()).collect();
        assert_eq!(buffers.iter().filter_map(|buffer| register(&member, buffer)).count(), 64);
        let address = buffers[0].address();
        assert!(is_registered(&member, address));

        drop(buffers);
        let successor = new_buffer();
        assert!(!is_registered(&member, address) && !is_registered(&member, successor.address()));
        check_calls(&member, &successor);
        register(&member, &successor).unwrap();
        assert!(is_registered(&member, successor.address()));
        check_calls(&member, &successor);
    });
}
