"""The one way in which ds4 changes how a loaded module behaves."""

import inspect
from collections.abc import Callable
from functools import wraps
from typing import Any


def intercept(module: Any, handler: Callable[..., Any], method: str = "__call__") -> None:
    """Turns `module(...)`, or another of its methods, into `handler(stock, module, ...)`.

    `stock(module, ...)` does what the call did before, earlier interceptions included. Only this
    instance changes. It gets a subclass of its own, which unlike a wrapper keeps its parameters,
    the method's signature and the attributes that the model's code reads.
    """
    kind = type(module)
    stock = getattr(kind, method)

    @wraps(stock)
    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        return handler(stock, self, *args, **kwargs)

    module.__class__ = type(kind.__name__, (kind,), {method: call, "__module__": kind.__module__})


def call_parameters(module: Any) -> list[str]:
    """The names of what `module(...)` takes. Empty if it cannot be called."""
    return list(inspect.signature(module.__call__).parameters) if callable(module) else []


def instead(layer: Callable[[Any], Any]) -> Callable[..., Any]:
    """A handler for `intercept` that gives the call's one argument to `layer`."""
    return lambda _stock, _module, x: layer(x)
