//! The bandwidth of 16-bit types, odd counts and unaligned buffers, as a share of aligned f32's.
//!
//!     cargo bench --bench shapes

use std::time::Instant;

use ringwright_runtime::{
    Backend, Buffer, Call, Communicator, Config, Device, Element, Op, Result, Stream, bf16, f16,
};

const BYTES: usize = 256 << 20;
const CALLS: usize = 10;
const COLLECTIVES: [&str; 4] = ["all_reduce", "reduce_scatter", "all_gather", "all_to_all"];

#[derive(Clone, Copy)]
enum Shape {
    Aligned,
    OddCount,
    /// The input starts one element into its buffer, and the output three.
    Unaligned,
}

/// The median seconds of a batch of each collective.
fn measure<T: Element>(
    ranks: &[(Communicator, Stream)],
    device: &Device,
    shape: Shape,
) -> Result<Vec<f64>> {
    let elements = BYTES / size_of::<T>();
    let pair = |_| Ok([device.zeros::<T>(elements + 3)?, device.zeros(elements + 3)?]);
    let buffers: Vec<[Buffer<T>; 2]> = ranks.iter().map(pair).collect::<Result<_>>()?;
    let is_odd = usize::from(matches!(shape, Shape::OddCount));
    let block = elements / ranks.len() - is_odd;
    let skew = usize::from(matches!(shape, Shape::Unaligned));
    let all = block * ranks.len();
    let batch = |collective: &str| {
        let start = Instant::now();
        for ((communicator, stream), [input, output]) in
            ranks.iter().zip(&buffers).cycle().take(CALLS * ranks.len())
        {
            let from = |len| input.slice(skew..skew + len);
            let to = |len| output.slice(3 * skew..3 * skew + len);
            let call = match collective {
                "all_reduce" => {
                    Call::all_reduce(from(elements - is_odd)?, to(elements - is_odd)?, Op::Sum)
                }
                "reduce_scatter" => Call::reduce_scatter(from(all)?, to(block)?, Op::Sum),
                "all_gather" => Call::all_gather(from(block)?, to(all)?),
                _ => Call::all_to_all(from(all)?, to(all)?),
            };
            communicator.enqueue(stream, call)?;
        }
        for (_, stream) in ranks.iter() {
            stream.synchronize()?;
        }
        Ok(start.elapsed().as_secs_f64())
    };
    let median = |collective| {
        let mut times = (0..5).map(|_| batch(collective)).collect::<Result<Vec<_>>>()?;
        times.sort_by(f64::total_cmp);
        Ok(times[2])
    };
    COLLECTIVES.into_iter().map(median).collect()
}

fn main() -> Result<()> {
    ringwright_runtime::internal::ask_for_all_queues();
    let device = Device::open(Backend::detect(), 0, Config::default())?;
    println!("{}; 256 MiB; {}", device.name(), COLLECTIVES.join(", "));
    for count in [2, 4, 8] {
        let with_stream = |communicator| Ok((communicator, device.stream()?));
        let communicators = Communicator::create_all(&vec![device.clone(); count])?;
        let ranks = communicators.into_iter().map(with_stream).collect::<Result<Vec<_>>>()?;
        let usual = measure::<f32>(&ranks, &device, Shape::Aligned)?;
        for (name, times) in [
            ("bf16", measure::<bf16>(&ranks, &device, Shape::Aligned)?),
            ("f16", measure::<f16>(&ranks, &device, Shape::Aligned)?),
            ("f32, odd count", measure::<f32>(&ranks, &device, Shape::OddCount)?),
            ("f32, unaligned", measure::<f32>(&ranks, &device, Shape::Unaligned)?),
            ("bf16, odd count", measure::<bf16>(&ranks, &device, Shape::OddCount)?),
            ("bf16, unaligned", measure::<bf16>(&ranks, &device, Shape::Unaligned)?),
        ] {
            let share = |(usual, time): (&f64, f64)| format!("{:5.0}%", 100.0 * usual / time);
            println!(
                "{count} ranks {name:16}{}",
                usual.iter().zip(times).map(share).collect::<String>()
            );
        }
    }
    Ok(())
}
