"""Random LoRA adapters for the small models of each family. Run with torch, it has PEFT write them and give logits.

    python -m tests.support.adapters FOLDER

FOLDER holds the models of `families.py`. FOLDER/adapters.json is what `adapters.json` beside this file holds.
"""

import json
import pathlib
import sys

import numpy as np

from tests.support import families

_ALL = {"r": 4, "lora_alpha": 6, "target_modules": "all-linear"}
OPTIONS = {
    "llama": _ALL,
    "mistral": _ALL | {"use_rslora": True},
    "qwen2": {"r": 2, "target_modules": ["q_proj", "v_proj"], "layers_to_transform": [0, 2], "lora_dropout": 0.1},
    "qwen3": _ALL,
    "gemma3": _ALL,
}
REFERENCE = pathlib.Path(__file__).with_suffix(".json")


def write_without_torch(name, folder, **changes):
    """The adapter as PEFT wrote it, with its base in `base` beside it. Returns the logits that PEFT gave."""
    import safetensors.numpy

    known = json.loads(REFERENCE.read_text())[name]
    families.write_without_torch(name, base := folder.with_name("base"))
    folder.mkdir(exist_ok=True)
    config = known["config"] | {"base_model_name_or_path": str(base)} | changes
    (folder / "adapter_config.json").write_text(json.dumps(config))
    tensors = {key: families.random_tensor(key, shape) for key, shape in known["tensors"].items()}
    safetensors.numpy.save_file(tensors, folder / "adapter_model.safetensors")
    return np.array(known["logits"])


def _write_with_peft(folder):
    import peft
    import safetensors.numpy
    import torch
    import transformers

    reference = {}
    for name, options in OPTIONS.items():
        base = transformers.AutoModelForCausalLM.from_pretrained(folder / name)
        model = peft.get_peft_model(base, peft.LoraConfig(task_type="CAUSAL_LM", **options)).eval()
        with torch.no_grad():
            for key, weight in model.named_parameters():
                if ".lora_" in key:
                    weight.copy_(torch.from_numpy(families.random_tensor(key.replace(".default", ""), weight.shape)))
            model.save_pretrained(saved := folder / f"{name}-adapter")
            logits = np.concatenate([model(torch.tensor([each])).logits[0] for each in families.DOCUMENTS])
        np.save(folder / f"{name}-adapter.npy", logits)
        tensors = safetensors.numpy.load_file(saved / "adapter_model.safetensors")
        reference[name] = {
            "config": json.loads((saved / "adapter_config.json").read_text()) | {"base_model_name_or_path": None},
            "tensors": {key: each.shape for key, each in tensors.items()},
            "logits": families.sampled(logits).astype(float).round(5).tolist(),
        }
    (folder / "adapters.json").write_text(json.dumps(reference) + "\n")


if __name__ == "__main__":
    _write_with_peft(pathlib.Path(sys.argv[1]))
