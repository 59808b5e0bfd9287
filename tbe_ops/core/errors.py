"""The exceptions that callers may catch."""

from collections.abc import Sequence

TORCH_CONVERSION = "{tensor}.to(torch.{dtype})"  # the NumPy functions take PyTorch's tensors too


class ArgumentError(ValueError):
    """An argument or input file is unusable. The message names it, what was given and what fits."""


class ToolchainError(RuntimeError):
    """A tool that the pack relies on, such as the C compiler, is missing or failed."""


class DtypeError(ArgumentError):
    """An input has the wrong dtype. `conversion` is the caller's way to convert it, such as "{tensor}.to({dtype})"."""

    def __init__(self, cause: str, tensor: str, fitting: Sequence[str], conversion: str = "") -> None:
        super().__init__(cause, tensor, fitting, conversion)
        self.cause, self.tensor, self.fitting, self.conversion = cause, tensor, fitting, conversion

    def __str__(self) -> str:
        dtype = "float32" if "float32" in self.fitting else self.fitting[0]
        remedy = self.conversion.format(tensor=self.tensor, dtype=dtype)
        return self.cause + (f" (convert it with {remedy})" if remedy else "")


def in_call_of(function: str, error: ArgumentError, conversion: str) -> ArgumentError:
    """`error` as a function reports it: after its name, and with its framework's way to convert a tensor."""
    if isinstance(error, DtypeError):
        return DtypeError(f"{function}: {error.cause}", error.tensor, error.fitting, conversion)
    return ArgumentError(f"{function}: {error}")
