//! How long a GPU's kernels take. `docs/accuracy.md` says where the constants come from.

use std::iter::Sum;
use std::ops::{Add, Mul};

use ringwright_sim::catalogue::Gpu;

use super::words;

words! {
    /// The arithmetic of matmuls.
    Precision, "precision" {
        Tf32 = "tf32",
        Bf16 = "bf16",
        Fp16 = "fp16",
        Fp8 = "fp8",
        Mxfp8 = "mxfp8",
        Nvfp4 = "nvfp4",
    }
}

words! {
    AttentionKernel, "attention kernel" {
        /// The fastest fused kernel for the GPU, such as cuDNN's.
        Flash = "flash",
        Flash2 = "flash-2",
        /// The scores go through memory.
        Unfused = "unfused",
    }
}

/// FlashAttention-2 does not use the matrix instructions of Hopper and later. Its paper gives
/// 335 TFLOPS on an H100's 132 multiprocessors.
const FLASH_2_FLOPS_OF_A_MULTIPROCESSOR: f64 = 2.5e12;
/// The softmax of a score costs as much as this many more elements of a head.
const SOFTMAX_WIDTH: f64 = 55.0;
/// Attention's efficiency is stated for this width of a head, and wider ones gain nothing.
const USUAL_HEAD: f64 = 128.0;
/// How often fused attention reads or writes something as large as its queries, beside its arithmetic.
const ATTENTION_PASSES: [f64; 2] = [2.5, 12.0];
/// What softmax and dropout read and write for a score.
const UNFUSED_SCORE_BYTES: [f64; 2] = [9.0, 11.0];

/// Some kernels that run one after another.
#[derive(Clone, Copy, Debug, Default)]
pub struct Cost {
    pub seconds: f64,
    /// The operations that the model needs of them.
    pub flops: f64,
    pub launches: f64,
}

/// `count` products of a matrix of `rows` × `depth` and one of `depth` × `columns`, in one kernel.
#[derive(Clone, Copy)]
pub struct Matmul {
    pub rows: f64,
    pub columns: f64,
    pub depth: f64,
    pub count: f64,
    pub precision: Precision,
    /// For each element of the second matrix.
    pub weight_bytes: f64,
    /// Read and written for each element of the result.
    pub result_bytes: f64,
}

/// One layer's attention on one rank.
#[derive(Clone, Copy)]
pub struct Scores {
    pub tokens: f64,
    pub heads: f64,
    /// Of one head, as is `value_width`.
    pub key_width: f64,
    pub value_width: f64,
    /// To how many tokens one attends on average.
    pub attended: f64,
    pub sequence: f64,
    /// In how many parts the keys come.
    pub parts: f64,
}

#[derive(Clone, Copy)]
pub struct Kernels<'a>(pub &'a Gpu);

impl Precision {
    pub fn bytes(self) -> f64 {
        match self {
            Self::Tf32 => 4.0,
            Self::Bf16 | Self::Fp16 => 2.0,
            Self::Fp8 | Self::Mxfp8 => 1.0,
            Self::Nvfp4 => 0.5,
        }
    }

    pub fn is_narrow(self) -> bool {
        self.bytes() < 2.0
    }

    /// Over 16-bit matmuls, or 0 if the GPU has no such arithmetic.
    pub fn speedup(self, gpu: &Gpu) -> f64 {
        match self {
            Self::Tf32 => 0.5,
            Self::Bf16 | Self::Fp16 => 1.0,
            Self::Fp8 | Self::Mxfp8 => gpu.fp8_speedup,
            Self::Nvfp4 => gpu.fp4_speedup,
        }
    }
}

impl Matmul {
    pub fn new(rows: f64, columns: f64, depth: f64, precision: Precision) -> Self {
        let weight_bytes = precision.bytes();
        let result_bytes = weight_bytes.max(2.0);
        Self { rows, columns, depth, count: 1.0, precision, weight_bytes, result_bytes }
    }
}

/// The time of a kernel whose arithmetic and memory traffic overlap, though never wholly.
fn overlapped(arithmetic: f64, memory: f64) -> f64 {
    (arithmetic.powi(3) + memory.powi(3)).cbrt()
}

impl Kernels<'_> {
    fn memory_seconds(self, bytes: f64) -> f64 {
        bytes / (self.0.memory_rate * self.0.streaming_efficiency)
    }

    /// Kernels that only read and write, such as norms and the optimiser.
    pub fn streaming(self, bytes: f64, launches: f64) -> Cost {
        let seconds = self.memory_seconds(bytes) + launches * self.0.kernel_time;
        Cost { seconds, flops: 0.0, launches }
    }

    pub fn matmul(self, matmul: Matmul) -> Cost {
        let Matmul { rows, columns, depth, count, precision, weight_bytes, result_bytes } = matmul;
        let flops = 2.0 * rows * columns * depth * count;
        let rate = self.0.flops * self.0.matmul_efficiency * precision.speedup(self.0);
        let bytes = rows * depth * precision.bytes()
            + depth * columns * weight_bytes
            + rows * columns * result_bytes;
        let busy = overlapped(flops / rate, self.memory_seconds(bytes * count));
        Cost { seconds: self.0.kernel_time + busy, flops, launches: 1.0 }
    }

    pub fn attention(self, kernel: AttentionKernel, scores: Scores, is_backward: bool) -> Cost {
        let Scores { tokens, heads, key_width, value_width, attended, parts, .. } = scores;
        let gpu = self.0;
        let pass = usize::from(is_backward);
        let forward_flops = 2.0 * tokens * attended * heads * (key_width + value_width);
        let flops = forward_flops * [1.0, 2.0][pass];
        let efficiency = [gpu.attention_efficiency, gpu.attention_backward_efficiency][pass];
        let most = match kernel {
            AttentionKernel::Flash => f64::MAX,
            AttentionKernel::Flash2 => {
                FLASH_2_FLOPS_OF_A_MULTIPROCESSOR * f64::from(gpu.multiprocessors)
            }
            AttentionKernel::Unfused => return Cost { flops, ..self.unfused(scores, pass) },
        };
        let softmax = |head: f64| 1.0 + SOFTMAX_WIDTH / head.min(USUAL_HEAD);
        let rate = (gpu.flops * efficiency).min(most) * softmax(USUAL_HEAD) / softmax(key_width);
        // The backward pass works the scores out again.
        let seconds = forward_flops * [1.0, 2.5][pass] / rate;
        let bytes = parts * ATTENTION_PASSES[pass] * tokens * heads * key_width * 2.0;
        Cost { seconds, flops, launches: 0.0 } + self.streaming(bytes, parts * [1.0, 3.0][pass])
    }

    /// It works out the scores that the mask hides too.
    fn unfused(self, scores: Scores, pass: usize) -> Cost {
        let Scores { tokens, heads, key_width, sequence, .. } = scores;
        let product = Matmul::new(sequence, sequence, key_width, Precision::Bf16);
        let products = self.matmul(Matmul { count: heads * tokens / sequence, ..product });
        let bytes = UNFUSED_SCORE_BYTES[pass] * heads * tokens * sequence;
        products * [2.0, 4.0][pass] + self.streaming(bytes, 3.0)
    }

    /// Attention of one new token for each sequence, which reads all that it has cached.
    pub fn decoding_attention(self, flops: f64, cache_bytes: f64) -> Cost {
        let arithmetic = flops / (self.0.flops * self.0.attention_efficiency);
        let busy = overlapped(arithmetic, self.memory_seconds(cache_bytes));
        Cost { seconds: self.0.kernel_time + busy, flops, launches: 1.0 }
    }
}

impl Add for Cost {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self {
            seconds: self.seconds + other.seconds,
            flops: self.flops + other.flops,
            launches: self.launches + other.launches,
        }
    }
}

impl Mul<f64> for Cost {
    type Output = Self;

    fn mul(self, times: f64) -> Self {
        Self {
            seconds: self.seconds * times,
            flops: self.flops * times,
            launches: self.launches * times,
        }
    }
}

impl Sum for Cost {
    fn sum<I: Iterator<Item = Self>>(costs: I) -> Self {
        costs.fold(Self::default(), Self::add)
    }
}

#[cfg(test)]
mod tests {
    use ringwright_sim::catalogue::Catalogue;

    use super::*;

    /// The file is what `scripts/calibrate.py --points` has written on an H200.
    #[test]
    fn kernels_take_about_as_long_as_on_an_h200() {
        let kernels = Kernels(Catalogue::built_in().gpu("h200").unwrap());
        let error = |line: &str| {
            let (name, numbers) = line.split_once(',').unwrap();
            let numbers = Vec::from_iter(numbers.split(',').map(|each| each.parse().unwrap()));
            let [rows, columns, depth, time_us]: [f64; 4] = numbers.try_into().unwrap();
            let scores = Scores {
                tokens: rows,
                heads: 4096.0 / depth,
                key_width: depth,
                value_width: depth,
                attended: columns / 2.0,
                sequence: columns,
                parts: 1.0,
            };
            let cost = match name.parse() {
                Ok(precision) => kernels.matmul(Matmul::new(rows, columns, depth, precision)),
                Err(_) => kernels.attention(AttentionKernel::Flash, scores, name != "attention"),
            };
            (cost.seconds * 1e6 / time_us - 1.0).abs()
        };
        let points = include_str!("../../data/h200-kernels.csv");
        let mut errors = Vec::from_iter(points.lines().skip(1).map(error));
        errors.sort_by(f64::total_cmp);
        let median = errors[errors.len() / 2];
        println!("{} kernels: median error {median:.3}, worst {:?}", errors.len(), errors.last());
        assert!(median < 0.08 && errors[errors.len() * 9 / 10] < 0.3, "{errors:?}");
    }
}
