from headlab.tools.tables import format_table


def test_words_align_left_and_figures_right():
    table = {"Name": ["a", "longer"], "Kind": ["x", "y"], "Size": ["1", "1,000"]}
    assert format_table(table, words=["Kind"]).splitlines() == [
        "| Name   | Kind |  Size |",
        "| ------ | ---- | ----: |",
        "| a      | x    |     1 |",
        "| longer | y    | 1,000 |",
    ]


def test_a_cell_cannot_break_the_table_or_steer_the_terminal():
    assert format_table({"Name": ["a|b\n\x1b[2J"]}).splitlines()[2:] == [r"| a\|b\n\x1b[2J |"]
