"""Everything about the operators but their declarations and kernels, in a folder for each module of impl/declarations/.

Shared code knows no operator by name. It asks `Operator.part` for these modules of the folder:

    reference.py   a float64 function for each operator, with its name and arguments but no defaults. It is shipped to
                   CANN's test tool, so it needs only NumPy and Python 3.8. `IS_PRODUCT = True` marks a matrix product.
    cases.py       `<name>_cases()` yields the calls that `tbe-ops check` makes.
    binding.py     optional: `bind(declaration, inputs, attributes)`, for storage formats or checks of values.
    torch_rules.py, tensorflow_rules.py, mindspore_rules.py
                   optional: the gradients in that framework. The adapter's gradients.py says how they are called.
"""
