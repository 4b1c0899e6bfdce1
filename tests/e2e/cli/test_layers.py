"""A folder of src/ includes only itself and the folders in the rows above its own."""

import collections
import re
from pathlib import Path

SOURCE = Path(__file__).resolve().parents[3] / "src"
ROWS = [
    ["base"],
    ["tensor"],
    ["backend"],
    ["io"],
    ["formats"],
    ["hub"],
    ["tokenizer", "comm"],
    ["chat", "params"],
    ["model", "optim", "data"],
    ["config", "zero"],
    ["checkpoint"],
    ["infer"],
    ["train", "serve"],
    ["plan", "eval"],
    ["diagnose"],
    ["launch", "trace"],
    ["cli"],
]
ROW_OF = {folder: row for row, folders in enumerate(ROWS) for folder in folders}
INCLUDE = re.compile(r'^\s*#\s*include\s*["<]([^/">]+)/', re.MULTILINE)


def forbidden(folder, text):
    barred = {other for other, row in ROW_OF.items() if row >= ROW_OF[folder]} - {folder}
    return [other for other in INCLUDE.findall(text) if other in barred or other == ".."]


def test_every_folder_has_a_row():
    assert {path.name for path in SOURCE.iterdir() if path.is_dir()} <= set(ROW_OF)


def test_no_folder_is_too_full_to_take_in():
    counts = collections.Counter(path.parent for path in SOURCE.rglob("*") if path.is_file())
    assert {folder: count for folder, count in counts.items() if count > 25} == {}


def test_includes_point_to_rows_above():
    files = [path for path in SOURCE.glob("*/**/*") if path.is_file()]
    assert files
    found = [
        f"{path.relative_to(SOURCE)} includes {other}/"
        for path in files
        for other in forbidden(path.relative_to(SOURCE).parts[0], path.read_text())
    ]
    assert found == []


def test_the_check_sees_siblings_lower_rows_and_relative_paths():
    names = ["base/log.h", "model/spec.h", "optim/adamw.h", "cli/command.h", "../train/job/job.h"]
    text = "".join(f'#include "{name}"\n' for name in names)
    assert forbidden("model", text) == ["optim", "cli", ".."]


def test_no_two_types_share_a_name():
    """The linker would merge their inline members without a word."""
    pattern = r"^namespace (\S+) {|^(})  // namespace |^(?:struct|class|enum class) (\w+) [^;\n]*{"
    names = collections.Counter()
    for header in SOURCE.rglob("*.h"):
        scope = []
        for opened, closed, name in re.findall(pattern, header.read_text(), re.MULTILINE):
            scope = [*scope, opened] if opened else scope[:-1] if closed else scope
            names["::".join([*scope, name])] += bool(name)
    assert names["megalith::Error"] == 1
    assert [name for name, count in names.items() if count > 1] == []
