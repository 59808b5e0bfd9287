"""`tbe-ops run`: a subcommand for each operator, made from its public function's signature and its declaration."""

import inspect
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from tbe_ops.cli.output import OutputFile, json_option, print_json
from tbe_ops.core.errors import ArgumentError
from tbe_ops.core.files import check_outputs

if TYPE_CHECKING:
    import numpy as np

    from tbe_ops.operators.registry import Operator

_SKIP = "none"


class _Operators(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        from tbe_ops.operators.registry import operators

        return list(operators())

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command:
        from tbe_ops.operators.registry import find_operator

        return _command(find_operator(cmd_name))


@click.group(cls=_Operators, subcommand_metavar="OPERATOR FILE... -o FILE")
@json_option
def run(as_json: bool) -> None:
    """Run an operator on .npy files.

    \b
      tbe-ops run layer_norm x.npy gamma.npy beta.npy -o y.npy --axis 1,2
      tbe-ops run layer_norm x.npy none beta.npy -o y.npy
      tbe-ops run add_rms_norm x.npy residual.npy -o y.npy -o sum.npy

    The word `none` skips an optional input. bfloat16 is read and written as numpy.save stores it:
    load it with numpy.load(path).view(ml_dtypes.bfloat16).
    """


def _command(operator: "Operator") -> click.Command:
    declaration = operator.declaration
    tensors = {tensor.name for tensor in declaration.inputs}
    choices = {attribute.keyword: attribute.choices or None for attribute in declaration.attributes}
    types = {attribute.keyword: attribute.type for attribute in declaration.attributes}
    parameters: list[click.Parameter] = []
    for name, parameter in inspect.signature(operator.function).parameters.items():
        flag, default = f"--{name.replace('_', '-')}", parameter.default
        if parameter.kind is not parameter.KEYWORD_ONLY:
            parameters.append(click.Argument([name], required=default is parameter.empty))
        elif name in tensors:
            parameters.append(click.Option([flag], metavar="FILE", help=f"A .npy file of {name}."))
        elif default is parameter.empty:
            kind = {"float": float, "bool": bool, "str": str}.get(types[name], _integers_or_text)
            parameters.append(click.Option([flag], type=kind, metavar=types[name].upper(), required=True))
        elif name != "out":
            parameters.append(_attribute_option(flag, default, choices.get(name)))
    parameters += [
        click.Option(
            ["-o", "--output", "outputs"],
            metavar="FILE",
            type=OutputFile(),
            multiple=True,
            required=True,
            help=f"Where to write {', and if repeated, '.join(tensor.name for tensor in declaration.outputs)}.",
        ),
        click.Option(
            ["--cast"],
            type=click.Choice(sorted(set(declaration.dtypes_of(declaration.inputs[0].name)))),
            help="Convert the inputs, other than indices, to this dtype first.",
        ),
    ]
    summary = (inspect.getdoc(operator.function) or "").split("\n\n")[0]
    return json_option(click.Command(operator.name, params=parameters, callback=partial(_run, operator), help=summary))


def _attribute_option(flag: str, default: Any, choices: tuple[Any, ...] | None) -> click.Option:
    if isinstance(default, bool):
        return click.Option([f"{flag}/--no-{flag[2:]}"], default=default, show_default=True)
    if isinstance(default, str | float):
        return click.Option([flag], type=choices and click.Choice(choices), default=default, show_default=True)
    metavar = "TEXT" if choices else "N" if default is None else "N[,N...]"
    return click.Option([flag], type=_integers_or_text, metavar=metavar, default=default, show_default=True)


def _integers_or_text(text: object) -> object:
    """Reads "1" as an int and "1,2" as a tuple. Other text goes to the operator, which says what fits."""
    try:
        numbers = tuple(int(part) for part in str(text).strip("()[], ").split(","))
    except ValueError:
        return text
    return numbers[0] if len(numbers) == 1 else numbers


def _run(operator: "Operator", outputs: tuple[Path, ...], cast: str | None, as_json: bool, **arguments: Any) -> None:
    from tbe_ops.cli import npy

    names = [tensor.name for tensor in operator.declaration.outputs]
    if len(outputs) > len(names):
        raise ArgumentError(f"{operator.name} writes only {' and '.join(names)}, but -o names {len(outputs)} files")
    check_outputs(outputs)
    for tensor in operator.declaration.inputs:
        path = arguments[tensor.name]
        if path == _SKIP and not tensor.optional:
            raise ArgumentError(f"{operator.name} cannot skip {tensor.name}; give a .npy file")
        dtypes = operator.declaration.dtypes_of(tensor.name)
        arguments[tensor.name] = (
            None if path in (None, _SKIP) else _convert(npy.load(Path(path)), path, tensor.name, dtypes, cast)
        )

    result = operator.function(**arguments)
    arrays = dict(zip(outputs, result if isinstance(result, tuple) else (result,), strict=False))
    npy.save(arrays)

    written = [
        {"name": name, "path": str(path), "shape": array.shape, "dtype": array.dtype.name}
        for name, (path, array) in zip(names, arrays.items(), strict=False)
    ]
    if as_json or click.get_current_context().parent.params["as_json"]:  # type: ignore[union-attr]
        print_json({"operator": operator.name, "outputs": written})
    else:
        for output in written:
            click.echo("Wrote {name} to {path}: {dtype} {shape}".format(**output))


def _convert(array: "np.ndarray", path: str, name: str, dtypes: list[str], cast: str | None) -> "np.ndarray":
    import numpy as np

    fitting = sorted(dtypes)
    castable = "float32" in fitting and (array.dtype.kind in "biuf" or array.dtype.name in fitting)
    if cast and castable:
        with np.errstate(over="ignore"):
            converted = array.astype(cast, copy=False)
        if (np.isinf(converted) & ~np.isinf(array)).any():
            raise ArgumentError(f"{path} holds values too large for {cast}; --cast to a dtype with more range")
        return converted
    if array.dtype.name not in fitting:
        advice = f"save it with array.astype({fitting[-1]!r})" + (", or pass --cast float32" if castable else "")
        if array.dtype.kind not in "biuf" and array.dtype.name != "bfloat16":
            advice = "save an array of real numbers"
        raise ArgumentError(f"{path} holds {array.dtype}, and {name} takes {', '.join(fitting)}: {advice}")
    return array
