from norm_suite import AddNormSuite
from support import assert_correct, check_cases


@check_cases("add_rms_norm")
def test_check_cases(arguments):
    assert_correct("add_rms_norm", arguments)


class TestAddRmsNorm(AddNormSuite):
    name = "add_rms_norm"
    inputs = ("x", "residual", "gamma")

    @staticmethod
    def in_torch(x, residual, gamma, axis):
        import torch

        return torch.nn.functional.rms_norm(x + residual, gamma.shape, gamma, 1e-6), x + residual
