//! What collectives should compute, worked out with none of the engine's code.

use rand::{RngExt, SeedableRng};
use rand_pcg::Pcg64Mcg;
use ringwright_runtime::{Element, F8E4M3, F8E5M2, Op, bf16, f16};

pub trait Sample: Element + std::fmt::Debug + Send + Sync {
    fn random(rng: &mut Pcg64Mcg) -> Self;
    /// The nearest element.
    fn of(value: f64) -> Self;
    /// The fold of `inputs` in rank order, rounded once. `factors` are those of a `PreMulSum`.
    fn fold(op: Op<Self>, inputs: &[Self], factors: &[Self]) -> Self;
    /// Whether `self` is what some other order of rounding could give.
    fn is_near(self, folded: Self, op: Op<Self>, inputs: &[Self]) -> bool;
}

pub fn same_bits<T: Element>(a: &[T], b: &[T]) -> bool {
    bytemuck::cast_slice::<T, u8>(a) == bytemuck::cast_slice::<T, u8>(b)
}

pub fn random<T: Sample>(seed: u64, rank: u32, len: usize) -> Vec<T> {
    let mut rng = Pcg64Mcg::seed_from_u64(seed << 8 | u64::from(rank));
    (0..len).map(|_| T::random(&mut rng)).collect()
}

macro_rules! integers {
    ($($type:ty),+) => {$(
        impl Sample for $type {
            fn random(rng: &mut Pcg64Mcg) -> Self {
                // Odd, or most products would be 0.
                rng.random::<$type>() | 1
            }

            fn of(value: f64) -> Self {
                value as Self
            }

            fn fold(op: Op<Self>, inputs: &[Self], factors: &[Self]) -> Self {
                let wide = inputs.iter().map(|&input| i128::from(input));
                let sum = wide.clone().sum::<i128>() as Self;
                match op {
                    Op::Sum => sum,
                    Op::Avg => (i128::from(sum) / inputs.len() as i128) as Self,
                    Op::Prod => wide.fold(1, i128::wrapping_mul) as Self,
                    Op::Min => wide.min().unwrap() as Self,
                    Op::Max => wide.max().unwrap() as Self,
                    _ => wide.zip(factors).map(|(x, &factor)| x * i128::from(factor)).sum::<i128>() as Self,
                }
            }

            fn is_near(self, folded: Self, _: Op<Self>, _: &[Self]) -> bool {
                self == folded
            }
        }
    )+};
}
integers!(i8, u8, i32, u32, i64, u64);

/// The value of an 8-bit float, from its definition.
fn fp8_value(code: u8, mantissa_bits: u8) -> f32 {
    let magnitude = code & 0x7f;
    let steps = 1u8 << mantissa_bits;
    let exponent = i32::from(magnitude / steps);
    let fraction = f32::from(magnitude % steps) / f32::from(steps);
    let bias = (1 << (6 - mantissa_bits)) - 1;
    let value = match (mantissa_bits, magnitude) {
        (2, 0x7c) => f32::INFINITY,
        (2, 0x7d..) | (_, 0x7f) => f32::NAN,
        _ if exponent == 0 => fraction * 2f32.powi(1 - bias),
        _ => (1.0 + fraction) * 2f32.powi(exponent - bias),
    };
    if code < 0x80 { value } else { -value }
}

/// The nearest finite code, the even one of two; an infinity only for an infinity.
fn fp8_code(value: f32, mantissa_bits: u8) -> u8 {
    const CODES: [u8; 0x7f] = {
        let mut codes = [0; 0x7f];
        let mut code = 0;
        while code < 0x7f {
            codes[code as usize] = code;
            code += 1;
        }
        codes
    };
    let finite = &CODES[..if mantissa_bits == 2 { 0x7c } else { 0x7f }];
    let above = finite
        .partition_point(|&code| fp8_value(code, mantissa_bits) < value.abs())
        .min(finite.len() - 1) as u8;
    let distance =
        |code: u8| ((fp8_value(code, mantissa_bits) - value.abs().min(1e6)).abs(), code % 2);
    let nearest =
        if distance(above.saturating_sub(1)) < distance(above) { above - 1 } else { above };
    let code = if value.is_infinite() && mantissa_bits == 2 { 0x7c } else { nearest };
    if value.is_nan() { 0x7f } else { code | u8::from(value.is_sign_negative()) << 7 }
}

macro_rules! floats {
    ($($type:ty: $wide:ty, $epsilon:expr, $tiny:expr, $widen:expr, $narrow:expr;)+) => {$(
        impl Sample for $type {
            fn random(rng: &mut Pcg64Mcg) -> Self {
                Self::of(rng.random_range(0.7..1.4) * if rng.random() { 1.0 } else { -1.0 })
            }

            fn of(value: f64) -> Self {
                if value.is_nan() {
                    return bytemuck::pod_read_unaligned(&(u64::MAX >> 1).to_le_bytes()[8 - size_of::<Self>()..]);
                }
                $narrow(value as $wide)
            }

            fn fold(op: Op<Self>, inputs: &[Self], factors: &[Self]) -> Self {
                let scaled = |(rank, &input): (usize, &Self)| match op {
                    Op::PreMulSum(_) => $widen($narrow($widen(input) * $widen(factors[rank]))),
                    _ => $widen(input),
                };
                let combine = |a: $wide, b: $wide| match op {
                    _ if a.is_nan() || b.is_nan() => <$wide>::NAN,
                    Op::Prod => a * b,
                    Op::Min => std::cmp::min_by(a, b, <$wide>::total_cmp),
                    Op::Max => std::cmp::max_by(a, b, <$wide>::total_cmp),
                    _ => a + b,
                };
                let total = inputs.iter().enumerate().map(scaled).reduce(combine).unwrap();
                Self::of(f64::from(if matches!(op, Op::Avg) { total / inputs.len() as $wide } else { total }))
            }

            fn is_near(self, folded: Self, op: Op<Self>, inputs: &[Self]) -> bool {
                let [got, want] = [self, folded].map(|x| f64::from($widen(x)));
                let ranks = inputs.len() as f64;
                // Each of the roundings is off by at most half an epsilon of the largest partial result.
                let allowed = match op {
                    Op::Min | Op::Max => 0.0,
                    Op::Prod => want.abs() * (ranks * ($epsilon + f64::from(<$wide>::EPSILON)) / 2.0).exp_m1() + ranks * $tiny,
                    Op::Avg => 1.5 * ranks * $epsilon / 2.0 + ranks * $tiny,
                    Op::Sum => 1.5 * ranks * ranks * $epsilon / 2.0,
                    _ => 4.5 * ranks * ranks * $epsilon / 2.0,
                };
                (got - want).abs() <= allowed
            }
        }
    )+};
}
floats! {
    f64: f64, f64::EPSILON, 0.0, |x: f64| x, |x| x;
    f32: f32, f64::from(f32::EPSILON), 0.0, |x: f32| x, |x| x;
    f16: f32, 2f64.powi(-10), 0.0, f16::to_f32, f16::from_f32;
    bf16: f32, 2f64.powi(-7), 0.0, bf16::to_f32, bf16::from_f32;
    F8E4M3: f32, 0.125f64, 2f64.powi(-10), |x: F8E4M3| fp8_value(x.0, 3), |x| F8E4M3(fp8_code(x, 3));
    F8E5M2: f32, 0.25f64, 0.0, |x: F8E5M2| fp8_value(x.0, 2), |x| F8E5M2(fp8_code(x, 2));
}
