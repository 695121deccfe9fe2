//! Transformers, and the steps with which they are trained and served.

pub mod inference;
mod memory;
mod schedule;
mod script;
pub mod training;

pub use script::Script;

/// The shape of a decoder. Biases are left out.
#[derive(Clone, Debug, PartialEq)]
pub struct Model {
    pub hidden: u64,
    pub layers: u64,
    pub heads: u64,
    pub key_value_heads: u64,
    pub vocabulary: u64,
    pub ties_embeddings: bool,
    pub attention_parameters: u64,
    /// Of all heads together: queries, keys, and values as the output projection takes them.
    pub attention_widths: [u64; 3],
    /// What a token leaves in a layer's cache, and whether the heads divide it.
    pub cache_width: (u64, bool),
    /// 3 with a gate, 2 without.
    pub matrices: u64,
    pub dense_width: u64,
    pub experts: Option<Experts>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Experts {
    pub count: u64,
    pub chosen: u64,
    pub width: u64,
    /// Of those that every token passes, together.
    pub shared_width: u64,
    /// The layers before this one are dense.
    pub first_layer: u64,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Layer {
    /// Parameters that every token uses.
    pub dense: u64,
    /// Parameters of all routed experts.
    pub routed: u64,
    /// Experts to which a token goes.
    pub chosen: u64,
    /// Of all the feed-forward blocks that a token passes.
    pub active_width: u64,
    pub active_parameters: u64,
}

impl Model {
    pub fn layer(&self, number: u64) -> Layer {
        let common = self.attention_parameters + 2 * self.hidden;
        let per_width = self.matrices * self.hidden;
        match self.experts.filter(|experts| number >= experts.first_layer) {
            None => {
                let dense = common + per_width * self.dense_width;
                Layer {
                    dense,
                    routed: 0,
                    chosen: 0,
                    active_width: self.dense_width,
                    active_parameters: dense,
                }
            }
            Some(Experts { count, chosen, width, shared_width, .. }) => {
                let dense = common + per_width * shared_width + self.hidden * count;
                let routed = per_width * width * count;
                let active_width = chosen * width + shared_width;
                Layer {
                    dense,
                    routed,
                    chosen,
                    active_width,
                    active_parameters: dense + per_width * width * chosen,
                }
            }
        }
    }

    /// Each run of like layers, and its length.
    pub fn runs(&self, layers: std::ops::Range<u64>) -> Vec<(Layer, u64)> {
        let split =
            self.experts.map_or(0, |experts| experts.first_layer).clamp(layers.start, layers.end);
        let runs =
            [layers.start..split, split..layers.end].into_iter().filter(|run| !run.is_empty());
        runs.map(|run| (self.layer(run.start), run.end - run.start)).collect()
    }

    pub fn embedding(&self) -> u64 {
        self.vocabulary * self.hidden
    }

    pub fn parameters(&self) -> u64 {
        let layers = self
            .runs(0..self.layers)
            .into_iter()
            .map(|(layer, count)| count * (layer.dense + layer.routed));
        layers.sum::<u64>()
            + self.hidden
            + self.embedding() * if self.ties_embeddings { 1 } else { 2 }
    }

    /// For one token's forward pass, when it attends to this many others on average.
    pub fn flops(&self, layer: &Layer, attended: u64) -> f64 {
        let [queries, _, values] = self.attention_widths;
        2.0 * (layer.active_parameters + attended * (queries + values)) as f64
    }

    /// For one token's forward pass through all of it.
    pub fn total_flops(&self, attended: u64) -> f64 {
        let layers = self
            .runs(0..self.layers)
            .into_iter()
            .map(|(layer, count)| count as f64 * self.flops(&layer, attended));
        layers.sum::<f64>() + 2.0 * self.embedding() as f64
    }
}
