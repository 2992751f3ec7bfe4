"""Writes what each family's attention layer in `transformers` computes. It needs torch and transformers.

Each fixture is a checkpoint of one layer with random weights, plus its inputs and results. The layer runs
inside its own model, which so supplies the masks, the rotary embedding and the cache.
"""

import json
from pathlib import Path

import torch
import transformers
from safetensors.torch import save_file

FOLDER = Path(__file__).parent / "fixtures"
FAR = 131072
"""Far sequences cross this position, where LongRoPE and Mistral's scaling both step."""

TINY = {
    "hidden_size": 12,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "q_lora_rank": 6,
    "kv_lora_rank": 8,
    "qk_nope_head_dim": 4,
    "qk_rope_head_dim": 8,
    "v_head_dim": 6,
}
# The smallest sizes that the kernels take.
FOR_KERNELS = TINY | {"hidden_size": 24, "q_lora_rank": 8, "kv_lora_rank": 256, "qk_nope_head_dim": 16}
FOR_KERNELS |= {"qk_rope_head_dim": 32, "v_head_dim": 8}
REST_OF_MODEL = {
    **dict.fromkeys(("vocab_size", "intermediate_size", "moe_intermediate_size", "n_routed_experts"), 8),
    **dict.fromkeys(("ffn_hidden_size", "expert_ffn_hidden_size", "num_local_experts", "zero_expert_num"), 8),
    **dict.fromkeys(("num_experts_per_tok", "moe_topk", "n_group", "topk_group", "num_layers"), 1),
    **dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"), 0),
    "num_hidden_layers": 2,
}
YARN = {"rope_type": "yarn", "rope_theta": 10000.0, "factor": 8.0, "original_max_position_embeddings": 512}
OLD_YARN = {"type": "yarn", "factor": 40.0, "original_max_position_embeddings": 4096, "mscale": 0.707}
OLD_YARN |= {"mscale_all_dim": 0.707}
LONG_ROPE = {"type": "longrope", "short_factor": [1.0, 1.1, 1.5, 2.0], "long_factor": [1.5, 3.0, 7.0, 20.0]}
INDEXER = {"index_n_heads": 16, "index_head_dim": 12, "index_topk": 6}
GLM = TINY | INDEXER | {"model_type": "glm_moe_dsa", "index_topk_pattern": "FS"}

# As a `config.json` would have them: whatever is left out takes the family's default.
CONFIGS = {
    "deepseek_v3": FOR_KERNELS | {"rope_parameters": YARN | {"mscale": 0.7, "mscale_all_dim": 1.0}},
    "deepseek_v3_direct": FOR_KERNELS
    | {"model_type": "deepseek_v3", "q_lora_rank": None, "rope_interleave": False, "attention_bias": True}
    | {"rope_theta": 500.0},
    "deepseek_v32": FOR_KERNELS
    | {"index_n_heads": 16, "index_head_dim": 128, "index_topk": 16, "rope_parameters": YARN},
    "axk1": TINY | {"rope_scaling": OLD_YARN},
    "deepseek_v2": TINY | {"q_lora_rank": None, "rope_scaling": OLD_YARN},
    "glm4_moe_lite": TINY | {"rope_theta": 1e6},
    "glm_moe_dsa": GLM,
    "kimi_k2": TINY | {"rope_theta": 5e4, "rope_scaling": OLD_YARN | {"beta_fast": 1.0, "beta_slow": 1.0}},
    "kimi_linear": TINY | {"q_lora_rank": None, "layer_types": ["full_attention"] * 2},
    "longcat_flash": TINY | {"head_dim": 8},
    "minicpm3": TINY
    | {"v_head_dim": None, "max_position_embeddings": 4 * FAR}
    | {"rope_scaling": LONG_ROPE | {"original_max_position_embeddings": FAR}},
    "mistral4": TINY,
    "sarvam_mla": TINY | {"q_lora_rank": None, "rope_scaling": OLD_YARN | {"type": "deepseek_yarn"}},
    "youtu": TINY | {"rope_theta": 1.6e6},
}


def config_class(model_type):
    # Kimi K2's config names DeepSeek V3's code.
    return transformers.CONFIG_MAPPING["deepseek_v3" if model_type == "kimi_k2" else model_type]


def attend(model, layers, x, positions, cache=None):
    """Each of `layers`' output for the input `x`."""
    outs = []

    def replace_input(_, arguments, keywords):
        return ((x, *arguments[1:]), keywords) if arguments else ((), keywords | {"hidden_states": x})

    hooks = [layer.register_forward_pre_hook(replace_input, with_kwargs=True) for layer in layers]
    hooks += [layer.register_forward_hook(lambda _, __, out: outs.append(out[0])) for layer in layers]
    state = model(inputs_embeds=x.detach(), position_ids=positions[None], cache=cache, use_cache=True)
    for hook in hooks:
        hook.remove()
    return outs, state.cache


def write(name, settings):
    torch.manual_seed(0)
    settings = {"model_type": name} | settings
    kind = config_class(settings["model_type"])
    options = {key: value for key, value in REST_OF_MODEL.items() if hasattr(kind(), key)}
    options |= {key: value for key, value in json.loads(json.dumps(settings)).items() if key != "model_type"}
    model = transformers.AutoModel.from_config(kind(**options), attn_implementation="eager").eval()
    found = [
        (f"model.{key}", module) for key, module in model.named_modules() if hasattr(module, "kv_b_proj")
    ]
    # The second layer shows how layers are numbered. In GLM it needs the first one's indices.
    layers = dict(found if name == "glm_moe_dsa" else found[1:2])

    tensors = {}
    for prefix, layer in layers.items():
        for key, weight in layer.named_parameters():
            noise = torch.randn_like(weight)
            values = noise * 1.3 * weight.shape[-1] ** -0.5 if weight.ndim == 2 else 1 + noise / 4
            tensors[f"{prefix}.{key}"] = values.bfloat16()
            weight.data = values.bfloat16().float()

    length = 40 if settings["kv_lora_rank"] == FOR_KERNELS["kv_lora_rank"] else 12
    x, d_out = torch.randn(2, 2, length, settings["hidden_size"]).bfloat16().float()
    tensors |= {"x": x.bfloat16(), "d_out": d_out.bfloat16()}
    x.requires_grad_()
    out = torch.cat([attend(model, layers.values(), row[None], torch.arange(length))[0][-1] for row in x])
    out.backward(d_out)
    tensors |= {"out": out, "dx": x.grad}
    for key, weight in [*layers.values()][-1].named_parameters():
        gradient = torch.zeros_like(weight) if weight.grad is None else weight.grad.clone()
        # One combination of a matrix's columns keeps the file small.
        combined = gradient @ torch.arange(weight.shape[1]).sin() if weight.ndim == 2 else gradient
        tensors[f"gradient.{key}"] = combined

    row, positions = x[:1].detach().requires_grad_(), torch.arange(length) + FAR - length // 2
    far = attend(model, layers.values(), row, positions)[0][-1]
    far.backward(d_out[:1])
    cache, steps = None, []
    with torch.no_grad():
        for token in range(length):
            outs, cache = attend(model, layers.values(), row[:, [token]], positions[[token]], cache)
            steps.append(outs[-1])
    tensors |= {"far.positions": positions[None].int(), "far.out": far, "far.dx": row.grad}
    tensors["far.decoded"] = torch.cat(steps, dim=1)
    tensors = {key: value.detach().clone() for key, value in tensors.items()}
    save_file(tensors, FOLDER / f"{name}.safetensors", {"config": json.dumps(settings)})


def defaults(model_type):
    """What `transformers` fills into an empty config, as far as it may concern attention."""
    words = ("hidden_size", "attention_", "_rank", "head_dim", "rope", "position", "index_")
    filled = config_class(model_type)().to_dict()
    return {key: value for key, value in filled.items() if any(word in key for word in words)}


if __name__ == "__main__":
    for name, settings in CONFIGS.items():
        write(name, settings)
    model_types = sorted({settings.get("model_type", name) for name, settings in CONFIGS.items()})
    lines = ",\n".join(f'"{name}": {json.dumps(defaults(name))}' for name in model_types)
    (FOLDER / "defaults.json").write_text(f"{{\n{lines}\n}}\n")
