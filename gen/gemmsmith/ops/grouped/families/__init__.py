"""The kernel families of grouped products."""

from gemmsmith.ops.grouped.families.cpu import Loops
from gemmsmith.ops.grouped.families.wgmma import GroupedWgmma
from gemmsmith.protocol.config import Config

FAMILIES: dict[str, type[Config]] = {member.family: member for member in (GroupedWgmma, Loops)}
