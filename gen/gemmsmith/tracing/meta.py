"""Runs a user's torch code with every new tensor on the meta device, so that it needs no memory and no GPU."""

from abc import ABC, abstractmethod
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils import _device
from torch.utils._python_dispatch import TorchDispatchMode

from gemmsmith.errors import InputError

META = torch.device("meta")


def storage_of(x: Tensor) -> torch.UntypedStorage:
    """One object for a tensor and all its views, fit to be a key."""
    return x.untyped_storage()


def stand_in(name: str, x: Tensor) -> Tensor:
    """A meta tensor of its own, even where the same one is given twice."""
    if x.layout is not torch.strided or x.is_nested:
        raise InputError(f"{name} is sparse or nested, where a dense tensor is expected")
    return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=META)


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def is_gpu(device: object) -> bool:
    return type(device) is int or str(device).startswith("cuda")


class Placeless(TorchFunctionMode):
    """Takes devices out of calls before torch looks for a GPU, and notes which tensors were meant for one."""

    def __init__(self) -> None:
        super().__init__()
        self.on_gpu: set[torch.UntypedStorage] = set()
        self.making_on_gpu = False
        self.saw_autocast = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        torch.autocast_increment_nesting()  # the only trace that CUDA's autocast leaves where there is no GPU
        self.saw_autocast |= torch.autocast_decrement_nesting() > 0
        if func == Tensor.is_meta.__get__:  # type: ignore[attr-defined]
            return False  # or some of torch.nn.init would skip its work
        if func in (Tensor.cuda, Tensor.cpu, Tensor.pin_memory):
            return self.placed(args[0], func is Tensor.cuda)

        if func in _device._device_constructors() and kwargs.get("device") is None:
            kwargs["device"] = _device.CURRENT_DEVICE  # torch.set_default_device would fill it in later, unseen
        devices = [kwargs["device"]] if kwargs.get("device") is not None else []
        if devices:
            kwargs["device"] = "cpu" if func is torch.tensor else META  # its values are in memory already
        if func is Tensor.to and len(args) > 1 and type(args[1]) in (str, int, torch.device):
            devices, args = [args[1]], (args[0], META, *args[2:])
        self.making_on_gpu = for_gpu = any(map(is_gpu, devices))
        result = func(*args, **kwargs)
        self.making_on_gpu = False
        return self.placed(result, for_gpu)

    def placed(self, result: Any, for_gpu: bool) -> Any:
        if for_gpu and isinstance(result, Tensor):
            self.on_gpu.add(storage_of(result))
        return result


class Weightless(TorchDispatchMode):
    """Sends whatever makes a tensor to the meta device."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        if "device" in kwargs:
            kwargs["device"] = META
        if kwargs.get("pin_memory"):
            kwargs["pin_memory"] = False
        return func(*args, **kwargs)


class Watcher(TorchDispatchMode, ABC):
    """Shows each operator to `see`, with its arguments in the order of its schema and their defaults filled in."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.refusal: InputError | None = None
        self.running: Any = None  # the overload that `see` is shown

    @abstractmethod
    def see(self, operator: str, given: dict[str, Any], result: Any) -> None: ...

    @abstractmethod
    def knows(self, operator: str) -> bool: ...

    @abstractmethod
    def refuse(self, operator: str, detail: str = "") -> InputError: ...

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        operator = func.overloadpacket.__name__
        schema = func._schema.arguments
        given = {argument.name: argument.default_value for argument in schema}
        given |= dict(zip(given, args, strict=False)) | kwargs
        try:
            if not self.knows(operator):
                raise self.refuse(operator)
            self.running, result = func, func(*args, **kwargs)
            self.see(operator, given, result)
        except InputError as error:
            self.refusal = self.refusal or error
            raise
        return result

    def __exit__(self, *failure: Any) -> None:
        super().__exit__(*failure)  # type: ignore[no-untyped-call]
        if self.refusal:  # even if the user's code caught it and went on
            raise self.refusal
