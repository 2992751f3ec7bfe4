"""Writes what `transformers`' attention layers compute, for test_layer.py. It needs torch and transformers.

The weights are random. The sizes are the smallest that the kernels take.
"""

import json
from pathlib import Path

import torch
import transformers
from safetensors.torch import save_file
from transformers.models.deepseek_v3 import modeling_deepseek_v3 as v3
from transformers.models.deepseek_v32 import modeling_deepseek_v32 as v32

PREFIX = "model.layers.0.self_attn."
SIZES = {
    "hidden_size": 24,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "q_lora_rank": 8,
    "kv_lora_rank": 256,
    "qk_nope_head_dim": 16,
    "qk_rope_head_dim": 32,
    "v_head_dim": 8,
    "max_position_embeddings": 4096,
}
YARN = {"rope_type": "yarn", "rope_theta": 10000.0, "factor": 8.0, "original_max_position_embeddings": 512}
LAYERS = {
    "v3": (
        v3.DeepseekV3Attention,
        v3.DeepseekV3RotaryEmbedding,
        {"rope_parameters": YARN | {"mscale": 0.7, "mscale_all_dim": 1.0}},
    ),
    "v3_direct": (
        v3.DeepseekV3Attention,
        v3.DeepseekV3RotaryEmbedding,
        {
            "q_lora_rank": None,
            "rope_interleave": False,
            "attention_bias": True,
            "rope_parameters": {"rope_type": "default", "rope_theta": 500.0},
        },
    ),
    "v32": (
        v32.DeepseekV32Attention,
        v32.DeepseekV32RotaryEmbedding,
        {"index_n_heads": 16, "index_head_dim": 128, "index_topk": 16, "rope_parameters": dict(YARN)},
    ),
}


def write(name, attention, rotary, options):
    torch.manual_seed(0)
    kind = transformers.DeepseekV32Config if name == "v32" else transformers.DeepseekV3Config
    config = kind(**SIZES | options, attn_implementation="eager")
    layer = attention(config, 0)
    for weight in layer.parameters():
        values = (
            torch.randn_like(weight) * 1.3 * weight.shape[-1] ** -0.5
            if weight.ndim == 2
            else 1 + torch.randn_like(weight) / 4
        )
        weight.data = values.bfloat16().float()

    x, d_out = torch.randn(2, 2, 40, SIZES["hidden_size"]).bfloat16().float()
    mask = torch.full((2, 1, 40, 40), -torch.inf).triu(1)
    out, _ = layer(x.requires_grad_(), rotary(config)(x, torch.arange(40).expand(2, -1)), mask)
    out.backward(d_out)

    tensors = {"x": x, "d_out": d_out, "out": out, "dx": x.grad}
    for key, weight in layer.named_parameters():
        tensors[PREFIX + key] = weight.bfloat16()
        gradient = torch.zeros_like(weight) if weight.grad is None else weight.grad
        # One combination of a matrix's columns keeps the file small.
        tensors[f"gradient.{key}"] = (
            gradient @ torch.arange(weight.shape[1]).sin() if weight.ndim == 2 else gradient
        )
    path = Path(__file__).parent / "fixtures" / f"layer_{name}.safetensors"
    metadata = {"config": json.dumps(config.to_dict())}
    save_file({key: value.detach().clone() for key, value in tensors.items()}, path, metadata)


if __name__ == "__main__":
    for name, layer in LAYERS.items():
        write(name, *layer)
