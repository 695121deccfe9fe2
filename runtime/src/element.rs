//! The types that buffers hold.

use bytemuck::{Pod, Zeroable};
use ringwright_types::operation::DataType;

/// The bits of an 8-bit float with 4 exponent bits. It has no infinity, and saturates at ±448.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(transparent)]
pub struct F8E4M3(pub u8);

/// The bits of an 8-bit float with 5 exponent bits. Finite results saturate at ±57,344.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(transparent)]
pub struct F8E5M2(pub u8);

pub(crate) mod sealed {
    pub trait Typed {
        const TYPE: super::DataType;
    }
}

/// A type that collectives can carry and reduce.
pub trait Element: Pod + sealed::Typed {}

macro_rules! elements {
    ($($type:ty = $name:ident),+) => {$(
        impl sealed::Typed for $type {
            const TYPE: DataType = DataType::$name;
        }
        impl Element for $type {}
    )+};
}

elements!(i8 = I8, u8 = U8, i32 = I32, u32 = U32, i64 = I64, u64 = U64, f32 = F32, f64 = F64);
elements!(half::f16 = F16, half::bf16 = Bf16, F8E4M3 = F8E4M3, F8E5M2 = F8E5M2);
