"""A survey in a few lines of text."""

from collections import Counter, defaultdict
from typing import Any

from .survey import NO_ROLE, SCORES
from .syntax import ENOUGH_ARCS, MARGIN

LEADERS = 5


def describe(result: dict[str, Any]) -> str:
    heads = result["heads"]
    lines = [f"{'score':16}{'chance':>7}   leaders, as layer.head and score"]
    for score in SCORES:
        label = "lowest entropy" if score == "entropy" else score.replace("_", "-")
        if result["chance"][score] is None:
            lines.append(f"{label:16}{'-':>7}   not scored: the text has no case of it")
            continue
        ranked = sorted(heads, key=lambda head: head[score], reverse=score != "entropy")
        cells = "  ".join(f"{name(head):>5} {head[score]:.2f}" for head in ranked[:LEADERS])
        lines.append(f"{label:16}{result['chance'][score]:>7.2f}  {cells}")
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


def name(head: dict[str, Any]) -> str:
    return f"{head['layer']}.{head['head']}"


def worth_showing(relations: list[dict[str, Any]]) -> list[dict[str, Any]]:
    return [row for row in relations if row["arcs"] >= ENOUGH_ARCS] or relations


def syntax_table(relations: list[dict[str, Any]]) -> list[str]:
    if not relations:
        return ["No relation has the two arcs that a score needs. Give --conllu more sentences."]
    lines = ["relation    looks at    arcs  best head  accuracy  baseline (offset)  chance"]
    for row in worth_showing(relations):
        offset = f"(-{row['offset']})"
        lines.append(
            f"{row['relation']:12}{row['looks_at']:10}{row['arcs']:>6}{name(row):>11}"
            f"{row['accuracy']:>10.2f}{row['baseline']:>10.2f}{offset:>9}"
            f"{row['chance']:>8.2f}{'  *' * row['clear']}"
        )
    return [
        *lines,
        f"* {MARGIN} or more above the best fixed offset, on {ENOUGH_ARCS} arcs or more",
    ]
