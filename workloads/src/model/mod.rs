//! Language models, and the steps with which they are trained and served.

pub mod inference;
mod kernels;
mod links;
mod script;
pub mod training;

use std::ops::Range;

pub use kernels::{AttentionKernel, Precision};
pub use links::Links;
pub use script::Script;

/// Defines the values of a key, each with its spelling in files and reports.
macro_rules! words {
    ($(#[$doc:meta])* $name:ident, $what:literal {
        $($(#[$value_doc:meta])* $value:ident = $word:literal,)+
    }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize)]
        #[derive(strum::Display, strum::EnumMessage, strum::VariantArray, strum::VariantNames)]
        pub enum $name {
            $($(#[$value_doc])* #[strum(to_string = $word)] #[serde(rename = $word)] $value,)+
        }

        ringwright_types::impl_names!($name, $what);
    };
}
use words;

/// The shape of a decoder. Biases are left out.
#[derive(Clone, Debug, PartialEq)]
pub struct Model {
    pub hidden: u64,
    pub heads: u64,
    pub vocabulary: u64,
    /// The rows of a learned position embedding, or 0.
    pub positions: u64,
    pub ties_embeddings: bool,
    pub layers: Vec<Layer>,
    /// How the published weights are stored, if in fewer bits than the activations.
    pub quantisation: Option<Quantisation>,
    /// What its config has that this shape leaves out.
    pub warnings: Vec<String>,
}

/// A layer mixes tokens, by attention or recurrence, and then transforms each token by itself.
/// Hybrid models have layers that do only one of the two.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Layer {
    pub attention: Option<Attention>,
    pub recurrence: Option<Recurrence>,
    pub feed_forward: Option<FeedForward>,
    pub norm_parameters: u64,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Attention {
    pub parameters: u64,
    /// This and the next two are widths of all heads together.
    pub queries: u64,
    pub keys: u64,
    /// As the output projection takes them.
    pub values: u64,
    /// The elements that a token leaves in the KV cache.
    pub cache_width: u64,
    /// Among how many ranks at most those are divided.
    pub cache_heads: u64,
    pub span: Span,
}

/// The earlier tokens to which a token attends.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Span {
    All,
    SlidingWindow(u64),
    /// Those of its own chunk of this many tokens.
    Chunk(u64),
}

/// Linear attention or a state-space block, whose state does not grow with the sequence.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Recurrence {
    pub parameters: u64,
    /// The outputs of its input projection and the inputs of its output projection, together.
    pub width: u64,
    /// In elements, for each sequence.
    pub state: u64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct FeedForward {
    /// 3 with a gate, 2 without.
    pub matrices: u64,
    /// Of the blocks that every token passes, and the router.
    pub dense_parameters: u64,
    /// Of all the blocks that a token passes.
    pub active_width: u64,
    pub experts: Experts,
}

/// Routed experts. A dense block has none.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Experts {
    pub count: u64,
    /// To how many a token goes.
    pub chosen: u64,
    /// The elements of a token as it is sent to an expert.
    pub input_width: u64,
    pub parameters_each: u64,
}

/// Embeddings are never quantised.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Quantisation {
    /// For each weight, with its share of the scales.
    pub bits: f64,
    pub only_experts: bool,
    /// Matmuls can work on narrow floating-point numbers as they are, and on integers they cannot.
    pub is_floating: bool,
}

impl Span {
    /// The mean number of tokens that one of a sequence attends to.
    fn attended(self, sequence: u64) -> u64 {
        match self {
            Self::SlidingWindow(window) if window < sequence => {
                window - window * window / (2 * sequence)
            }
            Self::Chunk(chunk) => chunk.min(sequence) / 2,
            _ => sequence / 2,
        }
    }

    /// How many of a sequence's tokens the KV cache must keep.
    fn cached(self, sequence: u64) -> u64 {
        match self {
            Self::All => sequence,
            Self::SlidingWindow(most) | Self::Chunk(most) => most.min(sequence),
        }
    }
}

impl Attention {
    /// As the scores take them, which with latent attention is more than the cache has.
    fn keys_and_values(&self) -> u64 {
        self.keys + self.keys * self.values / self.queries
    }
}

impl FeedForward {
    fn expert_width(&self) -> u64 {
        let for_each_unit = self.matrices * self.experts.input_width;
        self.experts.parameters_each.checked_div(for_each_unit).unwrap_or(0)
    }

    /// Of the blocks that every token passes.
    fn dense_width(&self) -> u64 {
        self.active_width.saturating_sub(self.experts.chosen * self.expert_width())
    }
}

impl Layer {
    pub fn mixes_tokens(&self) -> bool {
        self.attention.is_some() || self.recurrence.is_some()
    }

    /// Tensor-parallel ranks add their results after each block.
    pub fn blocks(&self) -> u64 {
        u64::from(self.mixes_tokens()) + u64::from(self.feed_forward.is_some())
    }

    pub fn experts(&self) -> Experts {
        self.feed_forward.unwrap_or_default().experts
    }

    /// Those that every token uses.
    pub fn dense_parameters(&self) -> u64 {
        self.norm_parameters
            + self.attention.map_or(0, |attention| attention.parameters)
            + self.recurrence.map_or(0, |recurrence| recurrence.parameters)
            + self.feed_forward.map_or(0, |block| block.dense_parameters)
    }

    pub fn routed_parameters(&self) -> u64 {
        self.experts().count * self.experts().parameters_each
    }

    /// For the forward pass of one token of a sequence.
    pub fn flops(&self, sequence: u64) -> f64 {
        let experts = self.experts();
        let weights = self.dense_parameters() + experts.chosen * experts.parameters_each;
        let scores = self.attention.map_or(0, |attention| {
            attention.span.attended(sequence) * (attention.queries + attention.values)
        });
        // A token updates the state and reads it.
        let state = self.recurrence.map_or(0, |recurrence| 2 * recurrence.state);
        2.0 * (weights + scores + state) as f64
    }
}

impl Model {
    pub fn depth(&self) -> u64 {
        self.layers.len() as u64
    }

    /// The routed experts of a layer, or 1 in a dense model.
    pub fn experts(&self) -> u64 {
        self.layers.iter().map(|layer| layer.experts().count).fold(1, u64::max)
    }

    /// Each run of like layers, and its length.
    pub fn runs(&self, layers: Range<u64>) -> Vec<(Layer, u64)> {
        let layers = &self.layers[layers.start as usize..layers.end as usize];
        layers.chunk_by(Layer::eq).map(|run| (run[0], run.len() as u64)).collect()
    }

    /// Each different layer, and how many there are of it.
    fn kinds_of_layers(&self) -> Vec<(&Layer, u64)> {
        let mut kinds = Vec::<(&Layer, u64)>::new();
        for layer in &self.layers {
            match kinds.iter_mut().find(|kind| kind.0 == layer) {
                Some(kind) => kind.1 += 1,
                None => kinds.push((layer, 1)),
            }
        }
        kinds
    }

    pub fn embedding(&self) -> u64 {
        self.vocabulary * self.hidden
    }

    /// The embeddings, the output layer and the last norm.
    pub fn outer_parameters(&self) -> u64 {
        let tables = if self.ties_embeddings { 1 } else { 2 };
        tables * self.embedding() + (self.positions + 1) * self.hidden
    }

    pub fn routed_parameters(&self) -> u64 {
        self.layers.iter().map(Layer::routed_parameters).sum()
    }

    pub fn parameters(&self) -> u64 {
        let dense: u64 = self.layers.iter().map(Layer::dense_parameters).sum();
        dense + self.routed_parameters() + self.outer_parameters()
    }

    /// For the forward pass of one token of a sequence through all of it.
    pub fn flops(&self, sequence: u64) -> f64 {
        let layers: f64 = self.layers.iter().map(|layer| layer.flops(sequence)).sum();
        layers + 2.0 * self.embedding() as f64
    }

    /// The most that a token passes in one layer's feed-forward blocks.
    fn widest_feed_forward(&self) -> FeedForward {
        let blocks = self.layers.iter().filter_map(|layer| layer.feed_forward);
        blocks.max_by_key(|block| block.active_width).unwrap_or_default()
    }
}

/// Each entry has a divisor's name and value, and then those of what it must divide.
fn check_divisions(divisions: &[(&str, u64, &str, u64)]) -> Result<(), String> {
    for &(name, divisor, what, whole) in divisions {
        if !whole.is_multiple_of(divisor) {
            return Err(format!("{name} is {divisor}, which does not divide {what}, {whole}"));
        }
    }
    Ok(())
}
