"""Prints `model_types.jsonl`: configs, and the parameters that `transformers` builds from each.

Run it with PyTorch and `transformers` after a change to `scenarios/data/model_types.yaml`.
"""

import json
import sys
from pathlib import Path

import torch
import transformers
import yaml

TYPES = Path(__file__).parents[2] / "scenarios/data/model_types.yaml"
# Values that differ from the defaults, for the types that have these keys.
CHANGES = {
    "hidden_size": 1536,
    "num_hidden_layers": 12,
    "num_attention_heads": 12,
    "num_key_value_heads": 4,
    "head_dim": 64,
    "intermediate_size": 3584,
    "moe_intermediate_size": 640,
    "vocab_size": 4000,
    "num_experts_per_tok": 3,
    "num_local_experts": 24,
    "n_routed_experts": 24,
    "first_k_dense_replace": 2,
    "decoder_sparse_step": 2,
    "interleave_moe_layer_step": 3,
    "mlp_only_layers": [1],
    "attn_layer_indices": [2, 7],
    "moe_latent_size": 512,
    "pad_token_id": 0,
}
MAMBA = {"mamba_n_heads": 48}
LATENT = {"num_key_value_heads": 12}
OWN_CHANGES = {
    "bamba": MAMBA,
    "deepseek_v2": LATENT | {"q_lora_rank": None},
    "deepseek_v3": LATENT,
    "deepseek_v32": LATENT,
    "falcon": {"new_decoder_architecture": True, "num_kv_heads": 4},
    "glm4_moe_lite": LATENT,
    "granitemoehybrid": MAMBA | {"layer_types": ["mamba", "mamba", "attention"] * 4},
    "mamba2": {"num_heads": 48},
    "nemotron_h": {"hybrid_override_pattern": "MEM*E-MEM*EM"},
}


def parameters(config):
    with torch.device("meta"):
        if type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
            return transformers.AutoModelForCausalLM.from_config(config).num_parameters()
        # The language model of a multimodal one has no output layer of its own.
        body = transformers.AutoModel.from_config(config).num_parameters()
    is_tied = getattr(config, "tie_word_embeddings", False)
    return body + (0 if is_tied else config.vocab_size * config.hidden_size)


def cases(name):
    kind = transformers.CONFIG_MAPPING[name]
    known = kind.__dataclass_fields__.keys() | kind.attribute_map.keys()
    changes = {key: value for key, value in CHANGES.items() if key in known}
    changed = kind(**changes | OWN_CHANGES.get(name, {}))
    saved = json.loads(changed.to_json_string())
    yield {key: value for key, value in saved.items() if not isinstance(value, float)}, changed
    # These types cannot run with their defaults, or have no published shape as their default.
    if name not in ("deepseek_v2", "hunyuan_v1_dense", "ministral", "nemotron", "nemotron_h"):
        yield {"text_config": {"model_type": name}}, kind()


for name in yaml.safe_load(TYPES.read_text()):
    if name not in transformers.CONFIG_MAPPING:
        print(f"transformers has no {name}", file=sys.stderr)
        continue
    for saved, config in cases(name):
        print(json.dumps({"parameters": parameters(config), "config": saved}))
