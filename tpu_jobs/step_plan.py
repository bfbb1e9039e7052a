"""How a step is computed: what is recomputed, in how many parts, and on which mesh. It never changes the result."""

from typing import Annotated, Self

from configs.run_config import RunConfig
from headrace.errors import SettingsError, counted
from headrace.schema import Added, Frozen, Stored

SAFE_POLICY = "full"


class StepPlan(Frozen):
    remat_policy: str
    gradient_accumulation_steps: int
    mesh: tuple[int, int, int]
    """Data, FSDP and tensor parallelism."""
    gathers_once: bool = False
    """Each chip holds all weights during a step, so that accumulation repeats no collective."""

    @classmethod
    def as_set(cls, config: RunConfig) -> Self:
        """For `auto`, the plan that needs the least memory."""
        policy = SAFE_POLICY if config.model.remat_policy in ("", "auto") else config.model.remat_policy
        parts = config.training.gradient_accumulation_steps
        return cls(remat_policy=policy, gradient_accumulation_steps=parts, mesh=config.compute.mesh_axes)

    def __str__(self) -> str:
        axes = zip(("data", "FSDP", "tensor"), self.mesh, strict=True)
        mesh = " and ".join(name for name, size in axes if size != 1) or "no"
        parts = counted(self.gradient_accumulation_steps, "accumulation step")
        gathered = ", weights gathered once" if self.gathers_once and self.mesh[1] != 1 else ""
        return f"remat_policy={self.remat_policy}, {parts}, {mesh} parallelism{gathered}"


class ChosenPlan(Frozen):
    """What compiling ahead of the job has chosen, and the devices for which it holds."""

    plan: StepPlan
    device_kind: str
    devices: int
    default_flags: Annotated[bool, Added(True)] = True
    """False if the compiler failed with the generation's flags."""


class Verdict(Stored):
    """What the compiler says of one plan."""

    accelerator_type: str
    fits: bool
    bytes_per_device: int
    bytes_available: int
    plan: Annotated[StepPlan | None, Added(None)] = None
    estimated_cycles: Annotated[int | None, Added(None)] = None
    """For one chip and step, as are the bytes. None where the compiler gave no estimate, or no program."""
    collective_bytes: Annotated[int | None, Added(None)] = None
    device_kind: Annotated[str, Added("")] = ""
    devices: Annotated[int, Added(0)] = 0
    default_flags: Annotated[bool, Added(True)] = True
    is_the_smallest: Annotated[bool, Added(False)] = False
    """Of the plans of `remat_policy=auto`, where none has a margin."""

    def __str__(self) -> str:
        verdict = "fits" if self.fits else "does not fit"
        need, have = (f"{size / (1 << 30):.2f} GiB" for size in (self.bytes_per_device, self.bytes_available))
        return f"The step {verdict} {self.accelerator_type}: it needs {need} on each device, of {have}."

    def cost_in_words(self) -> str:
        if self.collective_bytes is None:
            return "Its cost could not be read from the compiler's output."
        cycles = f"an estimated {self.estimated_cycles / 1e9:.3g} billion cycles and " if self.estimated_cycles else ""
        return f"For each chip it takes {cycles}{self.collective_bytes / 1e9:,.2f} GB in collectives."

    def as_chosen(self) -> ChosenPlan | None:
        if not self.plan:
            return None
        return ChosenPlan(
            plan=self.plan, device_kind=self.device_kind, devices=self.devices, default_flags=self.default_flags
        )

    def require_fits(self) -> None:
        if self.fits:
            return
        if self.is_the_smallest:
            raise SettingsError(
                f"{self} No plan needs less. Take more or larger devices, a smaller model or a shorter "
                "max_target_length, or tune a trained model with lora_rank."
            )
        raise SettingsError(
            f"{self} Set remat_policy=auto, which cuts the batch into parts that fit; or take a smaller batch, or more "
            "or larger devices."
        )
