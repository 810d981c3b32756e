"""A survey in a few lines of text."""

from collections import Counter, defaultdict
from typing import Any

from headlab.tools.tables import format_table

from .survey import NO_ROLE, SCORES
from .syntax import ENOUGH_ARCS, MARGIN

LEADERS = 5


def format_survey(result: dict[str, Any]) -> str:
    heads, chances = result["heads"], [result["chance"][score] for score in SCORES]
    title = "leaders, as layer.head and score"
    table = {
        "score": ["lowest entropy" if s == "entropy" else s.replace("_", "-") for s in SCORES],
        "chance": ["-" if chance is None else f"{chance:.2f}" for chance in chances],
        title: [leading(heads, score) for score in SCORES],
    }
    lines = [format_table(table, words=[title])]
    if len(set(Counter(head["layer"] for head in heads).values())) > 1:
        lines.append(
            "Importance is scaled within a layer, so it favours layers with few heads left."
        )
    lines.append("")
    holders: dict[str, list[str]] = defaultdict(list)
    for head in heads:  # the table below says which relation each syntactic head follows
        for role in {"syntax" if role.startswith("syntax") else role for role in head["roles"]}:
            holders[role].append(name(head))
    lines += [f"{role}: {', '.join(holders[role])}" for role in sorted(holders)]
    lines.append(f"{NO_ROLE}: {sum(not head['roles'] for head in heads)} of {len(heads)} heads")
    if result["syntax"]:
        legend = f"* {MARGIN} or more above the best fixed offset, on {ENOUGH_ARCS} arcs or more"
        lines += ["", format_table(syntax_table(result["syntax"]), words=["looks at"]), legend]
    elif result["sentences"]:
        lines.append("No relation has the two arcs that a score needs. Give --conllu more.")
    return "\n".join(lines)


def leading(heads: list[dict[str, Any]], score: str) -> str:
    if heads[0][score] is None:
        return "not scored: the text has no case of it"
    ranked = sorted(heads, key=lambda head: head[score], reverse=score != "entropy")
    return "  ".join(f"{name(head):>5} {head[score]:.2f}" for head in ranked[:LEADERS])


def name(head: dict[str, Any]) -> str:
    return "{layer}.{head}".format_map(head)


def syntax_table(relations: list[dict[str, Any]]) -> dict[str, list[str]]:
    """Columns by title, here and on the page. Rare relations are left out, unless all are rare."""
    rows = [row for row in relations if row["arcs"] >= ENOUGH_ARCS] or relations
    forms = {
        "relation": "{relation}{star}",
        "looks at": "{looks_at}",
        "arcs": "{arcs}",
        "best head": "{layer}.{head}",
        "accuracy": "{accuracy:.2f}",
        "baseline (offset)": "{baseline:.2f} (-{offset})",
        "chance": "{chance:.2f}",
    }
    return {
        title: [form.format(**row, star=" *" if row["clear"] else "") for row in rows]
        for title, form in forms.items()
    }
