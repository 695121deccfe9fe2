//! Each element type's accumulator, and the operations on accumulators.

use super::float;
use super::float::{E4M3, E5M2, F16};

pub trait Number: Copy + Default {
    fn add(self, other: Self) -> Self;
    fn multiply(self, other: Self) -> Self;
    fn least(self, other: Self) -> Self;
    fn greatest(self, other: Self) -> Self;
    fn divide(self, divisor: f64) -> Self;
    /// The value whose bit pattern is the low end of `bits`.
    fn from_low_bits(bits: u64) -> Self;
    fn to_low_bits(self) -> u64;
    fn from_f64(value: f64) -> Self;
}

macro_rules! integers {
    ($($type:ty as $wide:ty),+) => {$(
        impl Number for $type {
            #[inline(always)]
            fn add(self, other: Self) -> Self { self.wrapping_add(other) }
            #[inline(always)]
            fn multiply(self, other: Self) -> Self { self.wrapping_mul(other) }
            #[inline(always)]
            fn least(self, other: Self) -> Self { self.min(other) }
            #[inline(always)]
            fn greatest(self, other: Self) -> Self { self.max(other) }
            #[inline(always)]
            fn divide(self, divisor: f64) -> Self { (self as $wide / divisor as $wide) as Self }
            fn from_low_bits(bits: u64) -> Self { bits as Self }
            fn to_low_bits(self) -> u64 { self as u64 }
            fn from_f64(value: f64) -> Self { value as Self }
        }
    )+};
}
integers!(i8 as i32, u8 as u32, i32 as i32, u32 as u32, i64 as i64, u64 as u64);

macro_rules! floats {
    ($($type:ty as $bits:ty),+) => {$(
        impl Number for $type {
            #[inline(always)]
            fn add(self, other: Self) -> Self { self + other }
            #[inline(always)]
            fn multiply(self, other: Self) -> Self { self * other }
            /// NaN wins, and -0 is less than +0, so the order of the operands never shows.
            #[inline(always)]
            fn least(self, other: Self) -> Self {
                let tie = Self::from_bits(self.to_bits() | other.to_bits());
                let unequal = if self < other || self.is_nan() { self } else { other };
                if self == other { tie } else { unequal }
            }
            #[inline(always)]
            fn greatest(self, other: Self) -> Self { -(-self).least(-other) }
            #[inline(always)]
            fn divide(self, divisor: f64) -> Self { self / divisor as Self }
            fn from_low_bits(bits: u64) -> Self { Self::from_bits(bits as $bits) }
            fn to_low_bits(self) -> u64 { self.to_bits().into() }
            fn from_f64(value: f64) -> Self { value as Self }
        }
    )+};
}
floats!(f32 as u32, f64 as u64);

/// A stored format of `BYTES` bytes.
pub trait Format<const BYTES: usize> {
    type Accumulator: Number;
    fn load(bytes: [u8; BYTES]) -> Self::Accumulator;
    fn store(value: Self::Accumulator) -> [u8; BYTES];
}

macro_rules! formats {
    ($($name:ident: $stored:ty as $wide:ty, $load:expr, $store:expr;)+) => {$(
        pub struct $name;

        impl Format<{ size_of::<$stored>() }> for $name {
            type Accumulator = $wide;
            #[inline(always)]
            fn load(bytes: [u8; size_of::<$stored>()]) -> $wide {
                $load(<$stored>::from_le_bytes(bytes))
            }
            #[inline(always)]
            fn store(value: $wide) -> [u8; size_of::<$stored>()] {
                <$stored>::to_le_bytes($store(value))
            }
        }
    )+};
}

use std::convert::identity;
formats! {
    I8: i8 as i8, identity, identity;
    U8: u8 as u8, identity, identity;
    I32: i32 as i32, identity, identity;
    U32: u32 as u32, identity, identity;
    I64: i64 as i64, identity, identity;
    U64: u64 as u64, identity, identity;
    Half: u16 as f32, |x: u16| F16.widen(x.into()), |x| F16.narrow(x) as u16;
    Bf16: u16 as f32, float::widen_bf16, float::narrow_bf16;
    F32: u32 as f32, f32::from_bits, |x: f32| if x.is_nan() { u32::MAX >> 1 } else { x.to_bits() };
    F64: u64 as f64, f64::from_bits, |x: f64| if x.is_nan() { u64::MAX >> 1 } else { x.to_bits() };
    F8E4M3: u8 as f32, |x: u8| E4M3.widen(x.into()), |x| E4M3.narrow(x) as u8;
    F8E5M2: u8 as f32, |x: u8| E5M2.widen(x.into()), |x| E5M2.narrow(x) as u8;
}
