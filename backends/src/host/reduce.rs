//! Reduce-copies on the host, with the widest vector instructions that it has.
use std::ops::Range;

use ringwright_engine::arithmetic::{Operands, ReduceCopyArgs};

use crate::raw::{self, Addresses};

/// Up to this many bytes, setting up a vectorised loop costs more than it saves.
const FEW_BYTES: u64 = 128;

/// Addresses for which the caller of [`Vectors::perform`] has vouched.
struct LiveOperands<'a>(&'a Addresses);

impl Operands for LiveOperands<'_> {
    #[inline(always)]
    fn source(&self, index: usize, bytes: Range<usize>) -> &[u8] {
        // SAFETY: the source is live, and the borrow of `self` ends before `store` can write it.
        unsafe { raw::bytes(self.0.sources[index] + bytes.start as u64, bytes.len() as u64) }
    }

    #[inline(always)]
    fn store(&mut self, offset: usize, data: &[u8]) {
        for &destination in &self.0.destinations {
            // SAFETY: the destination is live, and only this reduce-copy uses it.
            unsafe { raw::write(destination + offset as u64, data) };
        }
    }
}

/// The instruction sets that reductions are compiled for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Vectors {
    Portable,
    #[cfg(target_arch = "x86_64")]
    Avx2,
    #[cfg(target_arch = "x86_64")]
    Avx512,
}

impl Vectors {
    /// Those that this processor has, narrowest first.
    pub fn available() -> Vec<Self> {
        let mut available = vec![Self::Portable];
        #[cfg(target_arch = "x86_64")]
        {
            use std::arch::is_x86_feature_detected as has;
            if has!("avx2") {
                available.push(Self::Avx2);
            }
            if has!("avx512bw") && has!("avx512dq") && has!("avx512vl") {
                available.push(Self::Avx512);
            }
        }
        available
    }

    /// # Safety
    /// `self` is one of [`Self::available`]. Each address starts `args.bytes` of live memory that nothing
    /// else writes meanwhile.
    pub unsafe fn perform(self, args: &ReduceCopyArgs, addresses: &Addresses) {
        let operands = &mut LiveOperands(addresses);
        match self {
            _ if args.is_copy() => {
                for &to in &addresses.destinations {
                    // SAFETY: as the caller promises.
                    unsafe { raw::copy(addresses.sources[0], to, args.bytes) };
                }
            }
            _ if args.bytes <= FEW_BYTES => args.apply_to_few(operands),
            Self::Portable => args.apply(operands),
            // SAFETY: the processor has these features, or `available` would not have listed them.
            #[cfg(target_arch = "x86_64")]
            Self::Avx2 => unsafe { apply_avx2(args, operands) },
            // SAFETY: as above.
            #[cfg(target_arch = "x86_64")]
            Self::Avx512 => unsafe { apply_avx512(args, operands) },
        }
    }
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx2")]
fn apply_avx2(args: &ReduceCopyArgs, operands: &mut LiveOperands) {
    args.apply(operands);
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx512bw,avx512dq,avx512vl")]
fn apply_avx512(args: &ReduceCopyArgs, operands: &mut LiveOperands) {
    args.apply(operands);
}

#[cfg(test)]
mod tests {
    use ringwright_engine::arithmetic::Reduction;
    use ringwright_types::Address;
    use ringwright_types::operation::{Collective, DataType, Operation, ReduceOp};

    use super::*;

    #[test]
    fn every_instruction_set_gives_the_portable_bits() {
        let noise = |seed: u64| {
            (0..4104u64).map(move |i| ((i + seed).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 40) as u8)
        };
        let sources: Vec<Vec<u8>> = (0..3).map(|source| noise(source << 20).collect()).collect();
        let address = |bytes: &[u8]| bytes.as_ptr().expose_provenance() as Address;
        for (&data_type, &op) in
            DataType::ALL.iter().flat_map(|t| ReduceOp::ALL.iter().map(move |op| (t, op)))
        {
            let reduction = Reduction::new(
                &Operation::new(Collective::AllReduce, 0, data_type).with_op(op),
                3,
                true,
            );
            let args = ReduceCopyArgs {
                reduction,
                bytes: 4104,
                sources: 3,
                own_input: Some(1),
                is_last_reduction: true,
            };
            for vectors in Vectors::available() {
                let mut result = vec![0u8; 4104];
                let destinations = vec![result.as_mut_ptr().expose_provenance() as Address];
                let sources_at = sources.iter().map(|source| address(source)).collect();
                // SAFETY: the addresses are those of live vectors of this length.
                unsafe { vectors.perform(&args, &Addresses { sources: sources_at, destinations }) };
                assert!(result == args.evaluate(sources.clone()), "{data_type} {op} {vectors:?}");
            }
        }
    }
}
