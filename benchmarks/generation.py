"""A generation task of lm-eval on SmolLM2, through its own back end and through Headrace's."""

import json
import pathlib
import random
import sys
import time
from collections.abc import Iterator
from typing import Any

_MODEL, _EXAMPLES = "HuggingFaceTB/SmolLM2-135M-Instruct", 128
_BATCH_SIZES = 16, 64, 128


def _timed(model: Any, folder: str) -> dict[str, Any]:
    """Only the generation counts, with any compiling: both load the task in the same way."""
    import lm_eval
    from lm_eval.tasks import TaskManager

    generate, found = model.generate_until, {}

    def timed(requests: Any) -> list[str]:
        started = time.perf_counter()
        answers = generate(requests)
        found.update(seconds=time.perf_counter() - started, answers=answers)
        return answers

    model.generate_until = timed
    tasks = TaskManager(include_path=folder, include_defaults=False).load(["orders"])
    lm_eval.evaluate(model, tasks, apply_chat_template=True, log_samples=False)
    return found


def ours(folder: str, dtype: str) -> dict[str, Any]:
    from configs.loader import load_config
    from headrace import load_tokenizer
    from tpu_jobs.huggingface.sources import read_architecture
    from tpu_jobs.huggingface.weight_loading import load_weights
    from tpu_jobs.lm_eval.harness import HarnessModel
    from tpu_jobs.model.model import Model
    from tpu_jobs.model.predictor import Predictor

    model = Model.on_all_devices(read_architecture(_MODEL), dtype)
    predictor = Predictor(model, load_weights(_MODEL, model), load_tokenizer(_MODEL))
    config = load_config([f"load_parameters_path={_MODEL}", "apply_chat_template=true", "eval_task_length=2048"])
    return _timed(HarnessModel(predictor, config), folder)


def run(corpus: Any) -> Iterator[Any]:
    from benchmarks.assistant import write_task
    from benchmarks.chat_tuning import TORCH_PYTHON, some_orders
    from benchmarks.measuring import Figure, last_json_line, measure

    folder = pathlib.Path(corpus.empty_folder("generation"))
    write_task(folder, some_orders(_EXAMPLES, slice(None), random.Random(0)))
    for dtype in ("float32", "bfloat16"):
        command = [TORCH_PYTHON, "-m", "benchmarks.generation", str(folder), dtype]
        peers = {size: last_json_line([*command, str(size)]) for size in _BATCH_SIZES}
        size, peer = min(peers.items(), key=lambda each: each[1]["seconds"])
        mine = measure(ours, str(folder), dtype)
        same = sum(one == other for one, other in zip(mine["answers"], peer["answers"], strict=True))
        detail = (
            f"{mine['seconds']:.1f} s against {peer['seconds']:.1f} in batches of {size}; {same} answers are the same"
        )
        yield Figure(f"Speed over lm-eval's own back end, {dtype}", peer["seconds"] / mine["seconds"], 1, detail=detail)


if __name__ == "__main__":  # in the peer's environment, which has no Headrace
    from lm_eval.models.huggingface import HFLM

    peer = HFLM(_MODEL, device="cpu", dtype=sys.argv[2], batch_size=int(sys.argv[3]))
    print(json.dumps(_timed(peer, sys.argv[1])))
