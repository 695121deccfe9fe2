//! Test data whose reduction is exact in any order, so that results can be compared bit for bit.

use ringwright_engine::arithmetic::{Factor, ReduceCopyArgs, Reduction, element_bits};
use ringwright_types::Rank;
use ringwright_types::operation::{Collective, Operation, ReduceOp};

/// Elements after which the data repeats. A prime, so that no chunk size is a multiple.
const PERIOD: u64 = 1021;
const FACTOR: f64 = 2.0;

fn mix(a: u64, b: u64) -> u64 {
    let product = (a << 32 | b).wrapping_add(1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    (product ^ product >> 31).wrapping_mul(0xbf58_476d_1ce4_e5b9) >> 8
}

pub fn factor(operation: &Operation) -> Factor {
    Factor::Bits(element_bits(operation.data_type, FACTOR))
}

/// One period of a rank's input.
pub fn input(operation: &Operation, rank: Rank, ranks: u32) -> Vec<u8> {
    let bytes = operation.data_type.bytes() as usize;
    let element = |index: u64| {
        let noise = mix(rank.into(), index);
        if !operation.collective.reduces() {
            return noise;
        }
        // A narrow type, or a product, stays exact only if few ranks contribute to an element.
        let is_dense = bytes >= 4 && operation.op != ReduceOp::Prod;
        let contributes =
            [1, 2].iter().any(|&pick| mix(index, pick) % u64::from(ranks) == u64::from(rank));
        let value = match operation.op {
            _ if is_dense => 1 + noise % 13,
            ReduceOp::Prod => {
                if contributes {
                    1 + noise % 2
                } else {
                    1
                }
            }
            _ if contributes => 1 + noise % 4,
            ReduceOp::Min => 8,
            _ => 0,
        };
        element_bits(operation.data_type, value as f64)
    };
    (0..PERIOD).flat_map(|index| element(index).to_le_bytes().into_iter().take(bytes)).collect()
}

/// One period of what block `block` of an output is cut from. `sender` is for a receive.
pub fn result(operation: &Operation, block: u32, sender: Option<Rank>, ranks: u32) -> Vec<u8> {
    if !operation.collective.reduces() {
        let origin = match operation.collective {
            Collective::Broadcast | Collective::Scatter => operation.root,
            _ => sender.unwrap_or(block),
        };
        return input(operation, origin, ranks);
    }
    let reduction = Reduction::new(operation, ranks, false);
    let bytes = PERIOD * operation.data_type.bytes();
    let args = ReduceCopyArgs {
        reduction,
        bytes,
        sources: ranks as usize,
        own_input: None,
        is_last_reduction: true,
    };
    let contribution = |rank| {
        let own = input(operation, rank, ranks);
        let reduction = reduction.premultiplied(factor(operation));
        let own_input = (operation.op == ReduceOp::PreMulSum).then_some(0);
        ReduceCopyArgs { reduction, sources: 1, own_input, is_last_reduction: false, ..args }
            .evaluate(vec![own])
    };
    args.evaluate((0..ranks).map(contribution).collect())
}
