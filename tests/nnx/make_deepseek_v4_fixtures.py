"""Writes a tiny DeepSeek V4 checkpoint with one layer of each kind, and what `transformers` computes from it.

It needs torch and transformers. The weights are random.
"""

import contextlib
import tempfile
from pathlib import Path

import numpy as np
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers import masking_utils

FOLDER = Path(__file__).parent / "fixtures" / "deepseek_v4"
HIDDEN, LENGTH, FAR = 16, 41, 100_000
CONFIG = transformers.DeepseekV4Config(
    hidden_size=HIDDEN,
    num_attention_heads=4,
    head_dim=16,
    qk_rope_head_dim=8,
    q_lora_rank=8,
    o_groups=2,
    o_lora_rank=4,
    sliding_window=7,
    index_n_heads=16,
    index_head_dim=12,
    index_topk=5,
    num_hidden_layers=3,
    layer_types=["sliding_attention", "compressed_sparse_attention", "heavily_compressed_attention"],
    compress_rates={"compressed_sparse_attention": 4, "heavily_compressed_attention": 16},
    rope_scaling={"type": "yarn", "factor": 16.0, "original_max_position_embeddings": 65536},
    vocab_size=8,
    moe_intermediate_size=8,
    n_routed_experts=8,
    attn_implementation="eager",
)


def attend(model, index, x, first=0, cache=None):
    positions = first + torch.arange(x.shape[1]).expand(len(x), -1)
    of_masks = {"config": CONFIG, "inputs_embeds": x, "attention_mask": None, "cache": cache}
    masks = {
        "sliding_attention": masking_utils.create_sliding_window_causal_mask(**of_masks, layer_idx=index),
        "compression": masking_utils.create_compression_mask(**of_masks, layer_idx=index),
    }
    rotations = {kind: model.rotary_emb(x, positions, kind) for kind in ("main", "compress")}
    return model.layers[index].self_attn(x, rotations, positions, masks, cache)[0]


@contextlib.contextmanager
def positions_shifted(model, shift):
    """The compressors count positions by themselves, so the shift goes into every rotary embedding."""
    embeddings = [module for name, module in model.named_modules() if name.endswith("rotary_emb")]
    for module in embeddings:
        module.forward = lambda x, position_ids, layer_type, forward=module.forward: forward(
            x, position_ids + shift, layer_type
        )
    yield
    for module in embeddings:
        del module.forward


def with_gradients(model, index, x, d_out):
    layer, x = model.layers[index].self_attn, x.clone().requires_grad_()
    layer.zero_grad()
    out = attend(model, index, x)
    out.backward(d_out)
    gradients = {name: weight.grad for name, weight in layer.named_parameters() if weight.grad is not None}
    return {"out": out, "dx": x.grad} | {f"gradient.{name}": value for name, value in gradients.items()}


class CacheIsWritten(Exception):
    pass


@torch.no_grad()
def steps_after_a_long_prompt(model, index, x):
    def stop(*_):
        raise CacheIsWritten

    prompt = torch.tensor(np.random.RandomState(0).randn(1, FAR + 3, HIDDEN), dtype=torch.float32)
    cache, compressor = transformers.DynamicCache(config=CONFIG), model.layers[index].self_attn.compressor
    # The prompt's own outputs would take minutes, and are not needed.
    with contextlib.ExitStack() as hooks:
        if compressor and compressor.indexer:
            hooks.enter_context(compressor.indexer.scorer.register_forward_pre_hook(stop))
        elif compressor:
            hooks.enter_context(compressor.register_forward_hook(stop))
        for first in range(0, FAR + 3, 250):
            with contextlib.suppress(CacheIsWritten):
                attend(model, index, prompt[:, first : first + 250], first, cache)
    return torch.cat([attend(model, index, x[:1, [i]], FAR + 3 + i, cache) for i in range(LENGTH)], dim=1)


def main():
    torch.manual_seed(0)
    whole = transformers.DeepseekV4ForCausalLM(CONFIG)
    for name, weight in whole.named_parameters():
        values = torch.randn_like(weight)
        if "norm" in name:
            values = 1 + values / 4
        elif name.endswith("weight"):
            values *= 1.3 * weight.shape[-1] ** -0.5
        weight.data = values.bfloat16().float()

    FOLDER.mkdir(exist_ok=True)
    CONFIG.save_pretrained(FOLDER)
    with tempfile.TemporaryDirectory() as folder:
        whole.save_pretrained(folder)
        saved = load_file(Path(folder) / "model.safetensors")
        attention = {name: value.bfloat16() for name, value in saved.items() if "attn." in name}
    save_file(attention, FOLDER / "model.safetensors")

    model, (x, d_out) = whole.model, torch.randn(2, 2, LENGTH, HIDDEN)
    results = {"x": x, "d_out": d_out}
    for index in range(3):
        for shift in (0, FAR):
            with positions_shifted(model, shift):
                own = with_gradients(model, index, x, d_out)
            results |= {f"{index}.from_{shift}.{name}": value for name, value in own.items()}
        results[f"{index}.after_prompt"] = steps_after_a_long_prompt(model, index, x)
    np.savez(FOLDER / "results.npz", **{name: value.detach().numpy() for name, value in results.items()})


if __name__ == "__main__":
    main()
