"""Brings the traced code in a manifest of format 1 or 2 to today's form, as far as that goes without tracing again."""

import re
from typing import Any

from gemmsmith.codegen.render import render

MENDED = "# Traced by an earlier gemmsmith, which did not note all that the function read. Tune it again for that."


def with_todays_code(record: dict[str, Any]) -> dict[str, Any]:
    """Of a Model or a Program."""
    try:
        code = record["code"] if "code" in record else render("module/model_of_format_2.py.j2", **record)
        return record if "_Guards(" in code else record | {"code": mended(code)}
    except Exception as error:
        raise ValueError(f"its traced code cannot be read: {error!r:.200}") from None


def mended(code: str) -> str:
    """Its `bind` served only the latest layer, and nothing noticed a hook or a bias that the trace lacked."""
    rows = []
    for made, setter, arguments in re.findall(r"^ +(?:(\S.*) = |set(attr\(.*?), )torch\.nn\.Linear\((.*)", code, re.M):
        if f"{(layer := made or f'get{setter})')}.weight" in code.rpartition("def forward(")[2]:
            rows.append((layer, f"_guards.layer({layer})", "Linear"))
            rows += [(f"{layer}.bias", f"type({layer}.bias)", "None")] * ("bias=False" in arguments)
    code = re.sub(r"def _check_plain\(.*?\n\n\n|^ +_check_plain\([^\n]*\n", "", code, flags=re.S | re.M)
    code, _, binding = code.partition("\n\n_bound = []\n")
    code = re.sub(
        r"^    def forward\(.*\n", r"\g<0>" + "        _guards.check(self, True)\n" * bool(rows), code, flags=re.M
    )
    call = re.search(r"def fused(\(.*\)):\n.*\n.*\n +return ModelNew.forward\(_bound\[0\](.*)\)", binding)
    return render("module/mended.py.j2", note=MENDED, code=code, call=call and call.groups(), rows=rows)
