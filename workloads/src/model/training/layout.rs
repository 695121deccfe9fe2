//! How a job is divided among its ranks, which are numbered as in Megatron: tensor, context, data, pipeline.

use std::fmt;

use serde::Serialize;

use crate::model::words;

words! {
    /// The order of a pipeline's passes.
    Schedule, "schedule" {
        /// One forward and one backward pass in turn.
        OneForwardOneBackward = "1f1b",
        /// The same, with the weights' gradients put off to fill the gaps.
        ZeroBubble = "zero-bubble",
        /// Micro-batches enter at both ends, and each rank holds two stages.
        DualPipe = "dualpipe",
    }
}

words! {
    /// How context-parallel ranks attend to each other's tokens.
    ContextMethod, "kind of context parallelism" {
        Ring = "ring",
        AllToAll = "all-to-all",
    }
}

words! {
    /// How tokens reach their experts.
    Dispatch, "kind of dispatch" {
        AllToAll = "all-to-all",
        /// A token crosses the network once for each node, and is then passed on within it.
        DeepEp = "deepep",
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Layout {
    pub tp: u64,
    pub pp: u64,
    pub dp: u64,
    pub cp: u64,
    pub ep: u64,
    /// Among how many ranks one expert is divided.
    pub etp: u64,
    /// The stages on each rank of the pipeline.
    pub vp: u64,
    pub schedule: Schedule,
    /// What data-parallel ranks divide: 0 nothing, 1 the optimiser, 2 gradients too, 3 weights too.
    pub zero: u64,
    /// How many of them share one copy, if not all.
    pub shard: Option<u64>,
    pub micro_batch: u64,
    pub cp_method: ContextMethod,
    pub expert_dispatch: Dispatch,
}

/// A kind of group.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Role {
    Data,
    ExpertData,
    /// The ranks that hold the same shard in different copies.
    Replicas,
    Tensor,
    Context,
    Expert,
    ExpertTensor,
    /// The ranks of an `Expert` group with the same place in their NVLink domains.
    ExpertAcrossDomains,
    ExpertWithinDomain,
    Pipeline,
}

/// Sets of `size` ranks that are `stride` apart.
#[derive(Clone, Copy)]
pub struct Division {
    pub name: &'static str,
    pub size: u64,
    pub stride: u64,
}

impl Layout {
    /// The ranks at one place of the pipeline.
    pub fn width(&self) -> u64 {
        self.tp * self.cp * self.dp
    }

    /// The stages that the model is cut into.
    pub fn stages(&self) -> u64 {
        self.pp * self.vp
    }

    /// Whether each rank has one stage, and runs one forward and one backward pass in turn.
    pub fn has_plain_schedule(&self) -> bool {
        self.vp == 1 && self.schedule == Schedule::OneForwardOneBackward
    }

    /// The stages that a rank at this place of the pipeline holds.
    pub fn stages_of(&self, place: u64) -> Vec<u64> {
        match self.schedule {
            Schedule::DualPipe => vec![place, self.pp - 1 - place],
            _ => (0..self.vp).map(|turn| turn * self.pp + place).collect(),
        }
    }

    /// `domain` is the number of ranks in an NVLink domain.
    pub fn division(&self, role: Role, domain: u64) -> Division {
        let Self { tp, pp, dp, cp, ep, etp, .. } = *self;
        let shard = self.shard.unwrap_or(dp * cp);
        let near = (1..=(domain / etp).clamp(1, ep)).rfind(|&size| ep.is_multiple_of(size));
        let near = near.unwrap_or(1);
        let (name, size, stride) = match role {
            Role::Data => ("dp", shard, tp),
            Role::ExpertData if self.has_expert_groups() => {
                ("expert dp", self.width() / (etp * ep), etp * ep)
            }
            Role::ExpertData => ("dp", shard, tp),
            Role::Replicas => ("replicas", dp * cp / shard, tp * shard),
            Role::Tensor => ("tp", tp, 1),
            Role::Context => ("cp", cp, tp),
            Role::Expert => ("ep", ep, etp),
            Role::ExpertTensor => (if etp == tp { "tp" } else { "etp" }, etp, 1),
            Role::ExpertAcrossDomains => ("ep across nodes", ep / near, etp * near),
            Role::ExpertWithinDomain => ("ep", near, etp),
            Role::Pipeline => ("pp", pp, self.width()),
        };
        Division { name, size, stride }
    }

    /// The keys beside the numbers of ways that do not have their defaults, each with its value.
    pub fn further_keys(&self) -> Vec<String> {
        let is_plain = self.schedule == Schedule::OneForwardOneBackward;
        let keys = [
            self.shard.map(|shard| format!("shard {shard}")),
            (self.etp != self.tp).then(|| format!("etp {}", self.etp)),
            (self.vp > 1).then(|| format!("vp {}", self.vp)),
            (!is_plain).then(|| format!("schedule {}", self.schedule)),
            (self.cp_method != ContextMethod::Ring)
                .then(|| format!("cp_method {}", self.cp_method)),
        ];
        keys.into_iter().flatten().collect()
    }

    /// Whether experts have other data-parallel peers than the rest of the model.
    pub fn has_expert_groups(&self) -> bool {
        self.ep > 1 || self.etp != self.tp
    }
}

impl fmt::Display for Layout {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { tp, pp, dp, cp, ep, zero, micro_batch, .. } = *self;
        write!(f, "tp {tp}, pp {pp}, dp {dp}, cp {cp}, ep {ep}, zero {zero}")?;
        for key in self.further_keys() {
            write!(f, ", {key}")?;
        }
        write!(f, ", micro_batch {micro_batch}")
    }
}
