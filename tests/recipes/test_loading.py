"""Reading recipe files."""

import pytest


@pytest.mark.parametrize("text", [f"x = {'[' * 5000}{']' * 5000}", f"[{'a.' * 500}a]"], ids=["arrays", "tables"])
@pytest.mark.parametrize("command", [["train", "--recipe"], ["sweep"]])
def test_deeply_nested_toml_is_rejected(store, cli, tmp_path, command, text):
    (tmp_path / "deep.toml").write_text(text)
    _, _, stderr = cli(*command, "deep.toml", "--store", store.path)
    assert "over 32 levels" in stderr
