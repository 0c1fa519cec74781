import pytest

from tokag_ros.core.atomic_write import write_atomically


def test_failed_write_keeps_old_file_and_deletes_staged_file(tmp_path):
    target = tmp_path / "a.txt"
    target.write_text("old")
    with pytest.raises(OSError, match="full"), write_atomically(target) as staged_path:
        staged_path.write_text("half")
        raise OSError("full")
    assert target.read_text() == "old" and list(tmp_path.iterdir()) == [target]


def test_write_to_symlink_replaces_its_target_and_keeps_permissions(tmp_path):
    link_target, link = tmp_path / "blob", tmp_path / "a.png"
    link_target.touch(0o600)
    link.symlink_to(link_target)
    with write_atomically(link) as staged_path:
        staged_path.write_text(staged_path.suffix)
    assert link.is_symlink() and link_target.read_text() == ".png"
    assert link_target.stat().st_mode & 0o777 == 0o600


def test_missing_directory_error_includes_target_path(tmp_path):
    with (
        pytest.raises(FileNotFoundError, match=r"gone/a\.txt"),
        write_atomically(tmp_path / "gone/a.txt"),
    ):
        pass
