"""What every kernel family declares: its knobs, its legality rules and a rough cost."""

import bisect
import functools
import itertools
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field, fields
from typing import Any, ClassVar, Self

from gemmsmith.targets.device import Device


def knob(*choices: int, default: int, coarse: bool = False) -> int:
    """A choice for the search. Coarse knobs change how the work is divided; the first trials spread over those."""
    return field(default=default, metadata={"choices": choices, "coarse": coarse})


def ceil_div(size: int, step: int) -> int:
    return -(-size // step)


@dataclass(frozen=True)
class Config(ABC):
    family: ClassVar[str]
    template: ClassVar[str]
    tensor_cores: ClassVar[bool] = False
    switches: ClassVar[int] = 0  # how many of its last knobs `clashes` looks at

    @classmethod
    @abstractmethod
    def suits(cls, spec: Any, device: Device) -> bool:
        """Whether the family can serve at all."""

    @abstractmethod
    def violations(self, spec: Any, device: Device) -> Iterator[str]:
        """Why this cannot run, or could only repeat another config. Whether it is slow is for the search to find."""

    @abstractmethod
    def estimate_us(self, spec: Any, device: Device) -> float: ...

    @abstractmethod
    def workspace_bytes(self, spec: Any, device: Device) -> int: ...

    def smem_bytes(self, spec: Any) -> int:
        return 0

    def run_time_axes(self, spec: Any, device: Device) -> tuple[str, ...]:
        """The sizes that are not compiled in."""
        return tuple(spec.ranges)

    @classmethod
    def narrowed(cls, spec: Any, device: Device) -> dict[str, tuple[int, ...]]:
        """Knobs with only the choices that could be legal, where that is quick to tell. It only saves time."""
        return {}

    def clashes(self) -> Iterator[str]:
        """Why its switches never go together, whatever the other knobs."""
        return iter(())

    @classmethod
    @functools.cache
    def choices(cls) -> dict[str, tuple[int, ...]]:
        return {item.name: item.metadata["choices"] for item in fields(cls)}

    @classmethod
    def legal(cls, spec: Any, device: Device) -> list[Self]:
        if not cls.suits(spec, device):
            return []
        choices = cls.choices() | cls.narrowed(spec, device)
        values, switches = list(choices.values()), list(choices)[len(choices) - cls.switches :]
        first = len(values) - cls.switches
        settings = [
            setting
            for setting in itertools.product(*values[first:])
            if not any(cls(**dict(zip(switches, setting, strict=True))).clashes())
        ]
        configs = (cls(*others, *setting) for others in itertools.product(*values[:first]) for setting in settings)
        return [config for config in configs if not any(config.violations(spec, device))]

    @property
    def knobs(self) -> dict[str, int]:
        return asdict(self)

    @property
    def outline(self) -> tuple[str | int, ...]:
        return (self.family, *(getattr(self, item.name) for item in fields(self) if item.metadata["coarse"]))

    def niche(self, spec: Any) -> tuple[str | int, ...]:
        """Configs of different niches win on different shapes, so a library tries some of each."""
        return (self.family,)

    @property
    def off_defaults(self) -> int:
        return sum(getattr(self, item.name) != item.default for item in fields(self))

    def oversized(self, name: str, size: int) -> bool:
        """Whether the next smaller choice of a tile knob would already cover `size`."""
        choices = self.choices()[name]
        place = bisect.bisect_left(choices, getattr(self, name))
        return place > 0 and size <= choices[place - 1]

    def __str__(self) -> str:
        return " ".join([self.family, *(f"{name}={value}" for name, value in self.knobs.items())])
