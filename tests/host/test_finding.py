import shutil

import pytest

from gemmsmith.artifact.finding import required_folders, tuned_folders
from gemmsmith.errors import InputError
from support import emit


def test_folders_are_found_at_any_depth_and_once(tmp_path):
    top = emit(tmp_path, "4x4", "4x4", name="top", backward=False)
    deep, broken, _ = (shutil.copytree(top, tmp_path / place) for place in ("h100/a/b", "h100/c", ".up.partial/staged"))
    (broken / "manifest.json").write_text("")
    (tmp_path / "h100" / "manifest.json").write_text('{"name": "a web page"}')
    (tmp_path / "h100" / "loop").symlink_to(tmp_path)
    (tmp_path / "latest").symlink_to(top)
    assert tuned_folders(tmp_path) == [deep, broken, top]
    assert tuned_folders(top, tmp_path) == [top, deep, broken]


def test_a_root_with_nothing_is_named(tmp_path):
    assert tuned_folders(tmp_path) == []
    with pytest.raises(InputError, match="no tuned folder is under it"):
        required_folders([tmp_path])
    with pytest.raises(InputError, match="there is no folder"):
        tuned_folders(tmp_path / "absent")
