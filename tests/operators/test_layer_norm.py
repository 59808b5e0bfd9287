import numpy as np
from norm_suite import NormSuite
from support import assert_correct, assert_refused, check_cases


@check_cases("layer_norm")
def test_check_cases(arguments):
    assert_correct("layer_norm", arguments)


class TestLayerNorm(NormSuite):
    name = "layer_norm"
    inputs = ("x", "gamma", "beta")

    @staticmethod
    def in_torch(x, gamma, beta, axis):
        import torch

        return torch.nn.functional.layer_norm(x, gamma.shape, gamma, beta, 1e-5)

    def test_a_beta_of_another_shape_is_refused(self):
        assert_refused(self.name, self.arguments((2, 3, 8)), {"beta": np.ones(7, "float16")}, ["beta", "7", "8"])
