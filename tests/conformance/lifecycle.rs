//! Creating, splitting and destroying communicators, and the memory they take.

use ringwright_runtime::{Call, Communicator, CommunicatorId, Error, Op, Transport};
use ringwright_sim::quirks::Quirk;
use ringwright_types::operation::Collective;

use crate::collectives::Case;
use crate::fixture::{Fixture, Member, config};

pub fn split_by_colour_and_key(fixture: &Fixture) {
    fixture.run(&config(|_| {}), |member| {
        // Rank 2 stays out; the others split into even and odd, in reverse order.
        let colour = |rank: u32| (rank != 2).then_some(rank % 2);
        let child =
            member.communicator.split(colour(member.rank), -i64::from(member.rank)).unwrap();
        assert_eq!(child.is_some(), member.rank != 2);
        let Some(child) = child else { return };
        member.communicator.destroy().unwrap();

        let expected: Vec<u32> =
            (0..member.ranks).rev().filter(|&rank| colour(rank) == colour(member.rank)).collect();
        assert_eq!(
            (child.ranks() as usize, expected[child.rank() as usize]),
            (expected.len(), member.rank)
        );
        let own = member.device.upload(&[member.rank]).unwrap();
        let all = member.device.zeros(expected.len()).unwrap();
        child.enqueue(&member.stream, Call::all_gather(&own, &all)).unwrap();
        assert_eq!(all.to_vec().unwrap(), expected);
    });
}

pub fn memory_is_small_and_all_returned(fixture: &Fixture) {
    let devices = fixture.devices(&config(|_| {}));
    let library = || devices[0].memory().unwrap().library;
    let alone = Communicator::create_all(&devices[..1]).unwrap();
    assert_eq!((alone[0].memory(), library()), (0, 0));

    let id = CommunicatorId::unique();
    let first = std::thread::scope(|scope| {
        let join = |(rank, device)| {
            scope.spawn(move || Communicator::create(device, id, rank, fixture.ranks).unwrap())
        };
        let threads: Vec<_> = (0..).zip(&devices).map(join).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect::<Vec<_>>()
    });
    let comm_buffer = first[0].memory();
    let with_one = library();
    let comm_buffers = comm_buffer * u64::from(fixture.sharing());
    assert!(comm_buffer <= if fixture.ranks <= 8 { 1 << 20 } else { 3 << 20 });
    assert_eq!(with_one - comm_buffers, if fixture.ranks > 1 { 64 << 20 } else { 0 });
    let second = Communicator::create_all(&devices).unwrap();
    assert_eq!(library(), with_one + comm_buffers);
    drop(first);
    assert_eq!(library(), with_one);
    for communicator in second {
        communicator.destroy().unwrap();
    }
    assert_eq!(library(), 0);
}

pub fn a_tight_budget_degrades(fixture: &Fixture) {
    let budget = u64::from(fixture.sharing()) * 100_000;
    fixture.run(
        &config(|config| (config.budget, config.transport) = (Some(budget), Transport::Staged)),
        |member| {
            Case::<f32>::new(Collective::AllReduce, 100_000, 1).run(&member);
            assert!(member.device.memory().unwrap().library <= budget);
        },
    );
}

pub fn too_small_a_budget_is_refused(fixture: &Fixture) {
    let devices = fixture.devices(&config(|config| config.budget = Some(1000)));
    let error_text = Communicator::create_all(&devices).err().unwrap();
    assert!(matches!(error_text, Error::OverBudget { budget: 1000, .. }), "{error_text}");
    assert_eq!(devices[0].memory().unwrap().library, 0);
}

pub fn survivors_shrink_around_a_dead_rank(fixture: &Fixture) {
    fixture.run(&config(|config| config.timeout = None), |member| {
        let Member { rank, ranks, ref device, ref stream, ref communicator, .. } = member;
        let buffer = device.upload(&vec![rank; 100_000]).unwrap();
        if rank == 1 {
            let status =
                device.context().communicators().into_iter().find(|each| each.dev_comm.rank == 1);
            return status.unwrap().declare_dead();
        }
        let call = || Call::all_reduce(&buffer, &buffer, Op::Sum);
        let failed = communicator.enqueue(stream, call()).and_then(|()| stream.synchronize());
        assert_eq!(failed, Err(Error::Died { rank: 1 }));
        assert!(communicator.shrink(&[rank]).is_err() && communicator.shrink(&[ranks]).is_err());

        let survivors = communicator.shrink(&[1]).unwrap();
        assert_eq!((survivors.rank(), survivors.ranks()), (rank.saturating_sub(1), ranks - 1));
        buffer.write(&vec![rank; 100_000]).unwrap();
        survivors.enqueue(stream, call()).unwrap();
        assert!(buffer.to_vec().unwrap() == vec![(0..ranks).sum::<u32>() - 1; 100_000]);
    });
}

pub fn set_up_is_polled_from_any_thread_and_can_be_given_up(fixture: &Fixture) {
    let devices = fixture.devices(&config(|config| config.timeout = None));
    let begin = || {
        let id = CommunicatorId::unique();
        let one = |(rank, device)| {
            Communicator::create_nonblocking(device, id, rank, fixture.ranks).unwrap()
        };
        (0..).zip(&devices).map(one).collect::<Vec<_>>()
    };
    let joining = begin();
    std::thread::scope(|scope| {
        let poll_all = || while joining.iter().filter(|each| !each.poll().unwrap()).count() > 0 {};
        for _ in 0..3 {
            let _ = scope.spawn(poll_all);
        }
    });
    let ranks: Vec<_> = joining.into_iter().map(|each| each.wait().unwrap().rank()).collect();
    assert_eq!(ranks, Vec::from_iter(0..fixture.ranks));

    let joining = begin();
    assert!(!joining[0].poll().unwrap());
    joining[1].abort();
    for each in joining.iter() {
        assert_eq!(each.poll(), Err(Error::Aborted { rank: 1 }));
    }
    assert_eq!(devices[0].memory().unwrap().library, 0);
}

pub fn a_failed_probe_moves_every_rank_to_host_memory(fixture: &Fixture) {
    for &quirk in Quirk::ALL {
        fixture.with_quirk_on_last_rank(quirk).run(&config(|_| {}), |member| {
            assert!(member.communicator.uses_host_memory());
            assert_eq!(member.device.memory().unwrap().library, 0);
            member.threads.wait();
            for len in [7, 300_000] {
                Case::<f32> { exact: false, ..Case::new(Collective::AllReduce, len, 1) }
                    .run(&member);
            }
        });
    }
}
