"""`study=scorecard`: do these small runs agree with what was published of large ones?"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import yaml

from headlab.model import Layout

from .groups import Group, Pair
from .statistics import Difference

NOT_RUN = "not run", "unsettled"


@dataclass
class Finding:
    """An entry of findings.yaml, which explains the fields."""

    name: str
    published: str
    layout: str
    against: list[str]
    word: str
    last_result: str
    gap: Sequence[float] = ()

    def layouts(self, width: int, heads: int) -> list[Layout]:
        return [Layout.parse(name, width, heads) for name in (self.layout, *self.against)]

    def by_loss(self, gap: Difference) -> tuple[str, str]:
        """What was measured, and the result."""
        least, most = self.gap
        low, high = gap.mean - gap.half_width, gap.mean + gap.half_width
        result = "agrees" if least <= low and high <= most else "unsettled"
        return f"{gap:+.3f}", "disagrees" if high < least or most < low else result

    def by_recall(self, groups: list[Group]) -> tuple[str, str]:
        recalls = [group.recall for group in groups if group.recall]
        if len(recalls) < len(groups):
            return NOT_RUN
        own, *others = recalls
        result = "agrees" if all(own.is_below(other) for other in others) else "unsettled"
        measured = f"solved in {own} seeds, against {' and '.join(map(str, others))}"
        return measured, "disagrees" if any(other.is_below(own) for other in others) else result


@cache
def findings() -> list[Finding]:
    entries = yaml.safe_load(Path(__file__).with_name("findings.yaml").read_bytes())
    return [Finding(**entry) for entry in entries]


def check(
    groups: list[Group], add_gap: Callable[[Group, Group, int], Difference]
) -> tuple[list[dict[str, str]], list[Pair]]:
    """A row for each finding, and the pairs of those that more seeds may settle."""
    by_layout, base = {group.layout: group for group in groups}, groups[0].baseline
    rows, unsettled = [], []
    for finding in findings():
        layouts = finding.layouts(base.size[0], base.settings["heads"])
        found = [by_layout[layout] for layout in layouts if layout in by_layout]
        if len(found) < len(layouts):
            measured, result = NOT_RUN
        elif finding.gap:
            own, other = found
            measured, result = finding.by_loss(add_gap(own, other, len(groups) - 1))
            if result == "unsettled":
                unsettled.append((own, other))
        else:
            measured, result = finding.by_recall(found)
        said = {"name": finding.name, "published": finding.published}
        rows.append(said | {"measured": measured, "result": result})
    return rows, unsettled


def needs_recall(layout: Layout) -> bool:
    return any(layout in f.layouts(layout.width, layout.heads) for f in findings() if not f.gap)


def doubts(choice: Group, others: list[Group]) -> Iterator[str]:
    """For each kind of gap behind a choice that the scorecard did not get right."""
    for finding in findings():
        has_it = {finding.word in group.layout_name for group in (choice, *others)}
        if finding.gap and len(has_it) == 2 and finding.last_result != "agrees":
            verb = "contradict" if finding.last_result == "disagrees" else "could not confirm"
            yield f"runs this small {verb} the published finding that {finding.name}"
