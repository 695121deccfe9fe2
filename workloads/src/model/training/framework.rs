//! What differs between training frameworks.

use crate::model::kernels::AttentionKernel;
use crate::model::words;

words! {
    Framework, "training framework" {
        /// Megatron-Core with Transformer Engine, as NeMo runs it.
        Megatron = "megatron",
        /// FSDP2 and PyTorch's own layers in eager mode, as TorchTitan runs them.
        Pytorch = "pytorch",
        Deepspeed = "deepspeed",
        Nanotron = "nanotron",
        Jax = "jax",
    }
}

pub struct Traits {
    /// This and the next two are defaults of the step's keys.
    pub attention: AttentionKernel,
    pub tp_overlap: bool,
    pub launch_seconds: f64,
    /// Whether rotary embeddings, activation functions and the loss are one kernel each.
    pub fuses: bool,
    /// Whether a matmul adds to the weights' gradients, which are then kept for the whole run.
    pub accumulates_in_place: bool,
    /// Whether updated weights are gathered beside the next step's first forward pass.
    pub overlaps_gather: bool,
    /// Whether recomputation leaves out a layer's last matmul, whose result it does not need.
    pub recomputes_lazily: bool,
    /// The time of its memory-bound kernels, over that of the bytes that they must move.
    pub streaming_factor: f64,
    /// For how long the GPU idles in each pass of a layer with experts, while the host counts tokens.
    pub routing_seconds: f64,
    /// For how long it idles between steps.
    pub step_seconds: f64,
}

impl Framework {
    pub fn traits(self) -> Traits {
        let megatron = Traits {
            attention: AttentionKernel::Flash,
            tp_overlap: true,
            fuses: true,
            accumulates_in_place: true,
            overlaps_gather: true,
            recomputes_lazily: false,
            streaming_factor: 1.7,
            launch_seconds: 20e-6,
            routing_seconds: 425e-6,
            step_seconds: 15e-3,
        };
        let pytorch = Traits {
            tp_overlap: false,
            fuses: false,
            accumulates_in_place: false,
            recomputes_lazily: true,
            streaming_factor: 1.1,
            launch_seconds: 140e-6,
            step_seconds: 5e-3,
            ..megatron
        };
        let with_flash_2 =
            Traits { attention: AttentionKernel::Flash2, overlaps_gather: false, ..pytorch };
        match self {
            Self::Megatron => megatron,
            Self::Pytorch => pytorch,
            Self::Deepspeed => Traits { recomputes_lazily: false, ..with_flash_2 },
            Self::Nanotron => {
                Traits { fuses: true, streaming_factor: 2.25, step_seconds: 15e-3, ..with_flash_2 }
            }
            // The whole step is one compiled program.
            Self::Jax => Traits {
                tp_overlap: false,
                recomputes_lazily: true,
                launch_seconds: 0.0,
                routing_seconds: 0.0,
                ..megatron
            },
        }
    }
}
