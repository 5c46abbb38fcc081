"""The `torchpure` command, on good files, bad files, and files that try to run code."""

import io
import json
import pickle
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import torch
from torch.export import Dim
from typer.testing import CliRunner

import torchpure
from torchpure.command import app
from torchpure.inspection.job import split_source

FACTORY = """\
import torch

class Running(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(2, 3))

    def forward(self, x, scale=1):
        self.total[0] += x.sum(0)  # café
        return x * self.total[0] * scale

def make():
    print("building")
    return Running(), (torch.ones(4, 3),)

def dynamic():
    return Running(), (torch.ones(4, 3),), {"scale": 2}, ({0: torch.export.Dim("batch")}, None)

def branches():
    return lambda x: x if x.sum() > 0 else -x, (torch.ones(2),)

def differs():
    return lambda x: x + torch.compiler.is_compiling(), (torch.ones(2),)

def bare_tensor():
    return Running(), torch.ones(3)

def broken():
    return 1 / 0

def quits():
    raise SystemExit(0)

def wrong_example():
    return Running(), (torch.ones(4, 5),)
"""


class Running(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(2, 3))
        self.offset = torch.ones(3)

    def forward(self, x, *, extra):
        self.total[0] += x.sum(0)
        return {"y": x.repeat(2, 1) * self.total[0] + self.offset + extra["bias"]}


@pytest.fixture(autouse=True)
def workplace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("model.py").write_text(FACTORY, "utf-8")
    yield
    for name, module in list(sys.modules.items()):
        if str(vars(module).get("__file__") if module else "").startswith(str(tmp_path)):
            del sys.modules[name]


def saved_bytes(module, args, kwargs=None, export=torch.export.export, **options):
    file = io.BytesIO()
    torch.export.save(export(module, args, kwargs, **options), file)
    return file.getvalue()


@pytest.fixture(scope="module")
def saved():
    sizes = ({0: Dim("batch", max=64)}, {"bias": None})
    return saved_bytes(Running(), (torch.ones(4, 3),), {"extra": {"bias": torch.ones(3)}}, dynamic_shapes=sizes)


def run(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def succeeds(*arguments):
    result = run(*arguments)
    assert result.exit_code == 0, result.output
    return result.stdout


def one_line(result, status=2):
    assert (result.exit_code, result.stdout) == (status, ""), result.output
    (line,) = result.stderr.replace("building\n", "").splitlines()
    return line


def test_the_installed_command():
    command = Path(sys.executable).with_name("torchpure")
    assert subprocess.run([command, "--version"], capture_output=True, text=True).stdout.startswith("torchpure 0.")


def test_help_lists_the_commands_and_exit_codes():
    assert all(word in succeeds("--help") for word in ("show", "check", "export", "Exit codes"))


def test_show():
    pure, trace = succeeds("show", "model.py:make"), succeeds("show", "model.py:make", "--trace")
    assert pure.startswith("def Running(") and "# model.py:9: self.total[0] += x.sum(0)  # café" in pure
    assert "aten.add_" in trace and "aten.add_" not in pure
    assert "select_copy" in succeeds("show", "model.py:make", "--remove", "mutations_and_views")
    assert succeeds("show", "model.py:make", "-o", "page.html") == ""
    assert Path("page.html").read_text().startswith("<!doctype html>")


def test_progress_goes_to_stderr():
    result = run("show", "model.py:make", "--progress")
    assert "Capturing..." in result.stderr and "Capturing" not in result.stdout


def test_check():
    assert succeeds("check", "model.py:make") == "The candidate matches eager.\n"
    assert succeeds("check", "model.py:make", "--candidate", "export") == "The candidate matches eager.\n"
    result = run("check", "model.py:differs")
    assert result.exit_code == 1 and "value: result: 2 of 2 elements differ" in result.stdout
    succeeds("check", "model.py:differs", "--atol", 2)
    assert "strides" in one_line(run("check", "model.py:make", "--ignore", "stride"))


def test_a_declined_capture_names_the_line():
    result = run("export", "model.py:branches", "-o", "out.pt2")
    assert result.exit_code == 3 and "model.py:20" in result.stderr and not Path("out.pt2").exists()
    assert "model.py:9" in one_line(run("show", "model.py:wrong_example"), 3)


def test_export_keeps_state_keywords_and_dynamic_sizes():
    succeeds("export", "model.py:dynamic", "-o", "out.pt2")
    loaded = torch.export.load("out.pt2").module()
    assert [loaded(torch.ones(7, 3), scale=2)[0, 0].item() for _ in range(2)] == [14, 28]


def test_export_to_onnx():
    runtime = pytest.importorskip("onnxruntime")
    succeeds("export", "model.py:make", "-o", "out.onnx")
    feed = {"x": torch.ones(4, 3).numpy(), "total": torch.ones(2, 3).numpy()}
    (total,) = runtime.InferenceSession("out.onnx").run(["total.next"], feed)
    assert total.tolist() == [[5, 5, 5], [1, 1, 1]]


@pytest.mark.parametrize("flags", [(), ("--trust",)])
def test_a_saved_program_becomes_pure_and_stays_dynamic(saved, flags):
    Path("in.pt2").write_bytes(saved)
    assert "aten.add_" in succeeds("show", "in.pt2", "--trace", *flags)
    succeeds("check", "in.pt2", *flags)
    succeeds("export", "in.pt2", "-o", "in.pt2", *flags)
    program, eager = torch.export.load("in.pt2"), Running()
    assert list(program.graph_signature.buffers_to_mutate.values()) == ["total"]
    assert [bounds.upper for bounds in program.range_constraints.values()] == [64]
    loaded, extra = program.module(), {"bias": torch.rand(3)}
    for x in torch.rand(2, 9, 3):
        torch.testing.assert_close(loaded(x, extra=extra), eager(x, extra=extra))


class Uneven(torch.nn.Module):
    def forward(self, x):
        return x + 1 if x.shape[0] % 3 == 1 else x


def test_sizes_under_guard_code_are_fixed_unless_it_is_trusted():
    Path("in.pt2").write_bytes(saved_bytes(Uneven(), (torch.ones(4),), dynamic_shapes=({0: Dim.AUTO},)))
    result = run("show", "in.pt2")
    assert "float32[4]" in result.stdout and "--trust" in result.stderr
    succeeds("export", "in.pt2", "-o", "out.pt2", "--trust")
    loaded = torch.export.load("out.pt2").module()
    assert loaded(torch.ones(7)).sum() == 14
    with pytest.raises((AssertionError, RuntimeError)):
        loaded(torch.ones(6))


class Varied(torch.nn.Module):
    def forward(self, x, text):
        x[:, ::2].t().normal_()
        with torch.no_grad():
            found = x.nonzero().float() * x[0, 0].item()
        return torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)), found.sum(0)


@pytest.mark.parametrize("export", [torch.export.export, torchpure.export])
def test_ordinary_files_need_no_trust(export):
    Path("in.pt2").write_bytes(saved_bytes(Varied(), (torch.ones(2, 4), 'it\'s "text"'), export=export))
    succeeds("check", "in.pt2")


def test_a_saved_program_that_writes_a_parameter():
    model = torch.nn.Embedding(3, 2, max_norm=0.1)
    Path("in.pt2").write_bytes(saved_bytes(model, (torch.tensor([1]),), export=torchpure.export))
    succeeds("check", "in.pt2")
    succeeds("check", "in.pt2", "--candidate", "export")


@pytest.mark.slow
@pytest.mark.parametrize("candidate", ["inductor", "torch.compile"])
def test_compiled_candidates(candidate):
    succeeds("check", "model.py:make", "--candidate", candidate)


def test_output_is_whole_or_absent():
    pytest.importorskip("resource")
    limited = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (2000, 2000))"
    script = f"from torchpure.command import main; {limited}; main()"
    Path("out.pt2").write_text("old")
    command = [sys.executable, "-B", "-c", script, "export", "model.py:make", "-o", "out.pt2"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 2 and result.stderr.endswith("out.pt2 cannot be written: File too large\n")
    assert Path("out.pt2").read_text() == "old" and not list(Path().glob(".torchpure*"))


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("show absent.py:make", "absent.py does not exist"),
        ("show absent.pt2", "absent.pt2 does not exist"),
        ("show .", "is not a file"),
        ("show model.py", "model.py:factory"),
        ("show model.py:mak", "has no function mak. Its functions are: make, dynamic"),
        ("show model.py:bare_tensor", "with args a tuple"),
        ("show model.py:broken", "ZeroDivisionError: division by zero (model.py:29)"),
        ("show model.py:quits", "SystemExit"),
        ("show model.py:make --import absent_module", "No module named 'absent_module'"),
        ("export model.py:make -o out.txt", "must end in .pt2 or .onnx"),
        ("export model.py:make -o absent/out.pt2", "the folder absent does not exist"),
    ],
)
def test_bad_arguments(arguments, cause):
    assert cause in one_line(run(*arguments.split()))


def test_a_traceback_on_request():
    assert "return 1 / 0" in run("show", "model.py:broken", "--traceback").stderr


@pytest.mark.parametrize(
    ("path", "encode"),
    [
        ("a folder/my model.v2.py", lambda text: text.encode()),
        ("UPPER.PY", lambda text: text.replace("\n", "\r").encode()),
        ("bom.py", lambda text: text.encode("utf-8-sig")),
        ("crlf.py", lambda text: text.replace("\n", "\r\n").encode()),
        ("copy.py", lambda text: f"# coding: latin-1\n{text}".encode("latin-1")),
        ("a:b/model.py", lambda text: text.encode()),
    ],
)
def test_factory_files_as_people_save_them(path, encode):
    Path(path).parent.mkdir(exist_ok=True)
    Path(path).write_bytes(encode(FACTORY))
    assert "self.total[0] += x.sum(0)  # café\n" in succeeds("show", f"{path}:make")


def test_a_factory_imports_its_neighbours():
    Path("project/nets").mkdir(parents=True)
    for name, text in {"__init__": "", "nets/__init__": "", "layers": FACTORY}.items():
        Path(f"project/{name}.py").write_text(text, "utf-8")
    Path("project/nets/build.py").write_text("from ..layers import make")
    Path("script.py").write_text("from model import make")
    succeeds("check", "project/nets/build.py:make")
    succeeds("check", "script.py:make")


def test_drive_letters_stay_in_the_path():
    assert split_source(r"C:\models\net.py:make") == (Path(r"C:\models\net.py"), "make")
    assert split_source(r"C:\models\net.pt2") == (Path(r"C:\models\net.pt2"), None)
    assert split_source("C:net.py") == (Path("C:net.py"), None)


def members(data):
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        return {name.partition("/")[2]: archive.read(name) for name in archive.namelist()}


def zipped(parts):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        for name, data in parts.items():
            archive.writestr(f"archive/{name}", data)
    return file.getvalue()


def torch_saved(value):
    file = io.BytesIO()
    torch.save(value, file)
    return file.getvalue()


GRAPH, SAMPLES = "models/model.json", "data/sample_inputs/model.pt"


def compiled_only(data):
    parts = members(data) | {"data/aotinductor/model/model.so": b"not a library"}
    del parts[GRAPH]
    return zipped(parts)


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda data: b"", "is empty"),
        (lambda data: data[: len(data) // 2], "is cut off"),
        (lambda data: data[:-1], "is cut off"),
        (lambda data: data.replace(b"graph_module", b"graph_modulo"), "is damaged"),
        (lambda data: b"hello", "was not saved by torch.export.save"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1", "Git LFS"),
        (lambda data: torch_saved({"weight": torch.ones(1)}), "may come from torch.save"),
        (lambda data: zipped(members(data) | {GRAPH: b"{"}), "cannot be loaded: JSONDecodeError"),
        (lambda data: zipped(members(data) | {SAMPLES: b""}), "no example inputs"),
        (
            lambda data: zipped({k: v.replace(b"builtins.dict", b"my.Output") for k, v in members(data).items()}),
            "--import",
        ),
        (compiled_only, "AOTInductor"),
    ],
)
def test_bad_files(saved, spoil, cause):
    Path("bad.pt2").write_bytes(spoil(saved))
    assert cause in one_line(run("show", "bad.pt2"))


# Each of these files, if it gets its way, makes an empty file named `marker` in the test's own folder.
MARK = "open('marker', 'w').close()"


class Marker:
    def __reduce__(self):
        return Path.touch, (Path("marker"),)


def in_json(name, change):
    def spoil(parts):
        tree = json.loads(parts[name])
        change(tree)
        parts[name] = json.dumps(tree).encode()

    return spoil


def in_text(old, new):
    def spoil(parts):
        assert old.encode() in parts[GRAPH]
        parts[GRAPH] = parts[GRAPH].replace(old.encode(), json.dumps(new)[1:-1].encode())

    return spoil


def payload(folder, path_name, data, use_pickle=True):
    def spoil(parts):
        entry = {"path_name": path_name, "is_param": False, "use_pickle": use_pickle, "tensor_meta": None}
        in_json(f"data/{folder}/model_{folder}_config.json", lambda tree: tree["config"].update(extra=entry))(parts)
        parts[f"data/{folder}/{path_name}"] = data

    return spoil


def in_signature(**fields):
    return in_json(GRAPH, lambda tree: tree["graph_module"]["module_call_graph"][0]["signature"].update(fields))


def container(kind, context):
    leaf = {"type": None, "context": None, "children_spec": []}
    return in_signature(out_spec=json.dumps([1, {"type": kind, "context": context, "children_spec": [leaf]}]))


def first_node(target, **arguments):
    inputs = [{"name": name, "arg": value, "kind": 1} for name, value in arguments.items()]
    node = {"target": target, "inputs": inputs, "outputs": [], "metadata": {}}
    return in_json(GRAPH, lambda tree: tree["graph_module"]["graph"]["nodes"].insert(0, node))


def rename_buffer(parts):
    name = f'a" if {MARK.replace(".close()", "")} else "b'
    in_text('total", "persistent', "NAME")(parts)
    parts[GRAPH] = parts[GRAPH].replace(b"NAME", json.dumps(name)[1:].encode() + b', "persistent')
    in_json("data/weights/model_weights_config.json", lambda t: t["config"].update({name: t["config"].pop("total")}))(
        parts
    )


def with_recipe(overload):
    arguments = {"filename": "marker", "shared": True, "size": 1}
    recipe = {"op": "aten.from_file.default", "arguments": arguments, "written": [], "windows": []}
    return first_node(
        f"torch.ops.torchpure.call_on_copies.{overload}",
        recipe={"as_string": json.dumps(recipe)},
        operands={"as_tensors": []},
        numbers={"as_ints": []},
    )


FILE = {"filename": {"as_string": "marker"}, "shared": {"as_bool": True}, "size": {"as_int": 1}}
CODE = {
    "example inputs": lambda parts: parts.update({SAMPLES: torch_saved(Marker())}),
    "legacy weights": lambda parts: parts.update({"data/weights/model.pt": torch_saved(Marker())}),
    "legacy constants": lambda parts: parts.update({"data/constants/model.pt": torch_saved(Marker())}),
    "subclass weight": payload("weights", "weight_9", torch_saved(Marker())),
    "subclass constant": payload("constants", "tensor_9", torch_saved(Marker())),
    "opaque object": payload("constants", "opaque_obj_9", pickle.dumps(Marker())),
    "size expression": in_text("Symbol(", f"{MARK} or Symbol("),
    "string in a size expression": in_text("Symbol(", f'Max("{MARK} or 1", 1) * Symbol('),
    "argument name": in_signature(forward_arg_names=["x", "extra", f"more={MARK}"]),
    "buffer name": rename_buffer,
    "enumeration": container("builtins.dict", json.dumps([{"__enum__": True, "fqn": "marking:Kind", "name": "a"}])),
    "default factory": container(
        "collections.defaultdict",
        {"default_factory_module": "marking", "default_factory_name": "x", "dict_context": []},
    ),
    "operator on files": first_node("torch.ops.aten.from_file.default", **FILE),
    "operator in a recipe": with_recipe("default"),
    "operator in a random recipe": with_recipe("random"),
    "function as an operator": first_node("torch.save", obj={"as_int": 1}, f={"as_string": "marker"}),
}


def write_spoiled(saved, spoil):
    parts = members(saved)
    spoil(parts)
    Path("bad.pt2").write_bytes(zipped(parts))
    Path("marking.py").write_text(MARK)
    sys.path.append(str(Path.cwd()))


@pytest.mark.parametrize("name", CODE)
def test_a_file_that_would_run_code_is_refused(saved, name):
    write_spoiled(saved, CODE[name])
    assert "pass --trust" in one_line(run("check", "bad.pt2"))
    assert not Path("marker").exists()


@pytest.mark.parametrize("name", [name for name in CODE if "operator" not in name])
def test_trust_lets_that_code_run(saved, name):
    """So the refusals above stop something real."""
    write_spoiled(saved, CODE[name])
    run("check", "bad.pt2", "--trust")
    assert Path("marker").exists()


def test_guard_code_is_dropped_unless_trusted(saved):
    write_spoiled(saved, in_json(GRAPH, lambda tree: tree.update(guards_code=[f"not {MARK}"])))
    succeeds("export", "bad.pt2", "-o", "out.pt2")
    assert not Path("marker").exists() and b"marker" not in Path("out.pt2").read_bytes()
    succeeds("check", "bad.pt2", "--trust")
    assert Path("marker").exists()


def test_a_pickle_inside_the_example_inputs_stays_closed(saved):
    write_spoiled(saved, lambda parts: parts.update({SAMPLES: torch_saved(torch_saved(Marker()))}))
    assert "no example inputs" in one_line(run("show", "bad.pt2"))
    assert not Path("marker").exists()


def test_compiled_models_beside_a_graph_are_not_loaded(saved):
    write_spoiled(saved, lambda parts: parts.update({"data/aotinductor/model/model.so": b"not a library"}))
    succeeds("check", "bad.pt2")
