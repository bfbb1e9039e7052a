"""A Headrace model as lm-eval sees one. It cuts and pads requests as lm-eval's Hugging Face back end does."""

import contextlib
import copy
import json
import logging
import math
import random
import statistics
import sys
from collections.abc import Sequence
from typing import Any

import lm_eval
import numpy as np
from lm_eval.api.model import TemplateLM
from lm_eval.models.utils import normalize_gen_kwargs, postprocess_generated_text
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window

from configs.run_config import RunConfig
from headrace.chat.encoder import ChatEncoder
from headrace.chat.template import RefusedError
from headrace.errors import SettingsError, counted
from headrace.formats.conversations import Message
from headrace.tokenizers.tokenizer import end_ids_of
from tpu_jobs.huggingface.sources import prompt_start
from tpu_jobs.lm_eval.task_files import as_tasks_see_it, loaded_tasks, naming_the_task, task_keys
from tpu_jobs.model.predictor import Predictor, Sampling, continuation_text
from tpu_jobs.protocol.spec import ExampleScores, TaskResult

log = logging.getLogger(__name__)

_UNSUPPORTED_OPTIONS = {"top_k": 0, "top_p": 1, "num_beams": 1, "repetition_penalty": 1}  # with their neutral values


class HarnessModel(TemplateLM):  # type: ignore[misc]
    """`config` has `apply_chat_template` and `eval_task_length` set."""

    def __init__(self, predictor: Predictor, config: RunConfig) -> None:
        super().__init__()
        self._predictor = predictor
        self._tokenizer = copy.copy(predictor.tokenizer)
        self._tokenizer.special_tokens_in_text = "parse"  # a task's author means a marker as a token
        self._start = prompt_start(predictor.tokenizer, config)
        self._length = config.training.eval_task_length or config.pipeline.max_target_length
        self.encoder = ChatEncoder(self._tokenizer) if config.training.apply_chat_template else None
        self._end_ids = self.encoder.end_ids if self.encoder else end_ids_of(predictor.tokenizer)
        self.cut_prompts = 0

    @property
    def tokenizer_name(self) -> str:
        return self._tokenizer.fingerprint

    def apply_chat_template(self, chat_history: list[Message], add_generation_prompt: bool = True) -> str:
        """Without a generation prompt, the model goes on with the last message. A system message that the template
        refuses joins the first question."""
        assert self.encoder
        try:
            text = self.encoder.render(chat_history, add_generation_prompt)
        except RefusedError:
            system, question, *rest = chat_history
            if system["role"] != "system":
                raise
            joined = question | {"content": f"{system['content']}\n\n{question['content']}"}
            text = self.encoder.render([joined, *rest], add_generation_prompt)
        if add_generation_prompt:
            return text
        begun = chat_history[-1]["content"]
        begun = begun if begun in text else begun.strip()  # some templates trim it
        return text[: text.rindex(begun) + len(begun)]

    @property
    def eot_token_id(self) -> int | None:
        return self._tokenizer.eos_id

    @property
    def prefix_token_id(self) -> int:
        return next((id for id in (self._tokenizer.bos_id, self._tokenizer.eos_id) if id is not None), 0)

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **_: Any) -> list[int]:
        ids = self._tokenizer.encode(string)
        return ids if add_special_tokens is False or ids[:1] == self._start else self._start + ids

    def _last(self, ids: list[int], count: int) -> list[int]:
        self.cut_prompts += len(ids) > count
        return ids[-count:]

    def _loglikelihood_tokens(self, requests: Sequence[Any], **_: Any) -> list[tuple[float, bool]]:
        lengths = [len(answer) for _, _, answer in requests]
        if max(lengths, default=0) > self._length:
            raise SettingsError(
                f"A task has an answer of {max(lengths):,} tokens, over eval_task_length={self._length}."
            )
        sequences = [
            self._last((context or [self.prefix_token_id]) + answer, self._length + 1)
            for _, context, answer in requests
        ]
        return self._predictor.likelihoods(sequences, lengths)

    def loglikelihood_rolling(self, requests: Sequence[Any], disable_tqdm: bool = False) -> list[float]:
        windows, totals = [], [0.0] * len(requests)
        for number, request in enumerate(requests):
            tokens = self._tokenizer.encode(request.args[0])
            rolling = get_rolling_token_windows(tokens, self.prefix_token_id, self._length, context_len=1)
            windows += [(number, *make_disjoint_window(each)) for each in rolling]
        for (number, *_), (log_p, _) in zip(windows, self._loglikelihood_tokens(windows), strict=True):
            totals[number] += log_p
        return totals

    def _continued(self, contexts: list[str], given: dict[str, Any]) -> list[str]:
        options = normalize_gen_kwargs(given)
        most, until = options["max_gen_toks"], options["until"]
        if self.encoder and self.encoder.end_id is None:  # then a turn ends on plain text
            until = [*until, self.encoder.ending]
        if most >= self._length:
            raise SettingsError(
                f"A task generates up to {most} tokens, which eval_task_length={self._length} cannot hold."
            )
        for name, neutral in _UNSUPPORTED_OPTIONS.items():
            if options.get(name, neutral) != neutral and (options["do_sample"] or not name.startswith("top_")):
                raise SettingsError(f"A task generates with {name}, and Headrace samples only by temperature.")
        prompts = [
            self._last(self.tok_encode(context), self._length - most) or [self.prefix_token_id] for context in contexts
        ]
        marks = self._tokenizer.special_tokens
        end_ids = self._end_ids | {marks[stop] for stop in until if stop in marks}

        def has_stop_string(new: list[int]) -> bool:
            text = self._tokenizer.decode(new)
            return any(stop and stop in text for stop in until)

        how = Sampling(most, options.get("temperature", 0))
        pairs = zip(prompts, self._predictor.continuations(prompts, how, end_ids, has_stop_string), strict=True)
        return [postprocess_generated_text(continuation_text(self._tokenizer, *each), until, None) for each in pairs]

    def generate_until(self, requests: Sequence[Any], disable_tqdm: bool = False) -> list[str]:
        alike: dict[str, list[int]] = {}
        for number, request in enumerate(requests):
            alike.setdefault(json.dumps(request.args[1], sort_keys=True), []).append(number)
        answers: dict[int, str] = {}
        for options, numbers in alike.items():
            texts = self._continued([requests[number].args[0] for number in numbers], json.loads(options))
            answers |= zip(numbers, texts, strict=True)
        return [answers[number] for number in range(len(requests))]


def _metrics(result: dict[str, Any]) -> dict[str, float]:
    """lm-eval writes `acc,none` for the metric `acc` with no filter."""
    numbers = {key: value for key, value in result.items() if "," in key and isinstance(value, int | float)}
    return {key.removesuffix(",none"): float(value) for key, value in numbers.items() if math.isfinite(value)}


def _results(model: HarnessModel, manager: Any, name: str) -> dict[str, Any]:
    """With the seeds of `simple_evaluate`, which would also ask git and torch about the machine."""
    random.seed(0)
    np.random.seed(1234)
    loaded = manager.load([name])
    for task in loaded["tasks"].values():
        task.set_config(key="num_fewshot", value=task.get_config("num_fewshot") or 0)
        task.set_fewshot_seed(seed=1234)
    chat = {"apply_chat_template": bool(model.encoder), "fewshot_as_multiturn": True}
    return dict(lm_eval.evaluate(model, loaded, log_samples=True, bootstrap_iters=1000, **chat))


def _by_example(results: dict[str, Any]) -> dict[str, ExampleScores]:
    """The metrics that are means over examples, pooled over a group's tasks, and then each task's others."""
    means: dict[str, ExampleScores] = {}
    others: dict[str, ExampleScores] = {}
    for task, samples in results["samples"].items():
        columns: dict[tuple[str, str], list[Any]] = {}
        for sample in samples:
            for metric in sample["metrics"]:
                columns.setdefault((metric, sample["filter"]), []).append(sample[metric])
        figures = _metrics(results["results"][task])
        for (metric, filter), values in columns.items():
            name = f"{metric},{filter}".removesuffix(",none")
            if name not in figures:
                continue
            is_higher = results["higher_is_better"][task].get(metric) is not False
            are_numbers = all(isinstance(each, int | float | np.number | np.bool_) for each in values)
            if are_numbers and math.isclose(statistics.fmean(values), figures[name], abs_tol=1e-9):
                pooled = (*(means[name].examples if name in means else ()), *map(float, values))
                means[name] = ExampleScores(value=statistics.fmean(pooled), higher_is_better=is_higher, examples=pooled)
            else:
                label = f"{name} of {task}" if len(results["samples"]) > 1 else name
                others[label] = ExampleScores(value=figures[name], higher_is_better=is_higher, examples=())
    return means | others


def run_tasks(predictor: Predictor, config: RunConfig) -> dict[str, TaskResult]:
    """On the model at `load_parameters_path`, whose weights the predictor has."""
    config = as_tasks_see_it(config, predictor.tokenizer)
    model, options, found = HarnessModel(predictor, config), config.training, {}
    keys = task_keys(config)
    with loaded_tasks(options.eval_tasks, options.eval_task_path) as manager, contextlib.redirect_stdout(sys.stderr):
        for name in options.eval_tasks:
            model.cut_prompts = 0
            with naming_the_task(name):
                results = _results(model, manager, name)
            if model.cut_prompts:
                log.warning(
                    "%s",
                    f"In {name}, {counted(model.cut_prompts, 'prompt')} lost the start that the context cannot hold.",
                )
            figures = {task: _metrics(result) for task, result in results["results"].items()}
            found[name] = TaskResult(key=keys[name], figures=figures, metrics=_by_example(results))
    return found
