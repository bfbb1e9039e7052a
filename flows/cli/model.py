"""Commands about a model."""

import os
from typing import Annotated, Literal

from cyclopts import Parameter, validators

from flows.cli.output import Output, Settings, guarded_from_pruning, load_config, run_alone
from headrace.errors import SettingsError
from tasks.reports.description import text_table
from tasks.runners.progress import terminal_progress


def compile(*settings: Settings, hlo: str = "") -> Output:
    """Compile the training step for `accelerator_type` or this machine's GPUs: does it fit, and what will it cost?

    Args:
        hlo: A file for the compiled step's text.
    """
    from headrace import storage
    from tasks.starting.defaults import with_defaults
    from tasks.starting.starting_point import architecture
    from tpu_jobs.compiling.choosing import compile_for_slice
    from tpu_jobs.local_devices import attached_gpus

    config = with_defaults(load_config(settings))
    with terminal_progress("compile"):
        attached = None if config.compute.accelerator_type else attached_gpus(config)
        verdict, text, _ = compile_for_slice(config, architecture(config), target=attached)
    lines = [str(verdict), f"Its plan is {verdict.plan}.", verdict.cost_in_words()] if verdict.fits else []
    if hlo and text:
        storage.write(storage.absolute(hlo), text.encode())
        lines.append(f"Wrote {storage.absolute(hlo)}")
    return Output(verdict.model_dump(mode="json"), lines, verdict.require_fits)


def evaluate(model: str, /, *settings: Settings, against: str = "") -> Output:
    """Score a model on evaluation sets and lm-eval's tasks. With neither given, on its run's own sets.

    Args:
        model: A run's folder, one of its checkpoints, or a Hugging Face folder or hub name.
        against: Another model. Each set then gets the difference in bits per byte, with a 95% interval.
    """
    from configs.loader import given_settings
    from flows.chain import sets_to_score
    from tasks.evaluation.settings import scoring_configs
    from tasks.stages.evaluate import evaluate_model

    mine, theirs = scoring_configs(model, against, load_config(settings), given_settings(settings))
    with guarded_from_pruning(mine):
        evaluation, shown = run_alone(evaluate_model, mine, sets_to_score(mine), theirs)
    fields = {"model": mine.model.load_parameters_path, **evaluation._asdict()}
    del fields["recorded"]
    return Output(fields, [line for table in shown.tables for line in text_table(table)])


def generate(
    run_dir: str,
    /,
    *,
    prompt: Annotated[str, Parameter(allow_leading_hyphen=True)] = "",
    chat: bool = False,
    system: Annotated[str, Parameter(allow_leading_hyphen=True)] = "",
    max_tokens: Annotated[int, Parameter(validator=validators.Number(gte=1, lte=1 << 20))] = 64,
    temperature: Annotated[float, Parameter(validator=validators.Number(gte=0))] = 0.8,
    seed: Annotated[int, Parameter(validator=validators.Number(gte=0, lt=1 << 31))] = 0,
) -> Output:
    """Continue a prompt with a model, or with `--chat` answer it.

    Args:
        run_dir: A run's folder, one of its checkpoints, or a Hugging Face folder or hub name.
        prompt: The text to continue, or the user's message.
        chat: Apply the chat template, and stop at the end of the assistant's turn.
        system: With `--chat`, a system message to come first.
        max_tokens: Stop after so many new tokens, if the model has not ended the document.
        temperature: 0 is greedy.
        seed: The same seed gives the same sample.
    """
    if system and not chat:
        raise SettingsError("--system needs --chat.")
    if chat and not prompt:
        raise SettingsError("--chat needs the user's message as --prompt.")
    from tpu_jobs.accelerators import gpu_environment
    from tpu_jobs.local_devices import attached_gpu_bytes

    if memory_bytes := attached_gpu_bytes(load_config([])):
        os.environ.update(gpu_environment(memory_bytes))
    from tpu_jobs.huggingface.weight_loading import load_predictor
    from tpu_jobs.model.predictor import Sampling

    how = Sampling(max_tokens, temperature, seed)
    with terminal_progress("generate"):
        predictor, add_bos = load_predictor(run_dir)
        if not chat:
            continuation = predictor.continue_text(prompt, how, add_bos)
            return Output(continuation._asdict(), prompt + continuation.text)
        messages = [{"role": role, "content": text} for role, text in (("system", system), ("user", prompt)) if text]
        (answer,) = predictor.answers([messages], how)
    return Output(answer._asdict(), answer.text)


def export(
    run_dir: str,
    /,
    *,
    to: str,
    format: Literal["safetensors", "adapter", "gguf"] = "safetensors",
    dtype: Literal["float32", "bfloat16", "float16", "q8_0"] | None = None,
) -> Output:
    """Write a run's model as a folder that a server loads, once it has scored a few rows as the run does.

    Args:
        run_dir: A run's folder, one of its checkpoints, or like runs/NAME@champion.
        to: The folder to write, on disk or in a bucket.
        format: The whole model for transformers and vLLM, its LoRA adapter alone, or one file for llama.cpp and Ollama.
        dtype: Unset: float16 for GGUF, and else the model's own precision if that keeps what was trained, or float32.
    """
    from tasks.stages.export import export_model

    with terminal_progress("export"):
        done, _ = export_model.function(run_dir, to, format, dtype)
    return Output(done, f"Wrote {', '.join(done['files'])} to {done['path']}, in {done['dtype']}.")
