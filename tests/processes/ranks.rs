//! What the processes of these tests do. Each says what it has seen on its standard output.

use std::time::{Duration, Instant};

use ringwright_runtime::{
    Backend, Call, Communicator, CommunicatorId, Device, Error, Launcher, Op, Result, Stream,
    config_from_env,
};

const LEN: usize = 1 << 20;

struct Rank {
    device: Device,
    world: Communicator,
    stream: Stream,
}

impl Rank {
    fn join() -> Self {
        let launcher = Launcher::from_env().unwrap().unwrap();
        let id = launcher.share_id(Some(Duration::from_secs(60))).unwrap();
        let device = Device::open(Backend::Host, 0, config_from_env().unwrap()).unwrap();
        let world = Communicator::create(&device, id, launcher.rank, launcher.ranks).unwrap();
        Self { stream: device.stream().unwrap(), device, world }
    }

    /// The sum of the members' world ranks.
    fn sum(&self, communicator: &Communicator, len: usize) -> Result<u32> {
        let buffer = self.device.upload(&vec![self.world.rank(); len])?;
        communicator.enqueue(&self.stream, Call::all_reduce(&buffer, &buffer, Op::Sum))?;
        let sums = buffer.to_vec()?;
        assert!(sums.iter().all(|&sum| sum == sums[0]));
        Ok(sums[0])
    }
}

/// Reduces until that fails, and shrinks if a rank has died.
pub fn reduce_until_failure() {
    let rank = Rank::join();
    let expected = rank.sum(&rank.world, LEN).unwrap();
    println!("{}", rank.world.comm_status().transport());
    let error = loop {
        match rank.sum(&rank.world, LEN) {
            Ok(sum) => assert_eq!(sum, expected),
            Err(error) => break error,
        }
    };
    println!("{error}");
    wait_for_test();
    if let Error::Died { rank: dead } = error {
        println!("{}", rank.sum(&rank.world.shrink(&[dead]).unwrap(), LEN).unwrap());
    }
}

fn wait_for_test() {
    std::io::stdin().read_line(&mut String::new()).unwrap();
}

/// Joins, lets the test at its sockets, and then needs new connections and old ones.
pub fn reduce_after_a_pause() {
    let rank = Rank::join();
    println!("{:?}", rank.world.comm_status().fallbacks);
    wait_for_test();
    let reversed = rank.world.split(Some(0), -i64::from(rank.world.rank())).unwrap().unwrap();
    println!("{}", rank.sum(&reversed, LEN).unwrap());
}

/// Descriptors, threads, mappings, and KiB of resident memory that is the process's own.
fn resources_held() -> [usize; 4] {
    let entries = |folder| std::fs::read_dir(format!("/proc/self/{folder}")).unwrap().count();
    let [status, maps] = ["status", "maps"]
        .map(|file| std::fs::read_to_string(format!("/proc/self/{file}")).unwrap());
    let resident = status.split("RssAnon:").nth(1).unwrap().split_whitespace().next().unwrap();
    [
        entries("fd"),
        entries("task"),
        maps.matches("memfd:ringwright").count(),
        resident.parse().unwrap(),
    ]
}

pub fn create_and_destroy() {
    let rank = Rank::join();
    let own = rank.world.rank();
    let ranks = rank.world.ranks();
    let cycle = |number: u32| {
        let id = rank.device.upload(&CommunicatorId::new_shared().unwrap()).unwrap();
        rank.world.enqueue(&rank.stream, Call::broadcast(&id, &id, number % ranks)).unwrap();
        let id = CommunicatorId::from_bytes(id.to_vec().unwrap().try_into().unwrap());
        let communicator = Communicator::create(&rank.device, id, own, ranks).unwrap();
        assert_eq!(rank.sum(&communicator, 3), Ok((0..ranks).sum()));
    };
    let settled = |cycles| {
        for each in 0..cycles {
            cycle(each);
        }
        // A comm buffer goes when word has come that all ranks have left it.
        let start = Instant::now();
        let only_world = rank.world.memory() + (64 << 20);
        while rank.device.memory().unwrap().library > only_world {
            assert!(start.elapsed() < Duration::from_secs(20), "arenas are still held");
        }
        let held = resources_held();
        rank.sum(&rank.world, 1).map(|_| held).unwrap()
    };
    let early = settled(200);
    let late = settled(10_000);
    eprintln!(
        "descriptors, threads, mappings and KiB: {early:?} after 200 cycles, {late:?} after 10,000 more"
    );
    assert!(early[..3] == late[..3] && late[3] <= early[3] + 512);
}
