"""The matching of a sweep's cells to stores."""

from pathlib import Path

from tests.helpers.stores import RGB, make_store


def test_cell_uses_matching_store_or_is_marked_not_comparable(run_sweep):
    make_store(Path("stores/a"), dataset="cub")
    make_store(Path("stores/b"), dataset="cub", preprocessing=RGB.replace(resample="nearest"))
    body = """
        [axes.data]
        exact = { store = { dataset = "cub", resample = "nearest" } }
        inexact = { store = { dataset = "cub", resample = "lanczos", source_side = 200 } }
    """
    result = run_sweep(body, stores=[])
    exact_cell, inexact_cell = result.cells
    assert exact_cell.store == "stores/b"
    assert exact_cell.not_comparable == []
    assert inexact_cell.store == "stores/a"
    assert "not the full-size files" in inexact_cell.not_comparable[0]
    assert result.text.count("†") == 2
    (command,) = result.prepare
    assert command in run_sweep(body, stores=[], dry_run=True).text
