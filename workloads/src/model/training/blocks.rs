//! The kernels and calls of a layer's blocks, and of the embedding and the loss.

use ringwright_types::operation::Collective::{AllGather, AllReduce, AllToAll, ReduceScatter};
use ringwright_types::operation::DataType;

use super::layout::{ContextMethod, Dispatch, Role};
use super::work::{Exchange, Pass, Work, delay};
use super::{Recompute, Training};
use crate::model::kernels::{Cost, Matmul, Scores};
use crate::model::{Attention, FeedForward, Layer, Precision, Recurrence};

/// Kernels that only read and write: how often they pass over a tensor, and how many they are.
/// Each pair has the forward and the backward pass.
struct Traffic {
    passes: [f64; 2],
    launches: [f64; 2],
}

const fn traffic(passes: [f64; 2], launches: [f64; 2]) -> Traffic {
    Traffic { passes, launches }
}

/// Each of these has the unfused and the fused form.
const NORM_AND_RESIDUAL: [Traffic; 2] =
    [traffic([5.0, 12.0], [2.0, 4.5]), traffic([5.0, 7.0], [2.0, 3.0])];
const ROTARY: [Traffic; 2] = [traffic([10.0, 10.0], [6.0, 6.0]), traffic([2.0, 4.0], [2.0, 3.0])];
const GATED_ACTIVATION: [Traffic; 2] =
    [traffic([5.0, 9.0], [3.0, 5.0]), traffic([3.0, 5.0], [1.0, 1.0])];
const LOSS: [Traffic; 2] = [traffic([8.0, 11.0], [3.0, 4.0]), traffic([3.0, 2.0], [3.0, 1.0])];
const PLAIN_ACTIVATION: Traffic = traffic([2.0, 3.0], [1.0, 1.0]);
/// Sorting tokens by expert and back, which each kind of dispatch does in its own way.
const PERMUTATION: Traffic = traffic([5.6, 5.6], [25.0, 15.0]);
const DEEP_EP_PERMUTATION: Traffic = traffic([3.0, 3.0], [15.0, 10.0]);
/// The convolution, gates and scan of a recurrent layer. These are estimates.
const RECURRENCE: Traffic = traffic([6.0, 14.0], [6.0, 12.0]);
/// An expert's tokens are padded to a tile of twice this many.
const HALF_A_TILE: f64 = 64.0;

/// `count` weight matrices on one rank, each of which `tokens` pass.
#[derive(Clone, Copy)]
struct Linear {
    tokens: f64,
    inputs: f64,
    outputs: f64,
    count: f64,
    precision: Precision,
}

/// Two matmuls with something between them. Tensor-parallel ranks divide what lies between.
struct Block {
    linears: [Linear; 2],
    /// The share of each that recomputation by operation runs again.
    recomputed: [f64; 2],
    /// The norm and the residual. This and the next two have both passes.
    outer: [Cost; 2],
    pointwise: [Cost; 2],
    attention: [Vec<Work>; 2],
    /// The calls before the first matmul of a pass, and after its second.
    gather: Option<Exchange>,
    sum: Option<Exchange>,
    /// What takes tokens to their experts, and brings them back.
    dispatch: [Vec<Work>; 2],
}

/// In how many of `places` a token's `chosen` experts lie, on average.
fn distinct(places: u64, chosen: u64) -> f64 {
    places as f64 * (1.0 - (1.0 - 1.0 / places as f64).powf(chosen as f64))
}

impl Training {
    fn fusion(&self) -> usize {
        usize::from(self.framework.traits().fuses)
    }

    fn traffic(&self, traffic: &Traffic, elements: f64) -> [Cost; 2] {
        let bytes = elements * self.data_type.bytes() as f64;
        [0, 1].map(|pass| self.streaming(bytes * traffic.passes[pass], traffic.launches[pass]))
    }

    /// Narrow matmuls need each input scaled and cast, in both of its layouts.
    fn cast(&self, precision: Precision, elements: f64) -> Cost {
        match precision {
            Precision::Fp8 => self.streaming(4.0 * elements, 1.0),
            Precision::Mxfp8 => self.streaming(5.0 * elements, 2.0),
            Precision::Nvfp4 => self.streaming(6.0 * elements, 3.0),
            _ => Cost::default(),
        }
    }

    fn linear(&self, linear: Linear, pass: Pass) -> Cost {
        let Linear { tokens, inputs, outputs, count, precision } = linear;
        let padded = if count > 1.0 { tokens + HALF_A_TILE } else { tokens };
        let product = |matmul: Matmul| {
            let cost = self.kernels().matmul(Matmul { count, ..matmul });
            Cost { flops: cost.flops * tokens / padded, ..cost }
        };
        let cast = |width: f64| self.cast(precision, count * tokens * width);
        match pass {
            Pass::Forward => {
                cast(inputs) + product(Matmul::new(padded, outputs, inputs, precision))
            }
            Pass::InputGradient => {
                cast(outputs) + product(Matmul::new(padded, inputs, outputs, precision))
            }
            Pass::WeightGradient => {
                let mut matmul = Matmul::new(outputs, inputs, padded, precision);
                if self.framework.traits().accumulates_in_place {
                    matmul.result_bytes = 2.0 * self.gradient_type.bytes() as f64;
                }
                product(matmul)
            }
            Pass::Backward => {
                self.linear(linear, Pass::InputGradient) + self.linear(linear, Pass::WeightGradient)
            }
        }
    }

    /// The type in which the inputs of matmuls are sent.
    pub(super) fn input_type(&self) -> DataType {
        if self.precision.is_narrow() { DataType::U8 } else { self.data_type }
    }

    /// What precedes and what follows matmuls that `role` divides.
    fn around(&self, role: Role, elements: u64, gathered: DataType) -> [Option<Exchange>; 2] {
        let gather = self.exchange(role, AllGather, elements, gathered);
        let sum = if self.sequence_parallel { ReduceScatter } else { AllReduce };
        let sum = self.exchange(role, sum, elements, self.data_type);
        [gather.filter(|_| self.sequence_parallel), sum]
    }

    /// `widths` are the outputs of the first matmul and the inputs of the second, on all ranks together.
    fn block(&self, widths: [f64; 2], pointwise: [Cost; 2]) -> Block {
        let tokens = self.tokens() as f64;
        let hidden = self.model.hidden as f64;
        let [outputs, inputs] = widths.map(|width| width / self.layout.tp as f64);
        let first =
            Linear { tokens, inputs: hidden, outputs, count: 1.0, precision: self.precision };
        let elements = self.tokens() * self.model.hidden;
        let [gather, sum] = self.around(Role::Tensor, elements, self.input_type());
        let own_elements = elements as f64 / self.sequence_shards() as f64;
        Block {
            linears: [first, Linear { inputs, outputs: hidden, ..first }],
            recomputed: [0.5, 0.0],
            outer: self.traffic(&NORM_AND_RESIDUAL[self.fusion()], own_elements),
            pointwise,
            attention: Default::default(),
            gather,
            sum,
            dispatch: Default::default(),
        }
    }

    /// On one rank, of a tensor with this many for each token that tensor-parallel ranks divide.
    fn elements(&self, width: u64) -> u64 {
        (self.tokens() * width).div_ceil(self.layout.tp)
    }

    /// The scores, with the calls of context parallelism.
    fn scores(&self, attention: &Attention, is_backward: bool) -> Vec<Work> {
        let cp = self.layout.cp;
        let is_ring = self.layout.cp_method == ContextMethod::Ring;
        let heads = self.model.heads as f64;
        let scores = Scores {
            tokens: self.tokens() as f64,
            heads: heads / self.layout.tp as f64,
            key_width: attention.queries as f64 / heads,
            value_width: attention.values as f64 / heads,
            attended: attention.span.attended(self.sequence) as f64,
            sequence: self.sequence as f64,
            parts: if is_ring { cp as f64 } else { 1.0 },
        };
        let kernel = Work::Compute(self.kernels().attention(self.attention, scores, is_backward));
        let call = |collective, width| {
            self.exchange(Role::Context, collective, self.elements(width), self.data_type)
        };
        let keys = attention.keys_and_values();
        if is_ring {
            let gradients = call(ReduceScatter, cp * keys).filter(|_| is_backward);
            let calls = call(AllGather, cp * keys).into_iter().chain(gradients);
            return self.overlapped(calls, vec![kernel]);
        }
        let inputs = call(AllToAll, attention.queries + keys).map(Work::Call);
        let outputs = call(AllToAll, attention.values).map(Work::Call);
        inputs.into_iter().chain([kernel]).chain(outputs).collect()
    }

    fn attention_block(&self, attention: &Attention) -> Block {
        let projected = attention.parameters / self.model.hidden - attention.values;
        let rotated = self.elements(attention.queries + attention.keys) as f64;
        let rotary = self.traffic(&ROTARY[self.fusion()], rotated);
        Block {
            recomputed: [(attention.keys as f64 / projected as f64).min(1.0), 1.0],
            attention: [false, true].map(|is_backward| self.scores(attention, is_backward)),
            ..self.block([projected as f64, attention.values as f64], rotary)
        }
    }

    fn recurrent_block(&self, recurrence: &Recurrence) -> Block {
        let width = recurrence.parameters as f64 / self.model.hidden as f64;
        let [forward, backward] = self.traffic(&RECURRENCE, self.elements(recurrence.width) as f64);
        let flops = 4.0 * self.elements(recurrence.state) as f64;
        let scan = [Cost { flops, ..forward }, Cost { flops: 2.0 * flops, ..backward }];
        self.block([0.75 * width, 0.25 * width], scan)
    }

    fn activation(&self, block: &FeedForward, elements: f64) -> [Cost; 2] {
        let is_gated = block.matrices > 2;
        let kernels = if is_gated { &GATED_ACTIVATION[self.fusion()] } else { &PLAIN_ACTIVATION };
        self.traffic(kernels, elements)
    }

    /// With experts, this is the shared ones and the router.
    fn dense_block(&self, block: &FeedForward) -> Block {
        let matrices = block.matrices as f64;
        let width = block.dense_parameters as f64 / self.model.hidden as f64 / matrices;
        let activation = self.activation(block, self.elements(width as u64) as f64);
        let mut dense = self.block([(matrices - 1.0) * width, width], activation);
        dense.recomputed[0] = (matrices - 2.0) / (matrices - 1.0);
        if block.dense_width() == 0 {
            // Every rank has the whole router.
            dense.gather = None;
            dense.sum = None;
        }
        dense
    }

    /// The tokens that the busiest rank is sent, counting each once for each of its experts.
    pub(super) fn routed_tokens(&self, block: &FeedForward) -> f64 {
        let own = self.tokens().div_ceil(self.sequence_shards());
        let imbalance = self.expert_imbalance.min(self.layout.ep as f64);
        (own * block.experts.chosen) as f64 * imbalance
    }

    /// The calls that take tokens to their experts' ranks, or bring them back.
    fn dispatch_calls(&self, block: &FeedForward, data_type: DataType) -> Vec<Exchange> {
        let chosen = block.experts.chosen;
        let elements = self.routed_tokens(block) * block.experts.input_width as f64;
        let call = |role, copies: f64| {
            self.exchange(role, AllToAll, (elements * copies / chosen as f64) as u64, data_type)
        };
        if self.layout.expert_dispatch == Dispatch::AllToAll {
            return call(Role::Expert, chosen as f64).into_iter().collect();
        }
        let domains = self.division(Role::ExpertAcrossDomains).size;
        let across = call(Role::ExpertAcrossDomains, distinct(domains, chosen));
        let within = call(Role::ExpertWithinDomain, distinct(self.layout.ep, chosen));
        across.into_iter().chain(within).collect()
    }

    fn expert_block(&self, block: &FeedForward) -> Block {
        let experts = block.experts;
        let is_deep_ep = self.layout.expert_dispatch == Dispatch::DeepEp;
        let sent = self.routed_tokens(block);
        let gathered = sent * if self.sequence_parallel { self.layout.etp as f64 } else { 1.0 };
        let count = (experts.count / self.layout.ep).max(1) as f64;
        let outer_width = experts.input_width as f64;
        let width = block.expert_width() as f64 / self.layout.etp as f64;
        let first = Linear {
            tokens: gathered / count,
            inputs: outer_width,
            outputs: (block.matrices - 1) as f64 * width,
            count,
            precision: self.precision,
        };
        let elements = (gathered * outer_width) as u64;
        let [gather, sum] = self.around(Role::ExpertTensor, elements, self.data_type);
        let permutation = if is_deep_ep { &DEEP_EP_PERMUTATION } else { &PERMUTATION };
        let idle = delay(self.framework.traits().routing_seconds);
        let dispatch = |data_type| {
            let mut calls = self.dispatch_calls(block, data_type);
            // DeepEP passes tokens on while others still cross the network.
            let last = calls.pop().map(Work::Call).into_iter().collect();
            if calls.is_empty() { last } else { vec![Work::Overlapped(calls, last)] }
        };
        let outward = if is_deep_ep { self.input_type() } else { self.data_type };
        Block {
            linears: [first, Linear { inputs: width, outputs: outer_width, ..first }],
            recomputed: [1.0, 0.0],
            outer: self.traffic(permutation, sent * outer_width).map(|cost| cost + idle),
            pointwise: self.activation(block, gathered * width),
            attention: Default::default(),
            gather,
            sum,
            dispatch: [outward, self.data_type].map(dispatch),
        }
    }

    fn blocks(&self, layer: &Layer) -> Vec<Block> {
        let blocks = [
            layer.attention.map(|attention| self.attention_block(&attention)),
            layer.recurrence.map(|recurrence| self.recurrent_block(&recurrence)),
            layer.feed_forward.map(|block| self.dense_block(&block)),
            layer
                .feed_forward
                .filter(|block| block.experts.count > 0)
                .map(|block| self.expert_block(&block)),
        ];
        blocks.into_iter().flatten().collect()
    }

    /// `matmuls` are in the order of the pass.
    fn block_work(&self, block: &Block, direction: usize, matmuls: [Cost; 2]) -> Vec<Work> {
        let [first, second] = matmuls.map(|cost| vec![Work::Compute(cost)]);
        // The sizes of experts' calls are not known in advance, so they are never overlapped.
        let overlaps = self.tp_overlap && block.gather.is_none_or(|call| call.role == Role::Tensor);
        let [first, second] = if overlaps {
            [self.overlapped(block.gather, first), self.overlapped(block.sum, second)]
        } else {
            let [gather, sum] = [block.gather, block.sum].map(|call| call.map(Work::Call));
            [gather.into_iter().chain(first).collect(), second.into_iter().chain(sum).collect()]
        };
        let parts = [
            vec![Work::Compute(block.outer[direction])],
            block.dispatch[0].clone(),
            first,
            vec![Work::Compute(block.pointwise[direction])],
            block.attention[direction].clone(),
            second,
            block.dispatch[1].clone(),
        ];
        parts.concat()
    }

    /// What a backward pass first works out again.
    fn recomputation(&self, mut blocks: Vec<Block>, recompute: Recompute) -> Vec<Work> {
        let last = blocks.len().saturating_sub(1);
        let of_block = |(index, block): (usize, &mut Block)| {
            let mut matmuls = block.linears.map(|linear| self.linear(linear, Pass::Forward));
            match recompute {
                Recompute::None | Recompute::Layers(_) => return Vec::new(),
                Recompute::Selective => {
                    return vec![Work::Compute(block.outer[0] * 0.4 + block.pointwise[0])];
                }
                Recompute::Attention => return block.attention[0].clone(),
                Recompute::ByOperation => {
                    matmuls = [0, 1].map(|each| matmuls[each] * block.recomputed[each]);
                    block.attention[0].clear();
                    block.sum = None;
                }
                Recompute::Full if index == last && self.framework.traits().recomputes_lazily => {
                    matmuls[1] = Cost::default();
                    block.sum = None;
                }
                Recompute::Full => {}
            }
            self.block_work(block, 0, matmuls)
        };
        blocks.iter_mut().enumerate().flat_map(of_block).collect()
    }

    /// `recompute` is this layer's own, and so never a number of layers.
    pub(super) fn layer_work(&self, layer: &Layer, pass: Pass, recompute: Recompute) -> Vec<Work> {
        let blocks = self.blocks(layer);
        let matmuls = |block: &Block| block.linears.map(|linear| self.linear(linear, pass));
        let mut work: Vec<_> = match pass {
            Pass::Forward => {
                blocks.iter().flat_map(|block| self.block_work(block, 0, matmuls(block))).collect()
            }
            Pass::WeightGradient => blocks.iter().flat_map(matmuls).map(Work::Compute).collect(),
            Pass::Backward | Pass::InputGradient => {
                let of_block = |block: &Block| {
                    let [first, second] = matmuls(block);
                    self.block_work(block, 1, [second, first])
                };
                let own = blocks.iter().rev().flat_map(of_block).collect();
                [self.recomputation(blocks, recompute), own].concat()
            }
        };
        // PyTorch chooses the operations to keep in Python, which sees each of them.
        let host_factor = if recompute == Recompute::ByOperation { 1.6 } else { 1.0 };
        work.push(self.wait_for_host(&work, host_factor));
        work
    }

    pub(super) fn embedding_work(&self, pass: Pass) -> Vec<Work> {
        let elements = self.tokens() * self.model.hidden;
        let [gather, sum] = self.around(Role::Tensor, elements, self.data_type);
        // The table's gradient is dense, and is first filled with zeros.
        let table = self.model.embedding() / self.layout.tp * pass.direction() as u64;
        let bytes = (2 * elements + table) * self.data_type.bytes();
        let lookup = Work::Compute(self.streaming(bytes as f64, 2.0));
        match pass {
            Pass::Forward => [lookup].into_iter().chain(sum.map(Work::Call)).collect(),
            Pass::WeightGradient => Vec::new(),
            _ => gather.map(Work::Call).into_iter().chain([lookup]).collect(),
        }
    }

    /// The output layer, which is never narrow, and the loss.
    pub(super) fn loss_work(&self, pass: Pass, is_fused: bool) -> Vec<Work> {
        let elements = self.tokens() * self.model.hidden;
        let [gather, sum] = self.around(Role::Tensor, elements, self.data_type);
        let output = Linear {
            tokens: self.tokens() as f64,
            inputs: self.model.hidden as f64,
            outputs: self.model.vocabulary as f64 / self.layout.tp as f64,
            count: 1.0,
            precision: if self.precision.is_narrow() { Precision::Bf16 } else { self.precision },
        };
        let matmul = Work::Compute(self.linear(output, pass));
        let loss = self.traffic(&LOSS[usize::from(is_fused)], output.tokens * output.outputs);
        let loss = Work::Compute(loss[pass.direction()]);
        match pass {
            Pass::Forward => gather.map(Work::Call).into_iter().chain([matmul, loss]).collect(),
            Pass::WeightGradient => vec![matmul],
            _ => [loss, matmul].into_iter().chain(sum.map(Work::Call)).collect(),
        }
    }
}
