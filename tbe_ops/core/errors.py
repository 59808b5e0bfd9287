"""The exceptions that callers may catch."""


class ArgumentError(ValueError):
    """An argument or input file is unusable. The message names it, what was given and what fits."""


class ToolchainError(RuntimeError):
    """A tool that the pack relies on, such as the C compiler, is missing or failed."""
