//! Registered buffers between processes.

use ringwright_runtime::{Buffer, Call, Op};

use crate::rig::{Member, Rig, config};

/// The least that is lent, 2 MiB.
const LEN: usize = 1 << 19;

fn register(member: &Member, buffer: &Buffer<u32>) -> Option<u64> {
    member.communicator.engine().0.lock().register(buffer.address() + 64)
}

/// After a call in which the peers have had the chance to map it.
fn is_lent(member: &Member, address: u64) -> bool {
    member.threads.wait();
    member.communicator.enqueue(&member.stream, Call::barrier()).unwrap();
    member.stream.synchronize().unwrap();
    member.communicator.engine().0.lock().is_mapped_by_peers(address, 4 * LEN as u64)
}

/// Runs each kind of direct plan from one part of the buffer to another.
fn check_calls(member: &Member, buffer: &Buffer<u32>) {
    let (rank, ranks, block) = (member.rank as usize, member.ranks as usize, 50_001);
    let (all, value) = (block * ranks, |rank: usize, at: usize| (rank * LEN + at) as u32);
    let sum = |at: usize| (0..ranks).map(|peer| value(peer, at)).sum::<u32>();
    let (from, to) =
        (|len| buffer.slice(1..=len).unwrap(), |len| buffer.slice(LEN - len..).unwrap());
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

pub fn registered_buffers_go_direct_whoever_else_has_registered(rig: &Rig) {
    rig.run(&config(|_| {}), |member| {
        let buffer = member.device.zeros::<u32>(LEN).unwrap();
        let deregister = |number| member.communicator.engine().0.lock().deregister(number);
        let early = (member.rank == 1).then(|| register(&member, &buffer).unwrap());
        assert_eq!(is_lent(&member, buffer.address()), early.is_some());
        check_calls(&member, &buffer);

        let number = register(&member, &buffer).unwrap();
        early.into_iter().for_each(deregister);
        assert!(is_lent(&member, buffer.address()));
        check_calls(&member, &buffer);

        deregister(number);
        assert!(!is_lent(&member, buffer.address()));
        check_calls(&member, &buffer);
    });
}

pub fn loans_are_bounded_and_end_with_their_memory(rig: &Rig) {
    rig.run(&config(|_| {}), |member| {
        let new_buffer = || member.device.zeros::<u32>(LEN).unwrap();
        let buffers: Vec<_> = (0..70).map(|_| new_buffer()).collect();
        assert_eq!(buffers.iter().filter_map(|buffer| register(&member, buffer)).count(), 64);
        let address = buffers[0].address();
        assert!(is_lent(&member, address));

        drop(buffers);
        let successor = new_buffer();
        assert!(!is_lent(&member, address) && !is_lent(&member, successor.address()));
        check_calls(&member, &successor);
        register(&member, &successor).unwrap();
        assert!(is_lent(&member, successor.address()));
        check_calls(&member, &successor);
    });
}
