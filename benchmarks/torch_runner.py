"""Times transformers' Llama with torch.compile, SDPA and fused AdamW. It takes a run's settings as JSON.

As in Headrace, the weights and the optimizer's state are float32 and the computation is bfloat16.
"""

import gc
import json
import sys
import time

import torch
import transformers
from torch.nn.attention import SDPBackend, sdpa_kernel

_DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
_WARM_STEPS, _STEPS = 2, 4
_MOST_TOKENS_AT_ONCE = 1 << 16
_SIZES_TRIED = 2
_FUSED = [SDPBackend.FLASH_ATTENTION, SDPBackend.CUDNN_ATTENTION]  # so that a slower kernel is an error


def _model(settings: dict) -> torch.nn.Module:
    config = transformers.LlamaConfig(
        vocab_size=settings["vocab_size"],
        hidden_size=settings["base_emb_dim"],
        intermediate_size=settings["base_mlp_dim"],
        num_hidden_layers=settings["base_num_decoder_layers"],
        num_attention_heads=settings["base_num_query_heads"],
        num_key_value_heads=settings["base_num_kv_heads"],
        head_dim=settings["head_dim"],
        max_position_embeddings=settings["max_target_length"],
        tie_word_embeddings=settings["logits_via_embedding"],
        use_cache=False,
    )
    with torch.device(_DEVICE):
        return transformers.AutoModelForCausalLM.from_config(config, attn_implementation="sdpa", dtype=torch.float32)


def _tokens_per_second(settings: dict, rows: int) -> float:
    model = _model(settings)
    # Compiled whole, transformers builds a dense mask, which rules out the flash kernel.
    for part in (*model.model.layers, model.model.norm):
        part.compile(dynamic=False)
    model.loss_function = torch.compile(model.loss_function, dynamic=False)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, betas=(0.9, 0.95), weight_decay=0.1, fused=True)
    sizes = settings["global_batch_size"], settings["max_target_length"]
    tokens = torch.randint(settings["vocab_size"], sizes, device=_DEVICE)
    parts, ends = tokens.split(rows), []
    for _ in range(_WARM_STEPS + _STEPS):
        for part in parts:
            with torch.autocast(_DEVICE, torch.bfloat16), sdpa_kernel(_FUSED):
                loss = model(input_ids=part, labels=part).loss / len(parts)
            loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        if _DEVICE == "cuda":
            torch.cuda.synchronize()
        ends.append(time.perf_counter())
    return _STEPS * tokens.numel() / (ends[-1] - ends[_WARM_STEPS - 1])


def main(settings: dict) -> None:
    """It gets the better of the two largest parts of a batch that fit."""
    rows, speeds = min(_MOST_TOKENS_AT_ONCE // settings["max_target_length"], settings["global_batch_size"]), {}
    while rows and len(speeds) < _SIZES_TRIED:
        try:
            speeds[rows] = _tokens_per_second(settings, rows)
        except torch.OutOfMemoryError:
            print(f"Parts of {rows} rows do not fit.", file=sys.stderr)
        torch.compiler.reset()
        gc.collect()
        torch.cuda.empty_cache()
        rows //= 2
    best = max(speeds, key=speeds.get)
    print(json.dumps({"rows": best, "tokens_per_second": speeds[best]}))


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
