//! Conversions between f32 and the narrow floats, free of branches so that loops vectorise.

/// A binary format narrower than f32, with a sign bit, subnormals and NaN.
#[derive(Clone, Copy)]
pub struct Narrow {
    exponent_bits: u32,
    mantissa_bits: u32,
    /// The code of the largest finite value. Codes above it are infinity, if any, then NaN.
    largest: u32,
    has_infinity: bool,
    saturates: bool,
}

pub const F16: Narrow = Narrow {
    exponent_bits: 5,
    mantissa_bits: 10,
    largest: 0x7bff,
    has_infinity: true,
    saturates: false,
};
pub const E5M2: Narrow = Narrow {
    exponent_bits: 5,
    mantissa_bits: 2,
    largest: 0x7b,
    has_infinity: true,
    saturates: true,
};
pub const E4M3: Narrow = Narrow {
    exponent_bits: 4,
    mantissa_bits: 3,
    largest: 0x7e,
    has_infinity: false,
    saturates: true,
};

const INFINITY: u32 = 0x7f80_0000;
const MAGNITUDE: u32 = 0x7fff_ffff;

impl Narrow {
    const fn sign_bit(self) -> u32 {
        self.exponent_bits + self.mantissa_bits
    }

    /// What f32's exponent bias exceeds this format's by, in f32's exponent field.
    const fn rebias(self) -> u32 {
        (128 - (1 << (self.exponent_bits - 1))) << 23
    }

    /// The f32 whose last place is worth this format's smallest subnormal.
    const fn subnormal_anchor(self) -> f32 {
        f32::from_bits(self.rebias() + ((24 - self.mantissa_bits) << 23))
    }

    #[inline(always)]
    pub fn widen(self, code: u32) -> f32 {
        let magnitude = code & ((1 << self.sign_bit()) - 1);
        let anchor = self.subnormal_anchor();
        let subnormal = (f32::from_bits(anchor.to_bits() + magnitude) - anchor).to_bits();
        let normal = (magnitude << (23 - self.mantissa_bits)) + self.rebias();
        let finite = if magnitude >> self.mantissa_bits == 0 { subnormal } else { normal };
        let infinite = self.has_infinity && magnitude == self.largest + 1;
        let special = if infinite { INFINITY } else { MAGNITUDE };
        let bits = if magnitude > self.largest { special } else { finite };
        f32::from_bits(bits | (code >> self.sign_bit()) << 31)
    }

    /// Rounds to nearest, ties to even. Every NaN becomes the one with all magnitude bits set.
    #[inline(always)]
    pub fn narrow(self, value: f32) -> u32 {
        let magnitude = value.to_bits() & MAGNITUDE;
        let dropped = 23 - self.mantissa_bits;
        let anchor = self.subnormal_anchor();
        let subnormal = (f32::from_bits(magnitude) + anchor).to_bits() - anchor.to_bits();
        let half = (1 << (dropped - 1)) - 1 + (magnitude >> dropped & 1);
        let normal = (magnitude + half).wrapping_sub(self.rebias()) >> dropped;
        let code = if magnitude < self.rebias() + (1 << 23) { subnormal } else { normal };
        let overflows = self.has_infinity && (!self.saturates || magnitude == INFINITY);
        let code = code.min(self.largest + u32::from(overflows));
        let signed = code | (value.to_bits() >> 31) << self.sign_bit();
        if magnitude > INFINITY { (1 << self.sign_bit()) - 1 } else { signed }
    }
}

#[inline(always)]
pub fn widen_bf16(code: u16) -> f32 {
    f32::from_bits(u32::from(code) << 16)
}

#[inline(always)]
pub fn narrow_bf16(value: f32) -> u16 {
    let bits = value.to_bits();
    let rounded = bits.wrapping_add(0x7fff + (bits >> 16 & 1)) >> 16;
    if value.is_nan() { 0x7fff } else { rounded as u16 }
}

#[cfg(test)]
mod tests {
    use half::{bf16, f16};

    use super::*;

    #[test]
    fn halves_agree_with_the_half_crate() {
        for code in 0..=u16::MAX {
            let ours = F16.widen(code.into());
            let theirs = f16::from_bits(code).to_f32();
            assert!(ours.to_bits() == theirs.to_bits() || ours.is_nan() && theirs.is_nan());
        }
        let ties = (0..1 << 20).map(|high: u32| high << 12);
        for bits in ties.flat_map(|bits| [bits.wrapping_sub(1), bits, bits + 1]) {
            let value = f32::from_bits(bits);
            let want = if value.is_nan() {
                (0x7fff, 0x7fff)
            } else {
                (f16::from_f32(value).to_bits(), bf16::from_f32(value).to_bits())
            };
            assert_eq!((F16.narrow(value) as u16, narrow_bf16(value)), want, "{value}");
        }
    }

    #[test]
    fn fp8_saturates_and_keeps_its_special_values() {
        assert_eq!((E4M3.widen(0x7e), E4M3.widen(1)), (448.0, 1.0 / 512.0));
        assert_eq!((E5M2.widen(0x7b), E5M2.widen(0xfc)), (57344.0, f32::NEG_INFINITY));
        assert_eq!([1e9, f32::NEG_INFINITY, -f32::NAN].map(|x| E4M3.narrow(x)), [0x7e, 0xfe, 0x7f]);
        assert_eq!([1e9, f32::NEG_INFINITY, -f32::NAN].map(|x| E5M2.narrow(x)), [0x7b, 0xfc, 0x7f]);
        for format in [E4M3, E5M2] {
            for code in (0..256).filter(|&code| !format.widen(code).is_nan()) {
                assert_eq!(format.narrow(format.widen(code)), code);
            }
        }
    }
}
