"""What one step costs one chip, by the compiler's own estimate."""

import collections
import math
import re
from collections.abc import Iterator
from typing import NamedTuple

from headrace.errors import HeadraceError
from tpu_jobs.model.kernels import LATER_CALLS

_COMPUTATION = re.compile(r"(ENTRY )?%?([\w.-]+) (?:\(.*\) -> .* )?\{")
_INSTRUCTION = re.compile(r"\s+(?:ROOT )?%?([\w.-]+) = (\(.*?\)|\S+) ([a-z][\w-]*)\((.*)")
_ARRAY = re.compile(r"\b(pred|[a-z]+(\d+)\w*)\[([\d,]*)\]")
_CALLED = re.compile(r"\b(?:calls|to_apply|body)=%?([\w.-]+)")
_CALLERS = ("while", "call", "fusion", "async-start")  # elsewhere, `to_apply` is only how two numbers are combined
_COLLECTIVES = ("all-gather", "all-reduce", "reduce-scatter", "all-to-all", "collective-permute")


class UnreadableProgramError(HeadraceError):
    pass


class Instruction(NamedTuple):
    name: str
    result: str  # its type, such as bf16[8,128]{1,0}, or a tuple of them
    opcode: str
    rest: str  # the operands, and then the attributes
    computation: dict[str, "Instruction"]  # the one that holds it

    def find(self, pattern: str) -> str | None:
        match = re.search(pattern, self.rest)
        return match[1] if match else None

    @property
    def operands(self) -> list["Instruction"]:
        names = re.findall(r"%([\w.-]+)", re.split(r"\), \w+=", self.rest)[0])
        return [self.computation[name] for name in names if name in self.computation]

    @property
    def sizes(self) -> list[int]:
        """Of its first array."""
        match = _ARRAY.search(self.result)
        return _sizes(match[3]) if match else []

    @property
    def bytes(self) -> int:
        return sum(math.prod(_sizes(sizes)) * int(bits or 8) // 8 for _, bits, sizes in _ARRAY.findall(self.result))

    @property
    def description(self) -> str:
        """Its type without layouts, and the place in the source that it came from."""
        origin = (self.find(r'op_name="([^"]*)"') or "").split("/")[-3:]
        return f"{self.opcode} {re.sub(r'{[^}]*}', '', self.result)[:60]} {'/'.join(origin)}".strip()


class Run(NamedTuple):
    instruction: Instruction
    times: int
    inside: tuple[Instruction, ...]  # the loops, calls and fusions around it


def _sizes(text: str) -> list[int]:
    return [int(size) for size in text.split(",") if size]


class Program:
    """The text of a compiled program: which instructions run, and how often."""

    def __init__(self, text: str) -> None:
        self._computations: dict[str, dict[str, Instruction]] = {}
        self._entry = ""
        current: dict[str, Instruction] = {}
        for line in text.splitlines():
            if match := _INSTRUCTION.match(line):
                current[match[1]] = Instruction(match[1], match[2], match[3], match[4], current)
            elif match := _COMPUTATION.fullmatch(line):
                current = self._computations[match[2]] = {}
                self._entry = match[2] if match[1] else self._entry
        if not self._entry:
            raise UnreadableProgramError("The compiled step's text has no entry computation.")

    def _trips(self, loop: Instruction) -> int:
        if known := loop.find(r'"known_trip_count":\{"n":"(\d+)"'):
            return int(known)
        if LATER_CALLS in loop.rest:  # the data decides, and mostly there are none
            return 0
        # Not every compiler notes it. JAX's loops count up from zero to a constant.
        for test in self._computations[loop.find(r"condition=%?([\w.-]+)") or ""].values():
            if test.opcode == "compare" and test.find(r"direction=(\w+)") == "LT":
                limit = test.operands[-1]
                if limit.opcode == "constant" and (count := limit.find(r"^(\d+)\)")):
                    return int(count)
        raise UnreadableProgramError(f"The compiled step does not say how often its loop {loop.name} runs.")

    def _runs(self, name: str, times: int, inside: tuple[Instruction, ...]) -> Iterator[Run]:
        for each in self._computations[name].values():
            yield Run(each, times, inside)
            if each.opcode in _CALLERS and (called := _CALLED.search(each.rest)):
                trips = self._trips(each) if each.opcode == "while" else 1
                yield from self._runs(called[1], times * trips, (*inside, each))

    def runs(self) -> Iterator[Run]:
        return self._runs(self._entry, 1, ())


class Cost(NamedTuple):
    """Each counter is by description. Kernels such as splash, and waits for collectives, have no estimate."""

    cycles: collections.Counter[str]
    collective_bytes: collections.Counter[str]


def _cycles(run: Run) -> int:
    if any(each.opcode == "fusion" for each in run.inside):  # the fusion's estimate covers it
        return 0
    return int(run.instruction.find(r'"estimated_cycles":"(\d+)"') or 0)


def _is_repeated_by_fusion(run: Run) -> bool:
    """A collective that is overlapped with other work stands in each of the fusions that it spans."""
    fusions = [each for each in run.inside if each.opcode == "fusion"]
    spans = any(each.find(r"calls=%?(async_collective_fusion)") for each in fusions)
    return spans or any(each.name.startswith("async-collective-done") for each in fusions)


def _moved_bytes(instruction: Instruction) -> int:
    """The whole array: what a gather gives, and what a scatter takes."""
    kind = instruction.opcode.removesuffix("-done")
    if kind not in _COLLECTIVES:
        return 0
    start = instruction if kind == instruction.opcode else instruction.operands[0]
    if start.find(r"replica_groups=(\{\{\d+\}|\[\d+,1\])"):  # each device alone, as over an axis of size 1
        return 0
    taken = sum(each.bytes for each in start.operands) if start.opcode.startswith(kind) else 0
    return max(instruction.bytes, taken)


def cost_of(text: str) -> Cost:
    cost = Cost(collections.Counter(), collections.Counter())
    for run in Program(text).runs():
        if cycles := _cycles(run):
            cost.cycles[run.instruction.description] += run.times * cycles
        if (moved := _moved_bytes(run.instruction)) and not _is_repeated_by_fusion(run):
            cost.collective_bytes[run.instruction.description] += run.times * moved
    return cost
