//! What a further communicator costs, as the driver reports it over 1,000 of them.
//!
//!     cargo bench --bench communicators

use std::time::Instant;

use ringwright_runtime::{Backend, Call, Communicator, Config, Device, Op, Result};

const COMMUNICATORS: u32 = 1000;
const MIB: f64 = (1 << 20) as f64;

fn measure(device: &Device, ranks: usize) -> Result<()> {
    let free = || Ok(device.memory()?.free as f64 / MIB);
    let devices = vec![device.clone(); ranks];
    let streams = devices.iter().map(Device::stream).collect::<Result<Vec<_>>>()?;
    let buffers =
        devices.iter().map(|device| device.zeros::<f32>(1 << 20)).collect::<Result<Vec<_>>>()?;
    let open_and_use = |_| {
        let communicators = Communicator::create_all(&devices)?;
        for ((communicator, stream), buffer) in communicators.iter().zip(&streams).zip(&buffers) {
            communicator.enqueue(stream, Call::all_reduce(buffer, buffer, Op::Sum))?;
        }
        for stream in &streams {
            stream.synchronize()?;
        }
        Ok(communicators)
    };

    let before = free()?;
    let first = open_and_use(0)?;
    let with_first = free()?;
    let start = Instant::now();
    let further = (0..COMMUNICATORS).map(open_and_use).collect::<Result<Vec<_>>>()?;
    let time = start.elapsed() / COMMUNICATORS;
    let with_all = free()?;
    let listed = first[0].memory() as f64 / MIB;
    drop((first, further));
    let each = (with_first - with_all) / f64::from(COMMUNICATORS) / ranks as f64;
    println!(
        "{ranks:5} {:9.2} {each:15.3} {listed:14.3} {time:11.2?} {:12.2}",
        before - with_first,
        before - free()?
    );
    Ok(())
}

fn main() -> Result<()> {
    ringwright_runtime::internal::ask_for_all_queues();
    let device = Device::open(Backend::detect(), 0, Config::default())?;
    println!("{}; memory in MiB", device.name());
    println!("ranks     first  further a rank  ledger a rank  open + use  left behind");
    for ranks in [1, 2, 4, 8] {
        measure(&device, ranks)?;
    }
    Ok(())
}
