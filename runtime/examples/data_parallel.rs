//! Data-parallel training of a linear model: each rank computes a gradient on its own shard, and
//! an all-reduce averages them. Uses the machine's GPUs if it has any, else its processors.
//!
//!     cargo run --release --example data_parallel

use ringwright_runtime::{Backend, Call, Communicator, Device, Op, Result, config_from_env};

const RANKS: usize = 4;
const TRUE_WEIGHTS: [f32; 3] = [2.0, -3.0, 0.5];

fn gradient(weights: &[f32], shard: u32) -> Vec<f32> {
    let mut gradient = vec![0.0; weights.len()];
    for sample in shard * 64..(shard + 1) * 64 {
        let features = [(sample as f32).sin(), (sample as f32 * 0.37).cos(), 1.0];
        let predict =
            |weights: &[f32]| weights.iter().zip(features).map(|(w, x)| w * x).sum::<f32>();
        let error = predict(weights) - predict(&TRUE_WEIGHTS);
        for (g, x) in gradient.iter_mut().zip(features) {
            *g += error * x / 64.0;
        }
    }
    gradient
}

fn train(device: &Device, communicator: Communicator) -> Result<Vec<f32>> {
    let stream = device.stream()?;
    let gradients = device.zeros::<f32>(TRUE_WEIGHTS.len())?;
    let mut weights = vec![0.0; TRUE_WEIGHTS.len()];
    for _ in 0..200 {
        gradients.write(&gradient(&weights, communicator.rank()))?;
        communicator.enqueue(&stream, Call::all_reduce(&gradients, &gradients, Op::Avg))?;
        for (w, g) in weights.iter_mut().zip(gradients.to_vec()?) {
            *w -= 0.5 * g;
        }
    }
    communicator.destroy()?;
    Ok(weights)
}

fn main() -> Result<()> {
    let backend = Backend::detect();
    let open = |index| Device::open(backend, index, config_from_env()?);
    let opened = (0..backend.device_count()?.min(RANKS)).map(open).collect::<Result<Vec<_>>>()?;
    let devices: Vec<_> = opened.iter().cycle().take(RANKS).cloned().collect();
    let communicators = Communicator::create_all(&devices)?;

    std::thread::scope(|scope| {
        let start = |(device, communicator)| scope.spawn(move || train(device, communicator));
        let ranks: Vec<_> = devices.iter().zip(communicators).map(start).collect();
        for (rank, thread) in ranks.into_iter().enumerate() {
            println!(
                "rank {rank} on {backend}: {:?}",
                thread.join().expect("training does not panic")?
            );
        }
        Ok(())
    })
}
