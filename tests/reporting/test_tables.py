import pytest

from dnnpipe.reporting.tables import Column, format_table


def test_columns_are_aligned_without_trailing_spaces():
    columns = [Column("class"), Column("image\ncount", "right"), Column("note")]
    table = format_table(columns, [("cat", 7, ""), ("猫猫猫猫", 1200, "wide")])
    assert table.split("\n") == [
        "          image",
        "class     count  note",
        "cat           7",
        "猫猫猫猫   1200  wide",
    ]


def test_markup_is_literal_and_control_characters_are_escaped():
    table = format_table([Column("[b]label")], [["[red]:cat:[/]"], ["a\x1b[2J\nb"]])
    assert table.split("\n") == ["[b]label", "[red]:cat:[/]", r"a\x1b[2J\nb"]


@pytest.mark.parametrize("wrap", [False, True])
def test_long_path_is_not_truncated_or_split(wrap, monkeypatch):
    monkeypatch.setenv("COLUMNS", "20")
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "dumb")
    path = "/long-directory" * 40
    assert format_table([Column("path", wrap=wrap)], [[path]]) == f"path\n{path}"


def test_prose_wraps_inside_its_column():
    table = format_table([Column("id"), Column("reason", wrap=True)], [(1, "word " * 40)])
    _, first_line, *other_lines = table.split("\n")
    assert first_line.startswith("1   word")
    assert other_lines
    assert all(line.startswith("    word") and len(line) <= 80 for line in other_lines)
    assert table.count("word") == 40
