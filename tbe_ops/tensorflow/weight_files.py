"""Our layers' weights are filed as the stock layers' are, so that one file serves both kinds of model.

Keras files a layer under its class's name and a count, such as "dense_1". A layer has no say in that, and its name
moves the counts of its neighbours. So the two functions of Keras that walk a list of layers are wrapped.
"""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import keras
from keras.src.saving import saving_lib
from keras.src.utils.naming import to_snake_case

from tbe_ops.tensorflow.layers import STOCK_CLASSES


def register() -> None:
    saving_lib._save_container_state = _with_stock_names(saving_lib._save_container_state, is_loading=False)
    saving_lib._load_container_state = _with_stock_names(saving_lib._load_container_state, is_loading=True)


def _with_stock_names(walk: Callable[..., None], is_loading: bool) -> Callable[..., None]:
    @functools.wraps(walk)
    def wrapped(container: Any, weights_store: Any, assets_store: Any, inner_path: str, **options: Any) -> None:
        members = container.values() if isinstance(container, dict) else container
        ours = [each for each in members if type(each) in STOCK_CLASSES]
        if is_loading and ours and weights_store and weights_store.has_path(_own_path(inner_path, ours[0], members)):
            ours = []  # the first release filed them under their own names
        with _as_stock(ours):
            walk(container, weights_store, assets_store, inner_path, **options)

    return wrapped


def _own_path(inner_path: str, layer: keras.Layer, members: Iterable[Any]) -> str:
    """Of the last layer of its class's name, since a user's class may have the same."""
    name = to_snake_case(type(layer).__name__)
    others = sum(to_snake_case(type(each).__name__) == name for each in members) - 1
    return f"{inner_path}/{name}_{others}" if others else f"{inner_path}/{name}"


@contextmanager
def _as_stock(layers: Sequence[keras.Layer]) -> Iterator[None]:
    classes = [type(layer) for layer in layers]
    try:
        for layer, own in zip(layers, classes, strict=True):
            object.__setattr__(layer, "__class__", STOCK_CLASSES[own])
        yield
    finally:
        for layer, own in zip(layers, classes, strict=True):
            object.__setattr__(layer, "__class__", own)
