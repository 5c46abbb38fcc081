"""A program as one page of HTML, for a notebook or a file. It has no scripts, and it loads nothing."""

import html
import linecache
import os
import re
import secrets
from collections import defaultdict
from collections.abc import Iterable, Iterator
from importlib import resources

from torchpure.inspection.listing import Line, printable
from torchpure.inspection.storages import SharedMemory, Storages, View, coverage
from torchpure.inspection.text import place_of, pure_listing, title_of, trace_listing, with_sources
from torchpure.ir.origin import Frame
from torchpure.runtime.inplace import remaining_copies
from torchpure.stages import Stages

CHUNK = 200
"""Lines that the browser lays out together, once they are scrolled into view. page.css has their height."""
MOST_MEMORIES, MOST_VIEWS, OPEN_ROWS = 200, 24, 30
_CELLS = 200
_CONTEXT_LINES = 2
_LOOK_FOR_DEFINITION = 200
_PARTS_OF_CODE = re.compile(r"(?:(\w+): (\w+(?:\[[^]]*\])?)(?= = |,$))?(?:(.*?)([\w.]+)(?=\())?(.*)", re.DOTALL)


def render(stages: Stages) -> str:
    page = _Page(stages).html()
    return page.encode("ascii", "xmlcharrefreplace").decode()  # Right in whatever encoding it is saved.


def document(stages: Stages) -> str:
    head = '<meta charset="utf-8"><meta name="viewport" content="width=device-width">'
    return f'<!doctype html>\n<html lang="en">{head}<title>{_text(title_of(stages))}</title>\n{render(stages)}</html>\n'


def _text(text: str) -> str:
    return html.escape(printable(text))


def in_bytes(size: int) -> str:
    unit = max(size.bit_length() - 1, 0) // 10
    return f"{size} B" if not unit else f"{size / 1024**unit:.4g} {'KMGTPE'[unit - 1]}iB"


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


class _Page:
    def __init__(self, stages: Stages) -> None:
        self.stages = stages
        self.pure, self.trace = pure_listing(stages), trace_listing(stages)
        self.storages = Storages(stages, self.trace)
        self.copies = defaultdict(list)
        for copy in remaining_copies(stages):
            self.copies[self.trace.frame_of(copy.origin)].append(copy)
        self.writes: dict[Frame | None, dict[str, list[int]]] = defaultdict(dict)
        for (frame, name), sizes in self.storages.writes.items():
            self.writes[frame][name] = sizes
        frames = dict.fromkeys(line.frame for line in self.trace.lines + self.pure.lines)
        prefix = secrets.token_hex(4)  # A notebook may show several pages.
        self.anchors = {frame: f"tp{prefix}-{index}" for index, frame in enumerate(frames) if frame is not None}

    def html(self) -> str:
        style = resources.files(__package__).joinpath("page.css").read_text("utf-8")
        return "\n".join(
            [
                f'<div class="torchpure tex2jax_ignore mathjax_ignore"><style>{style}</style>',
                f"<h2>{_text(title_of(self.stages))}</h2><p>{self._summary()}</p>",
                f'<div class="panes"><div><h3>Source</h3>{_box(self._source())}</div>',
                f"<div><h3>Pure graph</h3>{_box(self._code(self.pure.lines, anchored=True))}</div></div>",
                _section("Writes", list(self._write_rows()), "<th>Line<th>Source<th>Writes into<th>Cost"),
                self._memory_section(),
                "<details><summary>The trace, before its writes are removed</summary>",
                f"{_box(self._code(self.trace.lines, anchored=False))}</details></div>",
            ]
        )

    def _summary(self) -> str:
        writes = sum(map(len, self.storages.writes.values()))
        sizes = [copy.size for copies in self.copies.values() for copy in copies]
        cost = (
            f"A call copies {in_bytes(sum(sizes))} for {_count(len(sizes), 'write')}."
            if sizes
            else "No write costs a copy."
        )
        return (
            f"{_count(len(self.stages.trace.nodes), 'traced call')} with {_count(writes, 'write')} became "
            f"{_count(len(self.stages.graph.nodes), 'pure call')}. {cost if writes else ''}"
        )

    def _link(self, frame: Frame | None, text: str | None = None) -> str:
        if frame not in self.anchors:
            return _text(text or "")
        assert frame is not None
        return f'<a href="#{self.anchors[frame]}">{_text(text or place_of(frame))}</a>'

    def _source(self) -> Iterator[str]:
        files: dict[str, dict[int, Frame]] = defaultdict(dict)
        for frame in self.anchors:
            files[frame.filename].setdefault(frame.line, frame)
        in_graph = {line.frame for line in self.pure.lines}
        for filename, frames in files.items():
            yield f'<p class="file" title="{_text(filename)}">{_text(os.path.basename(filename))}</p>'
            source, last = linecache.getlines(filename), None
            for number in _lines_to_show(source, frames.values()):
                if last is not None and number != last + 1:
                    yield '<p class="idle">   ⋮</p>'
                last = number
                code = _text(source[number - 1].rstrip().expandtabs(4)) if number <= len(source) else ""
                if number not in frames:
                    yield f'<p class="idle">{number:4} {code}</p>'
                    continue
                frame = frames[number]
                anchor = self.anchors[frame]
                code = f'<a href="#{anchor}-calls">{code}</a>' if frame in in_graph else code
                yield f'<p id="{anchor}"><i>{number:4}</i> {code}{self._marks(frame)}</p>'

    def _marks(self, frame: Frame) -> str:
        names, copies = list(self.writes.get(frame, ())), self.copies.get(frame)
        marks = f" <mark>writes {_text(names[0])}{', …' * (len(names) > 1)}</mark>" if names else ""
        return marks + (f' <mark class="copy">copies {in_bytes(sum(c.size for c in copies))}</mark>' if copies else "")

    def _code(self, lines: list[Line], anchored: bool) -> Iterator[str]:
        unanchored = set(self.anchors) if anchored else set()
        for line in with_sources(lines):
            indent = "  " * line.depth
            if line.code:
                comment = line.comment and f"  <i># {_text(line.comment)}</i>"
                yield f"<p>{indent}{_highlighted(line.code)}{comment}</p>"
            elif line.frame is not None:
                anchor = f' id="{self.anchors[line.frame]}-calls"' if line.frame in unanchored else ""
                unanchored.discard(line.frame)
                yield f'<p class="from"{anchor}>{indent}{self._link(line.frame, f"# {line.comment}")}</p>'

    def _write_rows(self) -> Iterator[str]:
        """The dearest first."""
        costs = {
            frame: sum(copy.size for copy in self.copies.get(frame, ())) for frame in {**self.writes, **self.copies}
        }
        for frame in sorted(costs, key=lambda frame: -costs[frame]):
            targets = self.writes.get(frame, {})
            sizes = [size for sizes in targets.values() for size in sizes]
            names = ", ".join([*targets][:3]) + (f" and {len(targets) - 3:,} more" if len(targets) > 3 else "")
            times = f" in {_count(len(sizes), 'write')}" if len(sizes) > 1 else ""
            reasons = "; ".join(dict.fromkeys(copy.reason for copy in self.copies.get(frame, ())))
            cost = (
                f'<mark class="copy">copies {in_bytes(costs[frame])}</mark> {_text(reasons)}' if reasons else "no copy"
            )
            source = _text(frame.text) if frame else ""
            written = f"{_text(names)} <i>{in_bytes(sum(sizes))}{times}</i>" if sizes else ""
            yield f"<tr><td>{self._link(frame)}<td>{source}<td>{written}<td>{cost}"

    def _memory_section(self) -> str:
        shared = self.storages.shared()
        rows = [row for memory in shared[:MOST_MEMORIES] for row in self._memory_rows(memory)]
        if len(shared) > MOST_MEMORIES:
            rows.append(f'<tr><td colspan="4"><i>and {_count(len(shared) - MOST_MEMORIES, "more storage")}</i>')
        return _section("Shared memory", rows)

    def _memory_rows(self, memory: SharedMemory) -> Iterator[str]:
        extent, views = memory.extent, list(memory.views.values())
        about = f"{in_bytes(extent[1] - extent[0])}, {_count(len(views), 'tensor')}"
        yield f'<tr><th colspan="4">{_text(memory.name)} <i>{about}</i>'
        for view in views[:MOST_VIEWS]:
            layout, written = view.window.layout, " <mark>written</mark>" * view.written
            yield (
                f"<tr><td>{_text(view.name)}{written}<td><i>{layout!r}, strides {list(layout.strides)}</i>"
                f'<td>{self._link(view.frame) or "input"}<td class="bar">{_bar(view, extent)}'
            )
        if len(views) > MOST_VIEWS:
            yield f'<tr><td colspan="4"><i>and {_count(len(views) - MOST_VIEWS, "more view")}</i>'


def _lines_to_show(source: list[str], frames: Iterable[Frame]) -> list[int]:
    """The lines that ran, a few around each, and the definitions that they are in."""
    shown: set[int] = set()
    for frame in frames:
        earlier = range(min(frame.line, len(source)), max(frame.line - _LOOK_FOR_DEFINITION, 0), -1)
        first = next((number for number in earlier if f"def {frame.function}(" in source[number - 1]), None)
        shown.update((frame.line, first or frame.line))
        shown.update(range(max(frame.line - _CONTEXT_LINES, first or 1), min(frame.line, len(source) + 1)))
        for number in range(frame.line + 1, min(frame.line + _CONTEXT_LINES, len(source)) + 1):
            if not source[number - 1].strip():
                break
            shown.add(number)
    return sorted(number for number in shown if number > 0)


def _highlighted(code: str) -> str:
    match = _PARTS_OF_CODE.fullmatch(code)
    assert match is not None
    name, kind, before, function, rest = (html.escape(part or "") for part in match.groups())
    return f"{name and f'{name}<i>: {kind}</i>'}{before}{function and f'<b>{function}</b>'}{rest}"


def _box(lines: Iterable[str]) -> str:
    items = list(lines)
    chunks = ["".join(items[start : start + CHUNK]) for start in range(0, len(items), CHUNK)]
    lazy = "".join(f'<div class="chunk">{chunk}</div>\n' for chunk in chunks[1:-1])
    return f'<div class="code" tabindex="0">{"".join(chunks[:1])}{lazy}{"".join(chunks[1:][-1:])}</div>'


def _section(title: str, rows: list[str], header: str = "") -> str:
    """A long table shows its first rows, and the rest on request."""
    if not rows:
        return ""
    cut = next((index for index in range(OPEN_ROWS, len(rows)) if header or "<th" in rows[index]), len(rows))
    more = f"<details><summary>More</summary><table>{''.join(rows[cut:])}</table></details>" if rows[cut:] else ""
    return f"<h3>{title}</h3><table>{header and f'<tr>{header}'}{''.join(rows[:cut])}</table>{more}"


def _bar(view: View, extent: tuple[int, int]) -> str:
    runs = coverage(view.window, extent, _CELLS)
    path = "".join(f"M{start * _CELLS:.1f} 0v1h{max(length * _CELLS, 0.4):.1f}V0z" for start, length in runs)
    kind = ' class="written"' * view.written
    return f'<svg{kind} viewBox="0 0 {_CELLS} 1" preserveAspectRatio="none"><path d="{path}"/></svg>'
