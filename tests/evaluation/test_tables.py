"""The escaping of user-supplied text in the tables that `compare` and `sweep` write."""

import csv
import io
import re

from hypothesis import given, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from fsl_train.evaluation.tables import Table, format_csv, format_latex, format_markdown


@settings(derandomize=True, deadline=None, max_examples=150)
@given(st.text('ab1 \n\t\\`*_{}[]()<>#+-=@!|&%$^~",;', min_size=1).filter(str.strip))
def test_markdown_csv_and_latex_escape_user_text(text):
    table = Table("title", ["name", "value"], [[text, "1"]])
    tokens = MarkdownIt("commonmark").enable(["table", "strikethrough"]).parse(format_markdown("", [table], [], []))
    cells = [tokens[index + 1].children for index, token in enumerate(tokens) if token.type == "td_open"]
    assert [[(token.type, token.content) for token in cell] for cell in cells] == [
        [("text", " ".join(text.split()))],
        [("text", "1")],
    ]

    [[csv_text, csv_number]] = csv.reader(io.StringIO(format_csv([[text, -1.5]])))
    assert csv_text.removeprefix("'") == text
    assert csv_text.strip()[0] not in "=+-@"
    assert csv_number == "-1.5"

    latex_cell = format_latex([table], []).splitlines()[6].removesuffix(r" & 1 \\")
    unescaped_text = re.sub(r"\\text[a-z]+\{\}|\\[&%$#_{}]|\{[\[*]\}", "", latex_cell)
    assert not re.search(r"[\\{}&%$#_^~\[*]", unescaped_text)
