"""Everything about the operators but their declarations and kernels, in a folder for each module of impl/declarations/.

Shared code knows no operator by name. It asks `Operator.part` for these modules of the folder:

    reference.py   a float64 function for each operator, with its name and arguments but no defaults. It is shipped to
                   CANN's test tool, so it needs only NumPy and Python 3.8. `PRODUCTS` names the matrix products.
    cases.py       `<name>_cases()` yields the calls that `tbe-ops check` makes.
    binding.py     optional: `bind(declaration, inputs, attributes)`, for storage formats or checks of values.
    derivatives.py optional: the derivatives, for every framework. See differentiation.py.
    torch_rules.py optional: `<name>_autocast(*inputs)` casts them under autocast; `ROW_INPUTS` speeds up vmap.
    patterns.py    optional, for `fuse`: `STARTS` and `matches(step)`, for ONNX and TensorFlow. See fusion/search.py.
    onnx_function.py
                   with patterns.py: a function for each operator, with its name, that spells it in standard nodes.
    profile.py     optional: `PROFILERS`, for `tbe-ops profile` and `tune`. See emulator/cycles/profile.py.
    payoff.py      optional: `PAYOFFS`, the modelled times by which `fuse` decides. See emulator/cycles/payoff.py.
    benchmark.py   optional: `SUITES`, the workloads that `tbe-ops bench` times. See core/workloads.py.
    torch_peers.py, onnx_peers.py, tensorflow_peers.py, mindspore_peers.py
                   the rivals of those workloads. The last two are needed only for the frameworks suite.
"""
