//! Graphs, several streams, and several communicators at once.

use std::time::Duration;

use ringwright_runtime::{Call, Communicator, Op, Transport};

use crate::fixture::{Fixture, Member, config};
use crate::reference::{Sample, random};

fn sum<T: Sample>(seed: u64, ranks: u32, len: usize) -> Vec<T> {
    let inputs: Vec<Vec<T>> = (0..ranks).map(|rank| random(seed, rank, len)).collect();
    (0..len)
        .map(|at| T::fold(Op::Sum, &inputs.iter().map(|input| input[at]).collect::<Vec<_>>(), &[]))
        .collect()
}

pub fn a_first_collective_inside_a_capture(fixture: &Fixture) {
    for transport in [Transport::Auto, Transport::Staged] {
        fixture.run(&fixture.in_rank_order(|config| config.transport = transport), |member| {
            let Member { rank, ranks, ref device, ref stream, ref communicator, .. } = member;
            let [small, large, shifted] =
                [100, 40_000, 40_000].map(|len| device.zeros::<f32>(len).unwrap());
            small.write(&[1.0; 100]).unwrap();
            member.settle();
            let record = || {
                communicator.enqueue(stream, Call::all_reduce(&small, &small, Op::Sum))?;
                let shift = [
                    Call::send(&large, (rank + 1) % ranks),
                    Call::recv(&shifted, (rank + ranks - 1) % ranks),
                ];
                communicator.enqueue_group(stream, shift)?;
                communicator.enqueue(stream, Call::all_reduce(&large, &large, Op::Sum))
            };
            let graph = stream.capture(record).unwrap();
            assert_eq!(small.to_vec().unwrap(), [1.0; 100], "capturing ran the call");
            for seed in 0..10 {
                small.write(&random(seed, rank, small.len())).unwrap();
                large.write(&random(seed, rank, large.len())).unwrap();
                if u64::from(rank) == seed {
                    std::thread::sleep(Duration::from_millis(5));
                }
                graph.replay(stream).unwrap();
                if seed % 3 == 0 {
                    communicator.enqueue(stream, Call::barrier()).unwrap();
                }
                assert!(small.to_vec().unwrap() == sum::<f32>(seed, ranks, small.len()));
                assert!(large.to_vec().unwrap() == sum::<f32>(seed, ranks, large.len()));
                assert!(
                    shifted.to_vec().unwrap()
                        == random::<f32>(seed, (rank + ranks - 1) % ranks, large.len())
                );
            }
        });
    }
}

/// A kernel may start before the previous one has ended, and a long direct call shares a counter
/// with the next. The lengths take the LL, one-chunk and long paths.
pub fn each_call_reads_what_the_one_before_has_written(fixture: &Fixture) {
    const LONGEST: usize = 400_000;
    const LENGTHS: [usize; 8] = [LONGEST, LONGEST, 256, 2048, 32_000, 32_000, LONGEST, 256];
    let expected = |seed| {
        let mut buffers = [vec![0.0; LONGEST], sum::<f32>(seed, fixture.ranks, LONGEST)];
        for (step, len) in LENGTHS.into_iter().enumerate().skip(1) {
            let sum_of_copies =
                |&value| f32::fold(Op::Sum, &vec![value; fixture.ranks as usize], &[]);
            let sums: Vec<_> = buffers[step % 2][..len].iter().map(sum_of_copies).collect();
            buffers[1 - step % 2][..len].copy_from_slice(&sums);
        }
        buffers
    };
    let expected = [0, 1].map(expected);
    for transport in [Transport::Auto, Transport::Staged] {
        let mut settings = fixture.in_rank_order(|config| config.transport = transport);
        settings.max_channels = Some(4);
        fixture.run(&settings, |member| {
            let Member { rank, ref device, ref stream, ref communicator, .. } = member;
            let buffers = [(); 2].map(|()| device.zeros::<f32>(LONGEST).unwrap());
            let enqueue_all = || {
                for (step, len) in LENGTHS.into_iter().enumerate() {
                    let input = buffers[step % 2].slice(0..len)?;
                    let output = buffers[1 - step % 2].slice(0..len)?;
                    communicator.enqueue(stream, Call::all_reduce(input, output, Op::Sum))?;
                }
                Ok(())
            };
            member.settle();
            let graph = stream.capture(enqueue_all).unwrap();
            for (seed, expected) in (0..).zip(&expected) {
                buffers[0].write(&random(seed, rank, LONGEST)).unwrap();
                member.settle();
                if seed == 0 { enqueue_all() } else { graph.replay(stream) }.unwrap();
                assert!(buffers.each_ref().map(|buffer| buffer.to_vec().unwrap()) == *expected);
            }
        });
    }
}

/// The pool has fewer scratch buffers than one communicator has channels. Half of the ranks start with the
/// graph and half with the plain call, so neither communicator can wait for the other's scratch buffers.
pub fn two_communicators_contend_for_the_pool(fixture: &Fixture) {
    const LEN: usize = 300_007;
    let expected = [0, 1].map(|seed| sum::<f32>(seed, fixture.ranks, LEN));
    for pool_bytes in [64 << 20, 1 << 20] {
        let scarce = fixture.in_rank_order(|config| {
            (config.transport, config.pool_bytes) = (Transport::Staged, pool_bytes)
        });
        let results = fixture.run(&scarce, |member| {
            let Member { rank, ref device, ref stream, ref communicator, .. } = member;
            let other = communicator.split(Some(0), 0).unwrap().unwrap();
            let other_stream = device.stream().unwrap();
            let inputs = [0, 1].map(|seed| device.upload(&random::<f32>(seed, rank, LEN)).unwrap());
            let outputs = [(); 2].map(|()| device.zeros::<f32>(LEN).unwrap());
            member.threads.wait();
            let graph = stream
                .capture(|| {
                    communicator.enqueue(stream, Call::all_reduce(&inputs[0], &outputs[0], Op::Sum))
                })
                .unwrap();
            let round = |_| {
                for output in outputs.iter() {
                    output.write(&vec![f32::NAN; LEN]).unwrap();
                }
                for turn in rank..rank + 6 {
                    match turn % 2 {
                        0 => graph.replay(stream).unwrap(),
                        _ => other
                            .enqueue(
                                &other_stream,
                                Call::all_reduce(&inputs[1], &outputs[1], Op::Sum),
                            )
                            .unwrap(),
                    }
                }
                [0, 1].map(|which| outputs[which].to_vec().unwrap())
            };
            (0..3).map(round).collect::<Vec<_>>()
        });
        assert!(results.concat().iter().all(|round| *round == expected));
    }
}

pub fn one_thread_drives_every_rank(fixture: &Fixture) {
    let devices = fixture.devices(&config(|_| {}));
    let communicators = Communicator::create_all(&devices).unwrap();
    let streams: Vec<_> = devices.iter().map(|device| device.stream().unwrap()).collect();
    for len in [10, 100_000] {
        let buffers: Vec<_> = (0..)
            .zip(&devices)
            .map(|(rank, device)| device.upload(&random::<i64>(3, rank, len)).unwrap())
            .collect();
        for ((communicator, stream), buffer) in communicators.iter().zip(&streams).zip(&buffers) {
            communicator.enqueue(stream, Call::all_reduce(buffer, buffer, Op::Sum)).unwrap();
        }
        let expected = sum::<i64>(3, fixture.ranks, len);
        assert!(buffers.iter().all(|buffer| buffer.to_vec().unwrap() == expected));
    }
}

pub fn calls_follow_a_communicator_across_streams(fixture: &Fixture) {
    fixture.run(&config(|_| {}), |member| {
        let second = member.device.stream().unwrap();
        let buffer = member.device.upload(&vec![1u32; 30_000]).unwrap();
        member.threads.wait();
        for stream in [&member.stream, &second].repeat(3) {
            member
                .communicator
                .enqueue(stream, Call::all_reduce(&buffer, &buffer, Op::Sum))
                .unwrap();
            // This one is dropped while its call is still to run.
            let temporary = member.device.zeros::<u32>(30_000).unwrap();
            member.settle();
            member
                .communicator
                .enqueue(stream, Call::all_reduce(&buffer, &temporary, Op::Max))
                .unwrap();
        }
        assert!(buffer.to_vec().unwrap() == vec![member.ranks.pow(6); 30_000]);
    });
}

pub fn a_barrier_waits_for_everyone(fixture: &Fixture) {
    fixture.run(&config(|_| {}), |member| {
        let is_late = member.rank == member.ranks - 1;
        if !is_late {
            member.communicator.enqueue(&member.stream, Call::barrier()).unwrap();
            std::thread::sleep(Duration::from_millis(20));
        }
        let passed_early = !is_late && (0..200).any(|_| member.stream.is_idle().unwrap());
        member.threads.wait();
        if is_late {
            member.communicator.enqueue(&member.stream, Call::barrier()).unwrap();
        }
        member.stream.synchronize().unwrap();
        assert!(!passed_early);
    });
}

pub fn a_graph_made_while_a_call_waits_replays(fixture: &Fixture) {
    fixture.run(&config(|_| {}), |member| {
        let Member { rank, ranks, ref device, ref stream, ref communicator, .. } = member;
        let buffer = device.upload(&vec![1u32; 100_000]).unwrap();
        let call = || communicator.enqueue(stream, Call::all_reduce(&buffer, &buffer, Op::Sum));
        let call_and_capture = || call().and_then(|()| stream.capture(call)).unwrap();
        member.settle();
        let early = (rank == 0).then(call_and_capture);
        member.threads.wait();
        let graph = early.unwrap_or_else(call_and_capture);
        for _ in 0..2 {
            graph.replay(stream).unwrap();
        }
        assert!(buffer.to_vec().unwrap() == vec![ranks.pow(3); 100_000]);
    });
}

/// Rank 0's call waits for peers that still have to copy, while rank 0 makes and drops graphs.
pub fn graphs_come_and_go_while_a_call_waits(fixture: &Fixture) {
    fixture.run(&config(|_| {}), |member| {
        let Member { rank, ranks, ref device, ref stream, ref communicator, .. } = member;
        let buffer = device.upload(&vec![1u32; 100_000]).unwrap();
        let call = || communicator.enqueue(stream, Call::all_reduce(&buffer, &buffer, Op::Max));
        if rank == 0 {
            call().unwrap();
            let graph = |_| stream.capture(|| (0..50).try_for_each(|_| call())).unwrap();
            drop((0..20).map(graph).collect::<Vec<_>>());
        }
        member.threads.wait();
        if rank != 0 {
            for _ in 0..20 {
                buffer.write(&vec![rank + 1; 100_000]).unwrap();
            }
            call().unwrap();
        }
        assert!(buffer.to_vec().unwrap() == vec![ranks; 100_000]);
    });
}
