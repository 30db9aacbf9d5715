import pytest

from support import ROOT, SMOKE


@pytest.mark.parametrize("line", SMOKE)
def test_a_smoke_test_has_not_been_renamed(line):
    file, name = line.split("::")
    assert f"\ndef {name}" in (ROOT / "tests" / file).read_text()
