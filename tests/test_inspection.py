"""`print(program)`, the page, and the demo."""

import ast
import math
import operator
import re
import runpy
from html.parser import HTMLParser

import pytest
import torch
from torch.testing._internal.two_tensor import TwoTensor

import torchpure
from examples import demo
from torchpure.inspection.page import in_bytes
from torchpure.inspection.storages import coverage
from torchpure.layout.layout import Layout
from torchpure.layout.windows import Window
from torchpure.runtime.inplace import remaining_copies


def step(cache, x):
    row = cache[1]
    row.add_(x)
    return row, cache.sum()


def example():
    return torch.zeros(4, 3), torch.ones(3)


def place(function, offset):
    return f"test_inspection.py:{function.__code__.co_firstlineno + offset}"


def test_the_trace_shows_views_and_writes():
    assert torchpure.capture(step, example()).describe("trace").splitlines() == [
        "def step(",
        "    cache: float32[4, 3],  # written",
        "    x: float32[3],",
        "):",
        f"    # {place(step, 1)}: row = cache[1]",
        "    select: float32[3] = aten.select.int(cache, 0, 1)  # views cache",
        f"    # {place(step, 2)}: row.add_(x)",
        "    aten.add_.Tensor(select, x)  # writes cache",
        f"    # {place(step, 3)}: return row, cache.sum()",
        "    sum_1: float32 = aten.sum.default(cache)",
        "    return (",
        "        select,  # result.0",
        "        sum_1,  # result.1",
        "    )",
    ]


def test_the_pure_graph_says_where_its_outputs_go():
    text = str(torchpure.capture(step, example()))
    assert "# written back to cache" in text and "# result.0, in the memory of cache" in text
    assert f"# {place(step, 2)}: row.add_(x)" in text and "add_." not in text


def with_constants(cache, x):
    first, second = x.split([1, 2])
    cache[0, 1:] = second.clamp(max=math.inf) * torch.tensor([1.5, -2.0])
    return cache.to(torch.float64).max(0), first + torch.arange(2)


def with_sizes(cache, x):
    cache[1:] += x
    return cache.new_ones(cache.shape[0] * 2), cache.nonzero().sum(), x[0].item()


def with_regions(cache, x):
    return torch.cond(x.sum() > 0, lambda t: t.add_(x) * 2, lambda t: t - 1, (cache,))


@pytest.mark.parametrize("fn", [step, with_constants, with_sizes, with_regions])
def test_the_text_is_python_that_computes_the_graph(fn):
    sizes = ({0: torch.export.Dim.DYNAMIC}, None) if fn is with_sizes else None
    program = torchpure.capture(fn, example(), dynamic_shapes=sizes)
    ast.parse(program.describe("trace"))
    names = {"torch": torch, "aten": torch.ops.aten, "operator": operator, "math": math}
    exec(f"from __future__ import annotations\n{program}", names)
    torch.testing.assert_close(names[fn.__name__](*example()), program.graph_module(*example()))


class Page(HTMLParser):
    def __init__(self, program):
        super().__init__()
        self.tags, self.attributes, self.texts, self.rows = set(), [], [], []
        self.html = program._repr_html_()
        self.feed(self.html)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes += attributes
        if tag in ("tr", "p", "h3", "summary"):
            self.rows.append("")
        elif tag == "td":
            self.rows[-1] += "|"

    def handle_data(self, data):
        self.texts.append(data)
        if self.rows:
            self.rows[-1] += data

    def values(self, wanted):
        return [value for name, value in self.attributes if name == wanted]

    def row(self, start):
        (row,) = [row for row in self.rows if row.startswith(start)]
        return row


def test_the_page_shows_who_shares_and_who_writes():
    page = Page(torchpure.capture(step, example()))
    assert page.row(f"|{place(step, 2)}").strip() == f"|{place(step, 2)}|row.add_(x)|cache 12 B|no copy"
    assert page.row("cache 48 B") == "cache 48 B, 2 tensors"
    assert page.row("|select").startswith(f"|select written|float32[3], strides [1]|{place(step, 1)}")
    assert any(row.endswith("def step(cache, x):") for row in page.rows)


def test_the_page_counts_what_is_still_copied():
    def shift(x):
        x[1:].copy_(x[:-1].clone())
        x.view(16, 16).t().normal_()

    program = torchpure.capture(shift, (torch.zeros(256),))
    total = sum(copy.size for copy in remaining_copies(program.stages))
    assert total and f"A call copies {in_bytes(total)}" in Page(program).html


def test_writes_inside_a_branch():
    program = torchpure.capture(with_regions, example())
    assert "aten.add_.Tensor(cache, x)  # writes cache" in program.describe("trace")
    assert "|cache 48 B|" in Page(program).row(f"|{place(with_regions, 1)}")


def test_inputs_and_subclasses_that_share_memory():
    base = torch.zeros(6)
    page = Page(torchpure.capture(lambda a, b: a.a + b, (TwoTensor(base[:4], torch.zeros(4)), base[2:])))
    assert page.row("a.a 24 B") == "a.a 24 B, 2 tensors"


def test_the_page_is_self_contained_and_keeps_to_itself():
    program = torchpure.capture(step, example())
    page, again = Page(program), Page(program)
    ids = page.values("id")
    assert len(set(ids)) == len(ids) and set(ids).isdisjoint(again.values("id"))
    assert page.values("href") and all(link[0] == "#" and link[1:] in ids for link in page.values("href"))
    assert page.html.isascii() and not re.search(r"src=|url\(|@import|<script", page.html)
    style = re.sub(r"/\*.*?\*/|@media[^{]*\{", "", page.texts[0])
    selectors = [part.strip() for rule in re.findall(r"([^{}]+)\{", style) for part in rule.split(",")]
    assert selectors and all(selector.startswith(".torchpure") for selector in selectors)


def test_users_text_stays_text(tmp_path):
    markup = '<img src=x onerror="1">'
    path = tmp_path / f"{markup}.py"
    path.write_text(
        f"def fn(named):\n    for x in named.values(): x[0].add_(1)  # {markup} é \x1b[2J\n    return named"
    )
    fn = runpy.run_path(str(path))["fn"]
    fn.__name__ = markup
    program = torchpure.capture(fn, ({f"{markup}\nimport os": torch.ones(2, 2)},))
    page = Page(program)
    assert "img" not in page.tags and not page.values("onerror") and f"# {markup} é" in "".join(page.texts)
    for text in (str(program), program.describe("trace")):
        assert len(ast.parse(text).body) == 1 and "\x1b" not in text


def test_source_that_cannot_be_read():
    program = torchpure.capture(eval(compile("lambda x: x[0].add_(1)", "<lost>", "eval")), (torch.ones(2),))
    assert "# <lost>:1\n" in str(program) and Page(program).row("|<lost>:1")
    assert "0 traced calls" in Page(torchpure.capture(lambda: 1, ())).html


def test_a_large_page_grows_only_with_its_listings():
    def fill(x):
        for row in range(len(x)):
            x[row].add_(row)

    page = Page(torchpure.capture(fill, (torch.zeros(500, 4),)))
    assert page.row(f"|{place(fill, 2)}").count("in 500 writes") and page.row("|and 477 more views")
    assert len(page.values("d")) == 24 and "chunk" in page.values("class")


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x[2],
        lambda x: x[:, 1],
        lambda x: x.diagonal(),
        lambda x: x[::2, 1:3].t(),
        lambda x: x[:1].expand(3, 4),
        lambda x: x[0].unfold(0, 2, 1),
    ],
)
def test_bars_cover_exactly_the_elements_of_a_view(view):
    tensor = view(torch.arange(16, dtype=torch.int32).view(4, 4))
    runs = coverage(Window(Layout.of(tensor), tensor.storage_offset() * 4), (0, 64), 200)
    covered = {index for start, length in runs for index in range(round(start * 16), round((start + length) * 16))}
    assert covered == set(tensor.flatten().tolist())


def test_sizes_in_bytes():
    assert list(map(in_bytes, (0, 1023, 1536, 3 << 30))) == ["0 B", "1023 B", "1.5 KiB", "3 GiB"]


def test_the_demo(tmp_path, capsys):
    assert demo.main(tmp_path) == 0
    assert "matches eager" in capsys.readouterr().out
    assert {path.name for path in tmp_path.iterdir()} == {"decoder.pt2", "decoder.html"}
