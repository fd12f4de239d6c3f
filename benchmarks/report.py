"""Results as Markdown tables and as a chart."""

import math
from xml.sax.saxutils import escape

from benchmarks.peers import ADK, DBOS_ON_ADK, DBOS_ON_OURS, DBOS_UNDECORATED, DURABLE, ENCRYPTED, OURS

WORKING_TREE, RELEASE = "working tree", "release"
SHORT_RUN, LONG_RUN = "500 steps", "5,000 steps"
_COLOURS = {"postgresql": "#2f6690", "sqlite": "#d17a22"}


def _number(value):
    if isinstance(value, int):
        return f"{value:,}"
    return f"{value:,.0f}" if value >= 100 else f"{value:.3f}" if 1 <= value < 1.1 else f"{value:.3g}"


def table(kind, rows):
    names = list(dict.fromkeys(name for row in rows.values() for name in row))
    ratios = {"ADK ÷ ours": lambda row: f"**{row[ADK] / row[OURS]:.1f}**"} if ADK in names else {}
    if ENCRYPTED in names:
        ratios[f"{ENCRYPTED} ÷ without"] = lambda row: f"**{row[ENCRYPTED] / row[OURS]:.2f}**"
    if RELEASE in names:
        ratios[f"{WORKING_TREE} ÷ {RELEASE}"] = lambda row: f"**{row[WORKING_TREE] / row[RELEASE]:.2f}**"
    if LONG_RUN in names:
        ratios["5,000 ÷ 500"] = lambda row: f"**{row[LONG_RUN] / row[SHORT_RUN]:.1f}**"
    is_timed = DBOS_UNDECORATED not in names
    for name in (DBOS_ON_ADK, DBOS_ON_OURS) if DURABLE in names and is_timed else ():
        ratios[f"{name} ÷ {DURABLE}"] = lambda row, name=name: f"**{row[name] / row[DURABLE]:.1f}**"
    lines = [[f"{kind}, ms" if is_timed else kind, *names, *ratios], ["---"] * (1 + len(names) + len(ratios))]
    for work, row in rows.items():
        ratio = [written(row) for written in ratios.values()]
        lines.append([work, *(_number(row[name]) if name in row else "" for name in names), *ratio])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def chart(results):
    """How many times faster than DatabaseSessionService, on a logarithmic axis."""
    works = [work for work in dict.fromkeys(w for rows in results.values() for w in rows) if "Disk" not in work]
    left, top, step = 290, 50, 38
    bottom = top + step * len(works)

    def x(ratio):
        return left + 200 * math.log10(ratio)

    def text(x, y, words, extra=""):
        return f'<text x="{x:.0f}" y="{y}" {extra}>{escape(words)}</text>'

    shapes = [text(10, 22, "Times faster than DatabaseSessionService", 'font-weight="bold"')]
    for tick in (1, 2, 5, 10, 20, 50):
        shapes.append(f'<path d="M{x(tick):.0f} {top - 6}V{bottom}" stroke="#ddd"/>')
        shapes.append(text(x(tick), bottom + 16, str(tick), 'text-anchor="middle"'))
    for place, (kind, rows) in enumerate(results.items()):
        shapes.append(text(480 + 90 * place, 22, f"■ {kind}", f'fill="{_COLOURS[kind]}"'))
        for work in filter(rows.get, works):
            ratio, y = rows[work][ADK] / rows[work][OURS], top + step * works.index(work) + 15 * place
            shapes.append(f'<path d="M{left} {y + 6}H{x(ratio):.0f}" stroke="{_COLOURS[kind]}" stroke-width="13"/>')
            shapes.append(text(max(left, x(ratio)) + 4, y + 11, f"{ratio:.1f}"))
    shapes += [text(left - 8, top + step * n + 18, work, 'text-anchor="end"') for n, work in enumerate(works)]
    font = 'font-family="sans-serif" font-size="12"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 720 {bottom + 26}" {font}>'
    return "\n".join([head, '<rect width="100%" height="100%" fill="#fff"/>', *shapes, "</svg>\n"])
