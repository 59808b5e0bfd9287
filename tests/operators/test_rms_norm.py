from norm_suite import NormSuite
from support import assert_correct, check_cases


@check_cases("rms_norm")
def test_check_cases(arguments):
    assert_correct("rms_norm", arguments)


class TestRmsNorm(NormSuite):
    name = "rms_norm"
    inputs = ("x", "gamma")

    @staticmethod
    def in_torch(x, gamma, axis):
        import torch

        return torch.nn.functional.rms_norm(x, gamma.shape, gamma, 1e-6)
