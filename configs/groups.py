"""The groups of settings that no library part owns."""

import re
from typing import Annotated, Any, Literal, Self

import pydantic
from pydantic import Field

from headrace.datasets.options import PathText
from headrace.schema import Added, ChangedDefault, Options, Role

# What goes with a cosine schedule, and all that releases up to 0.2.0 knew.
USUAL_RATE, USUAL_WARMUP, USUAL_FINAL_SHARE, USUAL_WEIGHT_DECAY = 3e-4, 0.1, 0.1, 0.1
USUAL_MOMENTUM = 0.9


def _minus_one_is_unset(value: Any) -> Any:
    return None if str(value).strip() == "-1" else value


# MaxText writes -1 where we leave a count unset.
Count = Annotated[Annotated[int, Field(ge=1)] | None, pydantic.BeforeValidator(_minus_one_is_unset)]
CountFromZero = Annotated[Annotated[int, Field(ge=0)] | None, pydantic.BeforeValidator(_minus_one_is_unset)]
Attention = Literal["autoselected", "dot_product", "flash"]
RematPolicy = Literal["", "none", "minimal", "full", "auto"]
Schedule = Literal["linear", "cosine", "wsd"]
LauncherName = Literal["local", "queued_resource", "compute_engine", "kubernetes", "slurm"]
TrackerName = Literal["mlflow", "wandb"]


class OutputOptions(Options):
    """Where a run is kept."""

    run_name: Annotated[str, Role.EXECUTION | Role.PLACEMENT] = ""
    """The run's folder. The same name again resumes. Unset: the Run Name of Prefect's form, or a new name."""
    base_output_directory: Annotated[PathText, Role.EXECUTION | Role.PLACEMENT] = Field(default="runs", min_length=1)
    """Holds the run folders, on disk or in a bucket."""
    cache_dir: Annotated[PathText, Role.EXECUTION] = ""
    """Shared by runs and machines. Unset: `.cache` under `base_output_directory`."""
    model_name: Annotated[str, Role.EXECUTION | Role.PLACEMENT] = Field(default="default", min_length=1, max_length=100)
    """Names the model across runs, in the registry. Unlike MaxText's, it chooses no architecture."""
    trackers: Annotated[tuple[TrackerName, ...], Role.EXECUTION, Added(())] = ()
    """Also send the settings, metrics and summary to these. Each needs the extra of its name."""
    report_text: Annotated[bool, Role.EXECUTION, Added(False)] = False
    """Let reports, summaries, artifacts and trackers quote documents and the model's sample, with any secrets."""

    @pydantic.field_validator("run_name", "model_name")
    @classmethod
    def _is_one_folder(cls, name: str) -> str:
        name = name.rstrip("/")
        if re.search(r"^\.|[/\\#?*\[\]\x00-\x1f]", name) or len(name.encode()) > 200:
            raise ValueError("it names a folder: at most 200 bytes, no leading dot, and none of / \\ # ? * [ ]")
        return name


class PipelineOptions(Options):
    """How documents become batches."""

    dataset_type: Annotated[Literal["grain", "tfds"], Role.ORDER] = "grain"
    """`tfds` reads through tf.data, to compare with before moving to Grain."""
    max_target_length: Annotated[int, Role.ORDER | Role.COMPILED | Role.SCORING | Role.BATCH] = Field(
        default=2048, ge=2, le=1 << 20
    )
    """Tokens in a row."""
    add_bos: Annotated[bool, Role.ORDER | Role.SCORING] = True
    """Start each document with the tokenizer's BOS token, if it has one."""
    add_eos: Annotated[bool, Role.ORDER | Role.SCORING] = True
    """End each document with the tokenizer's EOS token."""
    packing: Annotated[bool, Role.ORDER | Role.SCORING | Role.BATCH] = True
    """Put several documents in a row. Preference pairs are never packed."""
    use_truncation: Annotated[bool, Role.ORDER | Role.SCORED_TOKENS] = False
    """Keep only the first row of a long document, and report the loss. Otherwise it continues in other rows."""
    enable_data_shuffling: Annotated[bool, Role.ORDER] = True
    """False keeps file order."""
    data_shuffle_seed: Annotated[int, Role.ORDER] = Field(default=0, ge=0)
    """Decides the order of the data, together with the lanes."""
    data_lanes: Annotated[Count, Role.ORDER] = None
    """Independent streams that fill a batch; divides the global batch size. Unset: by the data's size."""
    grain_worker_count: Annotated[CountFromZero, Role.EXECUTION] = None
    """Threads that tokenize, on each host. It never changes the batches. Unset: one a core, up to 16."""
    pretokenize: Annotated[bool, Role.ORDER] = False
    """Tokenize the training data once, into the cache."""


class ModelOptions(Options):
    """A decoder, by default like Llama. With `load_parameters_path`, the shape is that model's."""

    load_parameters_path: Annotated[PathText, Role.MODEL | Role.TOKENIZER] = ""
    """Start from an earlier run's folder, one of its checkpoints, or a Hugging Face folder or hub name."""
    load_full_state_path: Annotated[PathText, Role.MODEL | Role.TOKENIZER, Added("")] = ""
    """Branch from a run's checkpoint, with its optimizer, step and place in the data, such as for a cooldown."""
    lora_rank: Annotated[int | None, Role.MODEL | Role.COMPILED, Added(None)] = Field(default=None, ge=1, le=1024)
    """Freeze the starting model and train [LoRA adapters](lora.md) of this rank. Unset: all weights are trained."""
    lora_alpha: Annotated[float | None, Role.MODEL, Added(None)] = Field(default=None, gt=0)
    """An adapter is scaled by this over its rank. Unset: that of an adapter that is continued, or else 32."""
    base_emb_dim: Annotated[int, Role.MODEL] = Field(default=2048, ge=1)
    """The model's width."""
    base_num_decoder_layers: Annotated[int, Role.MODEL] = Field(default=16, ge=1)
    """The model's depth."""
    base_num_query_heads: Annotated[int, Role.MODEL] = Field(default=16, ge=1)
    """Attention heads."""
    base_num_kv_heads: Annotated[Count, Role.MODEL] = None
    """Key and value heads; divides the query heads. Unset: as many as those."""
    head_dim: Annotated[int, Role.MODEL] = Field(default=128, ge=2, multiple_of=2)
    """The width of a head."""
    base_mlp_dim: Annotated[int, Role.MODEL] = Field(default=7168, ge=1)
    """The hidden width of the SwiGLU layer."""
    logits_via_embedding: Annotated[bool, Role.MODEL] = False
    """Tie the output layer to the embedding."""
    rope_max_timescale: Annotated[float, Role.MODEL] = Field(default=10_000, gt=1)
    """RoPE's base, theta."""
    normalization_layer_epsilon: Annotated[float, Role.MODEL] = Field(default=1e-5, gt=0)
    """Of RMSNorm."""
    dtype: Annotated[Literal["bfloat16", "float32"], Role.OPTIMIZATION | Role.COMPILED | Role.SCORING] = "bfloat16"
    """Of the computation and of LoRA's frozen base. What is trained, and the optimizer's state, are float32."""
    attention: Annotated[Attention, Role.OPTIMIZATION | Role.COMPILED] = "autoselected"
    """`dot_product` is plain attention. The others take a [fused kernel](gpu.md#attention) wherever there is one."""
    remat_policy: Annotated[RematPolicy, Role.EXECUTION | Role.COMPILED, ChangedDefault("full")] = ""
    """What is computed twice: nothing, all but the products, or each layer. Unset: `auto` on a GPU, and else `full`."""
    init_weights_seed: Annotated[int, Role.MODEL] = Field(default=0, ge=0, lt=1 << 32)
    """Decides the starting weights."""
    init_scale: Annotated[float | None, Role.MODEL, Added(1.0)] = Field(default=None, gt=0)
    """Scales new matrices, other than the embedding. Unset: by [the recipe](training.md#the-recipe)."""

    @pydantic.model_validator(mode="after")
    def _check_model(self) -> Self:
        if self.load_parameters_path and self.load_full_state_path:
            raise ValueError("load_parameters_path and load_full_state_path are both set; give one")
        if self.lora_alpha and not self.lora_rank:
            raise ValueError("lora_alpha needs lora_rank")
        if self.base_num_query_heads % (self.base_num_kv_heads or 1):
            raise ValueError(
                f"base_num_kv_heads={self.base_num_kv_heads} does not divide "
                f"base_num_query_heads={self.base_num_query_heads}"
            )
        return self

    def chooses_its_plan(self, on_gpus: bool) -> bool:
        return self.remat_policy == "auto" or (on_gpus and not self.remat_policy)

    @property
    def starting_model(self) -> str:
        return self.load_full_state_path or self.load_parameters_path


class TrainingOptions(Options):
    """How long to train, and how. With neither `steps` nor `num_epoch`, one epoch."""

    steps: Annotated[Count, Role.OPTIMIZATION | Role.DURATION] = None
    """Stop after this many steps. Alone, the data repeats as needed."""
    num_epoch: Annotated[Count, Role.OPTIMIZATION | Role.DURATION] = None
    """Stop after this many passes over the data."""
    per_device_batch_size: Annotated[float | None, Role.OPTIMIZATION | Role.COMPILED | Role.BATCH] = Field(
        default=None, gt=0
    )
    """Rows for each device and accumulation step. With neither batch size, 8, or fewer to tune on a small set."""
    global_batch_size: Annotated[Count, Role.ORDER | Role.COMPILED | Role.BATCH] = None
    """Rows in a step, over all devices and accumulation steps. Instead of `per_device_batch_size`."""
    gradient_accumulation_steps: Annotated[int, Role.OPTIMIZATION | Role.COMPILED | Role.BATCH] = Field(default=1, ge=1)
    """Cut each step's batch into this many parts, weighted by their tokens."""
    opt_type: Annotated[
        Literal["adamw", "muon"] | None, Role.OPTIMIZER | Role.COMPILED, Added("adamw"), ChangedDefault("adamw")
    ] = None
    """Muon trains the layers' matrices, and AdamW the rest. Unset: `muon` for new weights, and else `adamw`."""
    learning_rate: Annotated[float | None, Role.OPTIMIZATION, ChangedDefault(USUAL_RATE)] = Field(default=None, ge=0)
    """The peak. Unset: by [the recipe](training.md#the-recipe), or 2e-5 for a trained model, 1e-6 with DPO."""
    lr_schedule_type: Annotated[Schedule | None, Role.OPTIMIZATION, ChangedDefault("cosine")] = None
    """The decay; `wsd` is constant and then linear. Unset: `linear` for new weights, and else `cosine`."""
    learning_rate_schedule_steps: Annotated[Count, Role.OPTIMIZATION] = None
    """Unset: `steps`, or an estimate of the epochs' steps. Past it, the last rate holds."""
    warmup_steps_fraction: Annotated[float | None, Role.OPTIMIZATION, ChangedDefault(USUAL_WARMUP)] = Field(
        default=None, ge=0, le=1
    )
    """The share of the schedule that warms up. Unset: 0.1, and for new weights at most 200 steps."""
    min_warmup_steps: Annotated[CountFromZero, Role.OPTIMIZATION, Added(0)] = None
    """The warm-up is at least this long. Unset: 20 from a trained model if no rate is set, and else 0."""
    wsd_decay_steps_fraction: Annotated[float, Role.OPTIMIZATION] = Field(default=0.1, ge=0, le=1)
    """The share of a `wsd` schedule that decays."""
    learning_rate_final_fraction: Annotated[float | None, Role.OPTIMIZATION, ChangedDefault(USUAL_FINAL_SHARE)] = Field(
        default=None, ge=0, le=1
    )
    """Where the decay ends, as a share of the peak. Unset: 0 if it is `linear`, and else 0.1."""
    adam_b1: Annotated[float | None, Role.OPTIMIZATION, ChangedDefault(USUAL_MOMENTUM)] = Field(
        default=None, ge=0, lt=1
    )
    """The decay of the mean gradient, for AdamW and for Muon. Unset: 0.9, or 0.8 in a short run from new weights."""
    adam_b2: Annotated[float, Role.OPTIMIZATION] = Field(default=0.95, ge=0, lt=1)
    """AdamW's decay of the mean squared gradient."""
    adam_eps: Annotated[float, Role.OPTIMIZATION] = Field(default=1e-8, gt=0)
    """AdamW's epsilon."""
    adam_weight_decay: Annotated[float | None, Role.OPTIMIZATION, ChangedDefault(USUAL_WEIGHT_DECAY)] = Field(
        default=None, ge=0
    )
    """Of all weights but the norms' scales. Unset: 0.1, and more for new weights on data that repeats."""
    gradient_clipping_threshold: Annotated[float, Role.OPTIMIZATION] = Field(default=1.0, ge=0)
    """The largest global gradient norm; 0 turns clipping off."""
    rehearse_chat: Annotated[bool | Literal["auto"] | None, Role.OPTIMIZATION, Added(False)] = None
    """[Rehearse](chat.md#rehearsal) the model's own answers; `auto` if it is a chat model. Unset: mostly `auto`."""
    dpo_beta: Annotated[float, Role.OPTIMIZATION | Role.SCORING] = Field(default=0.1, gt=0)
    """How strongly DPO holds to the starting model."""
    eval_interval: Annotated[CountFromZero, Role.OUTPUTS] = None
    """Also evaluate every so many steps. A run always evaluates at its end."""
    eval_steps: Annotated[CountFromZero, Role.OUTPUTS | Role.SCORED_TOKENS] = None
    """The most batches in an evaluation. Unset: all of the data."""
    eval_tasks: Annotated[tuple[str, ...], Role.OUTPUTS | Role.EVAL_DATA, Added(())] = ()
    """lm-eval's tasks to run on the finished model. They need the `eval` extra."""
    eval_task_path: Annotated[PathText, Role.OUTPUTS, Added("")] = ""
    """A folder with your own tasks, as lm-eval's YAML files."""
    apply_chat_template: Annotated[bool | None, Role.OUTPUTS, Added(None)] = None
    """Put a task's prompts through the chat template. Unset: if Headrace has trained the model on conversations."""
    eval_task_length: Annotated[Count, Role.OUTPUTS, Added(None)] = None
    """The most tokens of a task's prompt with its answer. Unset: the model's own context length."""
    skip_step_on_spikes: Annotated[bool, Role.EXECUTION | Role.RECOVERY, Added(False)] = True
    """False trains on a step whose loss or gradient is far above the recent ones, as data in sorted order may need."""
    max_rollbacks: Annotated[int, Role.EXECUTION | Role.RECOVERY, Added(0)] = Field(default=3, ge=0, le=16)
    """How often a run goes back to a checkpoint after a lasting spike, before it fails."""
    enable_checkpointing: Annotated[bool, Role.OUTPUTS] = True
    """False saves no model at all."""
    checkpoint_period: Annotated[int, Role.OUTPUTS] = Field(default=1000, ge=1)
    """Steps between checkpoints. One is also saved at the end and on a preemption notice."""
    checkpoint_seconds: Annotated[float, Role.EXECUTION, Added(0.0)] = Field(default=600, ge=0)
    """Also save once the last checkpoint is this old, which bounds what a spot machine can lose. 0: never."""
    max_num_checkpoints_to_keep: Annotated[Count, Role.OUTPUTS] = 3
    """Older checkpoints are removed, but never the last sound one. Unset: all are kept."""
    enable_tensorboard: Annotated[bool, Role.OUTPUTS] = True
    """Write TensorBoard events into the run folder."""
    profiler: Annotated[Literal["", "xplane"], Role.EXECUTION, Added("")] = ""
    """`xplane` writes a trace of a few steps into the run's `tensorboard` folder, for XProf."""
    skip_first_n_steps_for_profiler: Annotated[int, Role.EXECUTION, Added(1)] = Field(default=1, ge=0)
    """The trace begins so many steps after the job starts or resumes."""
    profiler_steps: Annotated[int, Role.EXECUTION, Added(5)] = Field(default=5, ge=1)
    """The steps in the trace."""
    sample_prompt: Annotated[str, Role.OUTPUTS] = "The"
    """The trained model continues or, with `use_sft`, answers this, as the run's sample. Empty: none."""

    @pydantic.model_validator(mode="after")
    def _check_batch(self) -> Self:
        if self.per_device_batch_size and self.global_batch_size:
            raise ValueError("per_device_batch_size and global_batch_size are both set; give one")
        if (self.global_batch_size or 0) % self.gradient_accumulation_steps:
            raise ValueError(
                f"gradient_accumulation_steps={self.gradient_accumulation_steps} does not divide "
                f"global_batch_size={self.global_batch_size}"
            )
        return self

    @property
    def peak_rate(self) -> float:
        return USUAL_RATE if self.learning_rate is None else self.learning_rate

    @property
    def warmup_share(self) -> float:
        return USUAL_WARMUP if self.warmup_steps_fraction is None else self.warmup_steps_fraction

    @property
    def final_share(self) -> float:
        if self.learning_rate_final_fraction is not None:
            return self.learning_rate_final_fraction
        return 0.0 if self.lr_schedule_type == "linear" else USUAL_FINAL_SHARE

    @property
    def momentum(self) -> float:
        return USUAL_MOMENTUM if self.adam_b1 is None else self.adam_b1

    @property
    def weight_decay(self) -> float:
        return USUAL_WEIGHT_DECAY if self.adam_weight_decay is None else self.adam_weight_decay

    @property
    def epochs(self) -> int | None:
        """None: as many as `steps` needs."""
        return self.num_epoch or (None if self.steps else 1)


class ComputeOptions(Options):
    """Where the job runs."""

    launcher: Annotated[LauncherName, Role.EXECUTION | Role.PLACEMENT] = "local"
    """This machine; TPUs from the Cloud TPU API (v4, v5e) or Compute Engine (v5p, v6e); or a cluster."""
    hosts: Annotated[int, Role.EXECUTION | Role.PLACEMENT] = Field(default=1, ge=1, le=64)
    """Local processes under `jax.distributed`; or under Slurm, whole nodes, if `accelerator_type` is unset."""
    accelerator_type: Annotated[str, Role.EXECUTION | Role.COMPILED | Role.PLACEMENT] = ""
    """A TPU slice, such as v5p-8, v5litepod-16 or v6e-256; or GPUs by kind and count, such as h100-8."""
    ici_data_parallelism: Annotated[int, Role.EXECUTION | Role.COMPILED] = 1
    """Devices that hold a whole copy of the weights each. One of the three axes may be -1: all that are left."""
    ici_fsdp_parallelism: Annotated[int, Role.EXECUTION | Role.COMPILED] = -1
    """Devices that share both the batch and the weights."""
    ici_tensor_parallelism: Annotated[int, Role.EXECUTION | Role.COMPILED] = 1
    """Devices that share each layer's heads and hidden width."""
    ray_address: Annotated[str, Role.EXECUTION] = ""
    """Validate and pretokenize on this Ray cluster; `local` starts one. Unset: in local processes."""
    max_retries: Annotated[int, Role.EXECUTION] = Field(default=3, ge=0)
    """How often a flow tries a stage again after a storage or network fault."""
    max_preemptions: Annotated[int, Role.EXECUTION] = Field(default=10, ge=0)
    """How often a job that was preempted, killed or hung is resumed. A new checkpoint starts the count anew."""
    stall_timeout_seconds: Annotated[float, Role.EXECUTION] = Field(default=1800, gt=0)
    """A job that shows no progress for this long counts as hung."""
    heartbeat_timeout_seconds: Annotated[float, Role.EXECUTION] = Field(default=180, gt=0)
    """A host that is silent for this long counts as lost."""

    @pydantic.model_validator(mode="after")
    def _check_mesh(self) -> Self:
        if self.mesh_axes.count(-1) > 1 or any(size < 1 and size != -1 for size in self.mesh_axes):
            raise ValueError("each ici_*_parallelism is at least 1, and at most one of them is -1")
        return self

    @property
    def mesh_axes(self) -> tuple[int, int, int]:
        return self.ici_data_parallelism, self.ici_fsdp_parallelism, self.ici_tensor_parallelism
