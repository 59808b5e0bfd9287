"""Putting the cases through real CANN: `atc --singleop` compiles them, and `msopst` runs them on an NPU.

Single operators never meet ATC's parsers, so a tiny model of each framework is compiled too.
"""

import json
import os
import re
import shlex
import shutil
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tbe_ops.core.accuracy import Accuracy
from tbe_ops.core.chips import Chip
from tbe_ops.core.formats import Tensor
from tbe_ops.deploy import atc
from tbe_ops.deploy.cases import ChipCase, cases_folder, singleop_entry, write_json
from tbe_ops.deploy.custom_opp_path import CUSTOM_PATH
from tbe_ops.deploy.diagnosis import explain, summarise
from tbe_ops.deploy.tiny_models import graph_def, model_cases, onnx_model
from tbe_ops.deploy.toolkit import TimeLimitError, find_tool, run_tool
from tbe_ops.operators.judging import judge

# A device's row in `npu-smi info` starts with its number and its model, as in "| 0     910B2".
_DEVICE_ROW = re.compile(r"^\|\s*(\d+)\s+(?:Ascend)?(\d{3}[A-Za-z_][\w-]*|(?<=Ascend)910)\s", re.MULTILINE)
# An Atlas A3 is just "Ascend910" there. Its board has the rest of the name, as in "NPU Name : 9392".
_BOARD_MODEL = re.compile(r"NPU Name\s*:\s*(\d+)")

_KEEP_DTYPES = "--precision_mode=must_keep_origin_dtype"  # by default ATC turns float32 into float16
VECTOR_CORES = "TBE_OPS_VECTOR_CORES"  # read by impl/products/tiling.py
HANG_ADVICE = f"A product with both Vector cores may hang; {VECTOR_CORES}=1 builds the plainer variant"
_NPU_SMI_SECONDS = 60
_TIME_ADVICE = "If this machine is only slow, raise --timeout. After a kernel hangs, the NPU may need a reset."


class Batch(NamedTuple):
    """The cases that share one start of a tool."""

    chip: Chip
    cases: list[ChipCase]
    vector_cores: int | None  # if the kernel has a variant for each number


class _ToolRun(NamedTuple):
    status: int | None  # None if it was stopped at the time limit
    log: Path
    fault: str  # with the advice, what to say if it left no result
    advice: list[str]


@dataclass
class Outcome:
    case: ChipCase
    chip: Chip
    vector_cores: int | None = None  # if the kernel has a variant for each number
    compiled: bool = False
    accuracy: Accuracy | None = None  # once it has run
    faults: list[str] = field(default_factory=list)
    advice: list[str] = field(default_factory=list)
    log: Path | None = None  # of the last tool that had it


@dataclass
class ModelOutcome:
    soc: str
    framework: str
    operators: list[str]
    faults: list[str]
    advice: list[str]
    log: Path


def find_npu() -> str | None:
    """The chip of this machine's first NPU, by the name that its driver gives."""
    tool = shutil.which("npu-smi")
    if tool is None:
        return None
    status, printed = run_tool([tool, "info"], seconds=_NPU_SMI_SECONDS)
    row = _DEVICE_ROW.search(printed) if status == 0 else None
    if row is None:
        return None
    device, model = row.groups()
    if model == "910":
        _, printed = run_tool([tool, "info", "-t", "board", "-i", device, "-c", "0"], seconds=_NPU_SMI_SECONDS)
        if board := _BOARD_MODEL.search(printed):
            model += f"_{board[1]}"
    return f"Ascend{model}"


def batches(served: Sequence[tuple[Chip, Sequence[ChipCase]]]) -> list[Batch]:
    """bfloat16 goes apart, as msopst needs TensorFlow for it.

    A Cube kernel for a split chip has two variants. That with both Vector cores has no precedent and might hang the
    NPU, so it comes after everything else.
    """
    grouped: dict[tuple[str, str, bool, int | None], Batch] = {}
    for chip, cases in served:
        for case in cases:
            declaration = case.operator.declaration
            for count in (1, 2) if chip.cube_vector_split and declaration.uses_cube else (None,):
                key = chip.name, declaration.stem, case.dtype == "bfloat16", count
                grouped.setdefault(key, Batch(chip, [], count)).cases.append(case)
    return sorted(grouped.values(), key=lambda batch: batch.vector_cores == 2)


class Checker:
    """Uses a built package where it lies, so that CANN's own folders stay as they are. Logs go in `folder`."""

    def __init__(self, toolkit: Path, vendor: Path, folder: Path, seconds: float) -> None:
        """Each run of a tool may take `seconds`."""
        self._toolkit, self._vendor, self._folder, self._seconds = toolkit, vendor, folder, seconds
        self._variables = {
            CUSTOM_PATH: str(vendor),
            # msopst's build of its runner finds AscendCL through these two.
            "DDK_PATH": os.environ.get("DDK_PATH", str(toolkit)),
            "NPU_HOST_LIB": os.environ.get("NPU_HOST_LIB", str(toolkit / "runtime/lib64/stub")),
            # It calls atc by name.
            "PATH": os.pathsep.join([*os.get_exec_path(), str(find_tool(toolkit, "atc").parent)]),
        }

    def check(self, batch: Batch, *, run: bool) -> list[Outcome]:
        outcomes, first = [Outcome(case, batch.chip, batch.vector_cores) for case in batch.cases], batch.cases[0]
        name = f"{first.operator.name}_{first.dtype}" + "_plain" * (batch.vector_cores == 1)
        folder = self._folder / batch.chip.name / name
        # ATC is slow to start, and its exit status is only the last case's,
        # so each case gets its own run only after a failure. After a hang, each might take the whole limit again.
        if self._compile(outcomes, folder / "all").status is not None and not outcomes[0].compiled:
            for outcome in outcomes:
                self._compile([outcome], folder / outcome.case.name)
        compiled = [outcome for outcome in outcomes if outcome.compiled]
        if run and compiled:
            self._run(compiled, folder / "run")
        return outcomes

    def check_models(self, chip: Chip, cases: Sequence[ChipCase]) -> list[ModelOutcome]:
        chosen, outcomes = model_cases(cases), []
        for framework, name, encode in (("onnx", "model.onnx", onnx_model), ("tensorflow", "model.pb", graph_def)):
            folder = self._folder / chip.name / framework
            folder.mkdir(parents=True)
            (folder / name).write_bytes(encode(chosen))
            command = atc.model_command("atc", Path(name), framework, Path("model.om"), chip, atc.precision_options([]))
            ran = self._call("atc", command[1:], folder)
            compiled = ran.status == 0 and any(path.stat().st_size for path in folder.glob("*.om"))
            faults, advice = ([], []) if compiled else ([ran.fault], ran.advice)
            operators = [case.operator.name for case in chosen]
            outcomes.append(ModelOutcome(chip.name, framework, operators, faults, advice, ran.log))
        return outcomes

    def _compile(self, outcomes: Sequence[Outcome], folder: Path) -> _ToolRun:
        folder.mkdir(parents=True)
        write_json(folder / "singleop.json", [singleop_entry(outcome.case) for outcome in outcomes])
        options = ["--singleop=singleop.json", f"--soc_version={outcomes[0].chip.name}", "--output=models"]
        options.append(_KEEP_DTYPES)
        ran = self._call("atc", options, folder, outcomes[0].vector_cores)
        compiled = ran.status == 0 and len(list(folder.glob("models/*.om"))) >= len(outcomes)
        for outcome in outcomes:
            outcome.compiled, outcome.log = compiled, ran.log
            outcome.faults, outcome.advice = ([], []) if compiled else ([ran.fault], ran.advice)
        return ran

    def _run(self, outcomes: Sequence[Outcome], folder: Path) -> None:
        folder.mkdir()
        chip, stem = outcomes[0].chip, outcomes[0].case.operator.declaration.stem
        # msopst's -c takes at most 256 characters, so the chosen cases get a file of their own, beside their data.
        packaged = cases_folder(self._vendor, chip) / f"{stem}_msopst.json"
        case_file = packaged.with_name(f"{folder.parent.name}_chosen.json")
        names = {outcome.case.name for outcome in outcomes}
        write_json(case_file, [entry for entry in json.loads(packaged.read_bytes()) if entry["case_name"] in names])
        options = ["run", "-i", str(case_file), "-soc", chip.name, "-out", str(folder)]
        settings = folder.with_name("msopst.ini")
        settings.write_text(f'[RUN]\natc_singleop_advance_option = "{_KEEP_DTYPES}"\n', encoding="utf-8")
        options += ["-conf", str(settings)]
        for path in (*self._vendor.glob("testcases/**/*"), settings, settings.parent, folder):
            path.chmod(path.stat().st_mode & ~0o022)  # msopst refuses what others may write, as under umask 002
        ran = self._call("msopst", options, folder, outcomes[0].vector_cores)
        for outcome in outcomes:
            outcome.log = ran.log
            results = _read_results(outcome.case, folder)
            if results is None:
                outcome.faults, outcome.advice = [ran.fault], ran.advice
            else:
                outcome.accuracy = judge(outcome.case.operator, outcome.case.case.arguments, results)
                outcome.faults = [*outcome.accuracy.faults, *[ran.fault] * (ran.status is None)]

    def _call(self, tool: str, options: Sequence[str], folder: Path, vector_cores: int | None = None) -> _ToolRun:
        command = [str(find_tool(self._toolkit, tool)), *options]
        variant = {VECTOR_CORES: str(vector_cores)} if vector_cores else {}
        log = folder / f"{tool}.log"
        try:
            status, printed = run_tool(
                command, folder=folder, variables=self._variables | variant, seconds=self._seconds
            )
            ran = _ToolRun(status, log, summarise(tool, status, printed), explain(printed))
        except TimeLimitError as error:
            fault = f"{error}. {HANG_ADVICE}" if vector_cores == 2 else str(error)
            printed, ran = error.printed, _ToolRun(None, log, fault, [_TIME_ADVICE])
        settings = (
            f"{name}={shlex.quote(value)}" for name, value in {**variant, CUSTOM_PATH: str(self._vendor)}.items()
        )
        again = f"cd {shlex.quote(str(folder))} && {' '.join(settings)} {shlex.join(command)}"
        log.write_text(f"$ {again}\n{printed}", encoding="utf-8")
        return ran


def _read_results(case: ChipCase, folder: Path) -> tuple[Tensor, ...] | None:
    """What the NPU wrote, or None if an output is missing or cut short."""
    results = []
    for index, layout in enumerate(case.binding.outputs):
        # msopst puts a sub-case's number, format and dtype after the name.
        path = next(folder.rglob(f"result_files/{case.name}_*_output_{index}.bin"), None)
        if path is None or path.stat().st_size != np.prod(layout.storage_shape) * np.dtype(layout.dtype).itemsize:
            return None
        data = np.fromfile(path, layout.dtype).reshape(layout.storage_shape)
        results.append(Tensor(data, layout.format, layout.shape, layout.ori_format))
    if case.binding.finish:
        case.binding.finish(tuple(result.data for result in results))
    return tuple(results)
