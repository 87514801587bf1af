import pytest

from trtcmp._util.errors import InputError
from trtcmp._util.files import atomic_folder, write_text


def test_what_a_killed_command_left_is_removed(tmp_path):
    (tmp_path / ".partial-killed/new").mkdir(parents=True)
    with atomic_folder(tmp_path) as folder:
        (folder / "file").touch()
    assert [path.name for path in tmp_path.iterdir()] == ["file"]


def test_a_living_command_keeps_its_folder(tmp_path):
    with atomic_folder(tmp_path) as folder:
        with pytest.raises(InputError, match="Another trtcmp is writing"), atomic_folder(tmp_path):
            pass
        (folder / "file").touch()
    assert [path.name for path in tmp_path.iterdir()] == ["file"]


def test_a_file_may_have_the_longest_name(tmp_path):
    write_text(path := tmp_path / ("n" * 250 + ".json"), "text")
    assert path.read_text() == "text"
