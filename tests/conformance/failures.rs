//! Mistakes and absences end in errors that name their cause, and leave the device usable.

use std::time::Duration;

use ringwright_runtime::{Algorithm, Call, Communicator, Config, Error, Op, Transport};
use ringwright_types::operation::Collective;

use crate::collectives::Case;
use crate::fixture::{Fixture, Member, config};

/// Sizes and settings that wait on the packet, direct and staged paths.
fn paths() -> [(usize, Config); 3] {
    [
        (4, config(|_| {})),
        (100_000, config(|_| {})),
        (100_000, config(|config| config.transport = Transport::Staged)),
    ]
}

fn all_reduce(member: &Member, len: usize) -> Result<(), Error> {
    let buffer = member.device.zeros::<f32>(len).unwrap();
    member.communicator.enqueue(&member.stream, Call::all_reduce(&buffer, &buffer, Op::Sum))?;
    member.stream.synchronize()
}

/// Checks that the error is sticky, and that `spare` still works on the same stream and pool.
fn recover(member: Member, spare: Communicator, error: &Error) {
    assert_eq!(
        std::mem::discriminant(&all_reduce(&member, 1).unwrap_err()),
        std::mem::discriminant(error)
    );
    member.threads.wait();
    Case::<f32> { exact: false, ..Case::new(Collective::AllReduce, 100_000, 1) }
        .run(&Member { communicator: spare, ..member });
}

fn spare(member: &Member) -> Communicator {
    member.communicator.split(Some(0), 0).unwrap().unwrap()
}

pub fn a_mismatch_is_an_error_on_every_rank(fixture: &Fixture) {
    let tree = config(|config| config.algorithm = Some(Algorithm::Tree));
    for (len, config) in paths().into_iter().chain([(100_000, tree)]) {
        for odd_len in [len - 2, 100_004 - len] {
            fixture.run(&config, |member| {
                let spare = spare(&member);
                let error =
                    all_reduce(&member, if member.rank == 1 { odd_len } else { len }).unwrap_err();
                assert!(
                    matches!(
                        error,
                        Error::Mismatch { rank: 1, .. } | Error::Mismatch { peer: 1, .. }
                    ),
                    "{error}"
                );
                member.threads.wait();
                let text = member.communicator.status().unwrap_err().to_string();
                let named = [len, odd_len]
                    .map(|len| text.contains(&format!("all_reduce({len} × f32, sum)")));
                recover(member, spare, &error);
                assert_eq!(named, [true; 2], "{text}");
            });
        }
    }
}

pub fn abort_ends_every_wait(fixture: &Fixture) {
    for (len, mut config) in paths() {
        config.timeout = None;
        fixture.run(&config, |member| {
            let spare = spare(&member);
            let buffer = member.device.zeros::<f32>(len).unwrap();
            // Rank 1 never calls, and rank 0 gives up on it with several calls queued.
            for _ in 0..if member.rank == 1 { 0 } else { 3 } {
                member
                    .communicator
                    .enqueue(&member.stream, Call::all_reduce(&buffer, &buffer, Op::Sum))
                    .unwrap();
            }
            member.threads.wait();
            if member.rank == 0 {
                member.communicator.abort();
            }
            let error = match member.rank {
                1 => {
                    member.threads.wait();
                    all_reduce(&member, len)
                }
                _ => member.stream.synchronize().inspect_err(|_| member.threads.wait()),
            };
            assert_eq!(error, Err(Error::Aborted { rank: 0 }));
            recover(member, spare, &error.unwrap_err());
        });
    }
}

pub fn an_absent_rank_is_named_at_the_deadline(fixture: &Fixture) {
    // The deadline also bounds set-up, in which libfabric takes a while to load its providers.
    let after = Duration::from_millis(if fixture.uses_libfabric() { 3000 } else { 500 });
    for (len, mut config) in paths() {
        config.timeout = Some(after);
        fixture.run(&config, |member| {
            let result = (member.rank != 1).then(|| all_reduce(&member, len));
            member.threads.wait();
            assert!(
                matches!(result, None | Some(Err(Error::Timeout { rank: 1, .. }))),
                "{result:?}"
            );
        });
    }
    let device = &fixture.devices(&config(|config| config.timeout = Some(after)))[0];
    let alone = Communicator::create(device, fixture.new_id(), 0, 2);
    assert_eq!(alone.err(), Some(Error::Timeout { rank: 1, waiter: 0, after }));
}

pub fn a_departed_rank_fails_its_peers_at_once(fixture: &Fixture) {
    for ((len, config), leaves_first) in
        paths().into_iter().flat_map(|path| [(path.clone(), true), (path, false)])
    {
        fixture.run(&config, |member| {
            Case::<f32>::new(Collective::AllReduce, len, 1).run(&member);
            let threads = member.threads;
            // Leaving must not fail that call on a slower rank. The failure of the next one may,
            // so it waits for all.
            let staying = Some(member).filter(|member| member.rank != 1 || !leaves_first);
            threads.wait();
            if let Some(member) = staying.filter(|member| member.rank != 1) {
                assert_eq!(all_reduce(&member, len), Err(Error::Left { rank: 1 }));
            }
        });
    }
}

pub fn invalid_calls_enqueue_nothing(fixture: &Fixture) {
    fixture.run(&config(|_| {}), |member| {
        let Member { rank, ranks, ref device, ref stream, ref communicator, .. } = member;
        let buffer = device.upload(&[1i32; 100]).unwrap();
        let other = device.zeros::<i32>(100).unwrap();
        let part = |range| buffer.slice(range).unwrap();
        let bad_calls = [
            (
                vec![Call::all_reduce(&buffer, other.slice(..99).unwrap(), Op::Sum)],
                "output of 100 elements, not 99",
            ),
            (vec![Call::all_reduce(part(0..50), part(1..51), Op::Sum)], "overlap"),
            (vec![Call::broadcast(&buffer, &buffer, ranks)], "root"),
            (vec![Call::all_reduce(&buffer, &buffer, Op::Sum), Call::send(&other, ranks)], "peer"),
            (vec![Call::send(&buffer, rank)], "matching receive"),
            (vec![Call::send(part(0..50), 0), Call::recv(part(49..99), 0)], "overlaps"),
            (vec![Call::all_to_all_v(&buffer, &[], &other, &[])], "0 counts"),
        ];
        for (calls, cause) in bad_calls {
            let error_text = communicator.enqueue_group(stream, calls).unwrap_err();
            assert!(
                matches!(&error_text, Error::Invalid(text) if text.contains(cause)),
                "{error_text}"
            );
        }
        assert!(buffer.slice(50..101).is_err() && buffer.write(&[0]).is_err());
        assert!(matches!(device.zeros::<u64>(1 << 45), Err(Error::OutOfMemory { .. })));
        assert!(stream.capture(|| stream.synchronize()).is_err());

        communicator.enqueue(stream, Call::all_reduce(&buffer, &buffer, Op::Sum)).unwrap();
        assert_eq!(buffer.to_vec().unwrap(), [ranks as i32; 100]);
    });
}
