"""Which attention kernel suits a device and a model. Imports no JAX."""

import re
from typing import Literal

from configs.run_config import RunConfig
from headrace.schema import Frozen
from tpu_jobs.model.architecture import Architecture

Kernel = Literal["plain", "splash", "cudnn_packed", "cudnn_masked"]

SPLASH_MULTIPLE = 128
# Of each row, in one call of the packed kernel. Its scratch memory grows with this, and a fuller row takes more calls.
DOCUMENTS_AT_ONCE = 16
LATER_CALLS = "later_attention_calls"  # names the loop over those in a compiled step


class KernelCheck(Frozen):
    kernel: Kernel
    """The one that the job uses."""
    problem: str = ""
    """Why that is not the fused one that the device should have."""


def kernel_for(config: RunConfig, shape: Architecture, platform: str, capability: str = "") -> Kernel:
    """`capability` is an NVIDIA card's compute capability, such as 9.0."""
    length, width = config.pipeline.max_target_length, shape.head_dim
    if config.model.attention == "dot_product":
        return "plain"
    if platform == "tpu":
        return "splash" if length % SPLASH_MULTIPLE == 0 else "plain"
    if not re.fullmatch(r"\d+\.\d+", capability) or config.model.dtype != "bfloat16" or width % 8:
        return "plain"
    if float(capability) >= 9 and width <= 256:
        return "cudnn_packed"
    if float(capability) >= 8 and width <= 128 and length % 2 == 0:
        return "cudnn_masked"
    return "plain"


def scratch_bytes(kernel: Kernel, shape: Architecture, positions: int) -> int:
    """What cuDNN needs beside the step's arrays for so many positions, which a compiler without the card leaves out.

    It sums the queries' gradients in float32, and XLA has it keep a whole row's room for each document."""
    copies = {"cudnn_packed": DOCUMENTS_AT_ONCE, "cudnn_masked": 1}.get(kernel, 0)
    return 4 * copies * positions * shape.base_num_query_heads * (shape.head_dim + 1)
