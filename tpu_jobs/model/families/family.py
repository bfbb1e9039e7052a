"""What the description of a model family holds, and the parts of a Hugging Face config that several families have."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from tpu_jobs.model.architecture import RopeScaling

Config = dict[str, Any]  # a Hugging Face config.json
ATTENTION_MATRICES, MLP_MATRICES = ("query", "key", "value", "out"), ("gate", "up", "down")
_ROPE_KEYS = {*RopeScaling.model_fields, "type", "rope_theta", "mscale", "mscale_all_dim", "finetuned"}


class Family(NamedTuple):
    model_type: str
    defaults: Config
    """What transformers takes for a key that is left out."""
    features: Callable[[Config], dict[str, Any]]
    """The fields of `Architecture` in which it differs from a plain Llama."""
    neutral: Config
    """Its own keys that would change the mathematics, each with the value that does not."""
    activation_key: str = "hidden_act"


class UnsupportedKeyError(Exception):
    def __init__(self, key: str, value: object) -> None:
        super().__init__(f"{key}={str(value)[:100]}")


def attention_biases(config: Config) -> tuple[str, ...]:
    return ATTENTION_MATRICES if config.get("attention_bias") else ()


def sliding(config: Config, window: int | None, usual_layers: list[int]) -> dict[str, Any]:
    """`layer_types` has the last word on which layers slide."""
    layers = usual_layers
    if types := config.get("layer_types"):
        if {*types} - {"full_attention", "sliding_attention"} or len(types) != config["num_hidden_layers"]:
            raise UnsupportedKeyError("layer_types", types)
        layers = [at for at, kind in enumerate(types) if kind == "sliding_attention"]
    return {"sliding_window": window, "sliding_layers": layers} if window and layers else {}


def _yarn_attention_factor(rope: Config, factor: float) -> float:
    def growth(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(factor, 1))

    if rope.get("mscale") and rope.get("mscale_all_dim"):
        return growth(rope["mscale"]) / growth(rope["mscale_all_dim"])
    return growth(1)


def rope(config: Config, parameters: Config) -> dict[str, Any]:
    """`parameters` are the config's `rope_scaling` or `rope_parameters`, as transformers 4 and 5 call them."""
    given = {key: value for key, value in parameters.items() if value is not None}
    kind = given.get("rope_type") or given.get("type") or "default"
    if kind not in ("default", "linear", "dynamic", "yarn", "llama3"):
        raise UnsupportedKeyError("rope_type", kind)
    for key in given.keys() - _ROPE_KEYS:
        if (key, given[key]) != ("partial_rotary_factor", 1):
            raise UnsupportedKeyError(key, given[key])
    fields = {"rope_max_timescale": given.get("rope_theta") or config["rope_theta"], "rope_scaling": None}
    if kind == "default":
        return fields
    longest = config["max_position_embeddings"]
    original = config.get("original_max_position_embeddings") or given.get("original_max_position_embeddings", longest)
    scaling = {"rope_type": kind, "original_max_position_embeddings": longest if kind == "dynamic" else original}
    if kind == "yarn":
        factor = given.setdefault("factor", longest / original)
        given.setdefault("attention_factor", _yarn_attention_factor(given, factor))
    else:
        given.pop("attention_factor", None)
    return fields | {"rope_scaling": given | scaling}


def one_rope(config: Config) -> dict[str, Any]:
    return rope(config, config.get("rope_scaling") or config.get("rope_parameters") or {})
