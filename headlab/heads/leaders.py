"""A survey in a few lines of text."""

from headlab.tools.tables import Table, format_table

from .display import Result, columns
from .survey import NO_ROLE, SCORES
from .syntax import ENOUGH_ARCS, MARGIN

LEADERS = 5
TITLE = "leaders, as layer.head and score"
SYNTAX_COLUMNS = {
    "relation": "{relation}{star}",
    "looks at": "{looks_at}",
    "arcs": "{arcs}",
    "best head": "{layer}.{head}",
    "accuracy": "{accuracy:.2f}",
    "baseline (offset)": "{baseline:.2f} (-{offset})",
    "chance": "{chance:.2f}",
}


def format_survey(result: Result) -> str:
    heads, chances = result["heads"], map(result["chance"].get, SCORES)
    table = {
        "score": ["lowest entropy" if s == "entropy" else s.replace("_", "-") for s in SCORES],
        "chance": ["-" if chance is None else f"{chance:.2f}" for chance in chances],
        TITLE: [leading(heads, score) for score in SCORES],
    }
    lines = [format_table(table, words=[TITLE]), ""]
    for role in sorted({role for head in heads for role in head["roles"]}):
        lines.append(f"{role}: " + ", ".join(name(head) for head in heads if role in head["roles"]))
    lines.append(f"{NO_ROLE}: {sum(not head['roles'] for head in heads)} of {len(heads)} heads")
    if result["sentences"]:
        legend = f"* {MARGIN} or more above the best fixed offset, on {ENOUGH_ARCS} arcs or more"
        lines += ["", format_table(syntax_table(result["syntax"]), words=["looks at"]), legend]
    return "\n".join(lines)


def leading(heads: list[Result], score: str) -> str:
    if heads[0][score] is None:
        return "not scored: the text has no case of it"
    ranked = sorted(heads, key=lambda head: head[score], reverse=score != "entropy")
    return "  ".join(f"{name(head):>5} {head[score]:.2f}" for head in ranked[:LEADERS])


def name(head: Result) -> str:
    return "{layer}.{head}".format_map(head)


def syntax_table(relations: list[Result]) -> Table:
    """For the terminal and the page. Rare relations are left out, unless all are rare."""
    rows = [row for row in relations if row["arcs"] >= ENOUGH_ARCS] or relations
    return columns([row | {"star": " *" if row["clear"] else ""} for row in rows], SYNTAX_COLUMNS)
