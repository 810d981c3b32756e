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
    if result["sentences"]:
        lines += ["", *syntax_table(result["syntax"])]
    return "\n".join(lines)


def leading(heads: list[dict[str, Any]], score: str) -> str:
    if heads[0][score] is None:
        return "not scored: the text has no case of it"
    ranked = sorted(heads, key=lambda head: head[score], reverse=score != "entropy")
    return "  ".join(f"{name(head):>5} {head[score]:.2f}" for head in ranked[:LEADERS])


def name(head: dict[str, Any]) -> str:
    return f"{head['layer']}.{head['head']}"


def worth_showing(relations: list[dict[str, Any]]) -> list[dict[str, Any]]:
    return [row for row in relations if row["arcs"] >= ENOUGH_ARCS] or relations


def syntax_table(relations: list[dict[str, Any]]) -> list[str]:
    if not relations:
        return ["No relation has the two arcs that a score needs. Give --conllu more sentences."]
    rows = worth_showing(relations)
    table = {
        "relation": [row["relation"] + " *" * row["clear"] for row in rows],
        "looks at": [row["looks_at"] for row in rows],
        "arcs": [str(row["arcs"]) for row in rows],
        "best head": [name(row) for row in rows],
        "accuracy": [f"{row['accuracy']:.2f}" for row in rows],
        "baseline (offset)": [f"{row['baseline']:.2f} (-{row['offset']})" for row in rows],
        "chance": [f"{row['chance']:.2f}" for row in rows],
    }
    return [
        format_table(table, words=["looks at"]),
        f"* {MARGIN} or more above the best fixed offset, on {ENOUGH_ARCS} arcs or more",
    ]
