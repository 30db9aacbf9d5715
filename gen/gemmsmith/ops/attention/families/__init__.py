"""The kernel families of attention."""

from gemmsmith.ops.attention.families.cpu import Loops
from gemmsmith.ops.attention.families.hopper import Hopper, HopperGeneral, HopperGradients
from gemmsmith.protocol.config import Config
from gemmsmith.targets.device import Device

FAMILIES: dict[str, type[Config]] = {"hopper": Hopper, "hopper_gradients": HopperGradients, "loops": Loops}


def general_config(device: Device) -> Config:
    return Loops() if device.kind == "cpu" else HopperGeneral()
