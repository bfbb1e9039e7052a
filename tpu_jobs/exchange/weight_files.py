"""Finds a Hugging Face model's weights. Imports no JAX."""

import json

from headrace import model_files
from headrace.errors import SettingsError


def weight_files(location: str) -> list[str]:
    if whole := model_files.find(location, "model.safetensors"):
        return [whole]
    index, paths = model_files.read(location, "model.safetensors.index.json"), []
    for name in sorted(set(json.loads(index)["weight_map"].values())) if index else ["model.safetensors"]:
        if not (path := model_files.find(location, name)):
            raise SettingsError(f"{location} has no {name}. Headrace reads weights in safetensors format only.")
        paths.append(path)
    return paths
