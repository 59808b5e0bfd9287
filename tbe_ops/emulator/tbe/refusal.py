"""Errors in the form that CANN raises them."""

BAD_ARGUMENT = "E90001"
BAD_DTYPE = "E90002"
UNSUPPORTED = "E90003"


def refusal(cause: str, code: str = BAD_ARGUMENT) -> RuntimeError:
    return RuntimeError({"errCode": code, "detailed_cause": cause}, cause)


def not_emulated(feature: str) -> RuntimeError:
    """For what CANN has and the stand-in does not."""
    return refusal(f"the stand-in for CANN does not emulate {feature}", UNSUPPORTED)
