"""The rivals, each imported only when it is to run."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from importlib import import_module
from importlib.util import find_spec

from tbe_ops.bench.timing import Formulation
from tbe_ops.core.workloads import NamedArrays, Workload


@dataclass(frozen=True)
class Peer:
    packages: tuple[str, ...]  # the first one's version is reported
    module: str
    function: str

    def missing_packages(self) -> list[str]:
        return [package for package in self.packages if find_spec(package) is None]

    def version(self) -> str:
        return str(import_module(self.packages[0]).__version__)

    def load(self) -> Callable[[Workload, NamedArrays, int], Iterable[Formulation]]:
        """A function of the case, its inputs and the thread count."""
        return getattr(import_module(f"{__package__}.{self.module}"), self.function)


PEERS = {
    "torch": Peer(("torch",), "pytorch", "eager"),
    "torch.compile": Peer(("torch",), "pytorch", "compiled"),
    "onnxruntime": Peer(("onnxruntime", "onnx"), "onnx_runtime", "formulations"),
}
