"""`@frozen`, which is `@dataclass(frozen=True)` with a quicker start.

That one compiles six methods for each class whenever its module is imported, which came to a fifth of a short run.
Here only `__init__` is compiled, and all classes share the others.
"""

from dataclasses import FrozenInstanceError, dataclass, field
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar

if TYPE_CHECKING:
    from typing_extensions import dataclass_transform
else:  # only mypy reads it, and Python has it from 3.12 on

    def dataclass_transform(**_):
        return lambda function: function


T = TypeVar("T")


@dataclass_transform(frozen_default=True, field_specifiers=(field,))
def frozen(kind: type[T]) -> type[T]:
    for method in (__eq__, __hash__, __repr__, __setattr__, __delattr__):
        setattr(kind, method.__name__, method)
    kind.__doc__ = kind.__doc__ or kind.__name__  # or `dataclass` takes the time to compose one
    return dataclass(eq=False, repr=False)(kind)


def __eq__(self: Any, other: object) -> bool:
    return type(other) is type(self) and vars(other) == vars(self)


def __hash__(self: Any) -> int:
    return hash(tuple(vars(self).values()))


def __repr__(self: Any) -> str:
    return f"{type(self).__name__}({', '.join(f'{name}={value!r}' for name, value in vars(self).items())})"


def __setattr__(self: Any, name: str, value: object) -> None:
    """Each field can be set once, which `__init__` does."""
    if name in self.__dict__ or name not in self.__dataclass_fields__:
        raise FrozenInstanceError(f"cannot assign to {name!r}")
    self.__dict__[name] = value


def __delattr__(self: Any, name: str) -> NoReturn:
    raise FrozenInstanceError(f"cannot delete {name!r}")
