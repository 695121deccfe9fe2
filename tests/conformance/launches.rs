//! How many kernels a group of calls takes. Only the stand-in driver counts them.

use ringwright_runtime::raw::{Call, Collective, DataType};

use ringwright_types::operation::Collective as Kind;

use crate::collectives::Case;
use crate::driver;
use crate::fixture::{Fixture, config};
use crate::raw_rank::{RawRank, value};

/// Runs the calls, and checks how many kernels each rank has launched for them.
fn run_counted(rank: &RawRank, calls: &[Call], expected: u64) {
    rank.threads.wait();
    let before = driver::counter("test_driver_launches");
    rank.threads.wait();
    rank.run(calls).unwrap();
    rank.threads.wait();
    let launches =
        driver::counter("test_driver_launches").zip(before).map(|(after, before)| after - before);
    assert!(
        launches.is_none_or(|launches| launches == expected * u64::from(rank.ranks)),
        "{launches:?} launches"
    );
}

pub fn a_group_of_collectives_is_one_launch_and_keeps_its_order(fixture: &Fixture) {
    use ringwright_runtime::Transport;
    for transport in [Transport::Auto, Transport::Staged] {
        fixture.run(&config(|config| config.transport = transport), |member| {
            let rank = RawRank::new(member);
            let buffer = rank.device.zeros::<u32>(400_000).unwrap();
            for counts in [
                &[900u64, 7, 512, 130, 1, 1000, 64, 300, 33, 999, 2][..],
                &[400_000, 70_001, 300_000, 90_000, 200_003],
            ] {
                let len = *counts.iter().max().unwrap();
                rank.write(buffer.address(), (0..len).map(|at| value(rank.rank, at)));
                // Each call reads what the earlier ones have written, with other blocks than they did.
                let all_reduce = |&count: &u64| {
                    let address = buffer.address() + 4 * (len - count);
                    Call::collective(Collective::AllReduce, address, address, count, DataType::U32)
                };
                run_counted(&rank, &Vec::from_iter(counts.iter().map(all_reduce)), 1);
                let expected = (0..len).map(|at| {
                    let sum =
                        (0..rank.ranks).fold(0u32, |sum, peer| sum.wrapping_add(value(peer, at)));
                    let times = counts.iter().filter(|&&count| at >= len - count).count() as u32;
                    sum.wrapping_mul(rank.ranks.wrapping_pow(times - 1))
                });
                assert!(rank.read(buffer.address(), len as usize).into_iter().eq(expected));
            }
        });
    }
}

pub fn grouped_receives_start_with_whichever_sender_comes(fixture: &Fixture) {
    fixture.run(&config(|_| {}), |member| {
        let rank = RawRank::new(member);
        let len = 300_000;
        let buffer =
            rank.device.upload(&Vec::from_iter((0..len).map(|at| value(rank.rank, at)))).unwrap();
        // The last sender comes first, and the others only once it has finished.
        for sender in (1..rank.ranks).rev() {
            if rank.rank == 0 && sender == rank.ranks - 1 {
                let part = len / u64::from(rank.ranks);
                let receive = |peer: u32| {
                    Call::recv(
                        buffer.address() + 4 * part * u64::from(peer),
                        part,
                        DataType::U32,
                        peer,
                    )
                };
                rank.enqueue(&Vec::from_iter((1..rank.ranks).map(receive))).unwrap();
            }
            rank.threads.wait();
            if rank.rank == sender {
                rank.run(&[Call::send(
                    buffer.address(),
                    len / u64::from(rank.ranks),
                    DataType::U32,
                    0,
                )])
                .unwrap();
            }
        }
        rank.stream.synchronize().unwrap();
        let part = len / u64::from(rank.ranks);
        let expected = (0..part * u64::from(rank.ranks)).map(|at| match rank.rank {
            0 => value((at / part) as u32, at % part),
            own => value(own, at),
        });
        assert!(expected.zip(buffer.to_vec().unwrap()).all(|(expected, found)| expected == found));
    });
}

/// The stand-in is recent enough for early launches only where it has multicast.
pub fn early_launches_can_be_turned_off(fixture: &Fixture) {
    let count = || driver::counter("test_driver_early_launches");
    for early_launch in [true, false] {
        fixture.run(&config(|config| config.early_launch = early_launch), |member| {
            member.threads.wait();
            let before = count();
            member.threads.wait();
            for len in [100, 100_000] {
                Case::<f32>::new(Kind::AllGather, len, 1).run(&member);
            }
            member.threads.wait();
            let launches = count().zip(before).map(|(after, before)| after - before);
            let expected = if early_launch { 2 * u64::from(member.ranks) } else { 0 };
            assert!(launches.is_none_or(|launches| launches == expected), "{launches:?} launches");
        });
    }
}
