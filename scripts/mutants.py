"""Tests the mutants in a list of cargo-mutants', from one build. It rewrites the source where it is run.

cargo-mutants builds once for each mutant, which takes many hours here. So each function gets a copy of its
body for each of its mutants, and the variable MUTANT chooses among them.
"""

import json
import os
import re
import subprocess
import sys
import time
from collections import deque
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import Any

# The random laws take most of the time, and a mutant that only they catch deserves a test of its own.
TESTS = re.compile(r"(plan::|reconcile::(?!tests::properties)|daemon::soak::findings)\S+(?=: test)")
SWITCH = """
pub fn mutant(function: usize) -> Option<usize> {
    static ON: std::sync::LazyLock<Option<usize>> =
        std::sync::LazyLock::new(|| std::env::var("MUTANT").ok()?.parse().ok());
    static SEEN: [std::sync::Once; 4096] = [const { std::sync::Once::new() }; 4096];
    if ON.is_none() {
        SEEN[function].call_once(|| eprintln!("REACHED {function}"));
    }
    *ON
}
"""


@dataclass
class Mutant:
    number: int
    name: str
    file: str
    body: tuple[int, int]
    text: str
    function: int = 0
    lines: range = range(0)
    builds: bool = True


def read_mutant(number: int, listed: dict[str, Any]) -> Mutant:
    source = Path(listed["file"]).read_text()
    lines = [0, *(found.end() for found in re.finditer("\n", source))]

    def offsets(span: dict[str, Any]) -> list[int]:
        return [lines[span[end]["line"] - 1] + span[end]["column"] - 1 for end in ("start", "end")]

    (first, last), (start, end) = offsets(listed["function"]["span"]), offsets(listed["span"])
    signature = re.compile(r"^\s*(pub\S* )?fn ", re.MULTILINE).search(source, source.rfind("\n", 0, first))
    assert signature, listed["name"]
    brace = source.index("{", signature.end())
    end += listed["genre"] == "StructField" and source[end] == ","
    text = source[brace:start] + listed["replacement"] + source[end:last]
    return Mutant(number, listed["name"], listed["file"], (brace, last), text)


def weave(mutants: list[Mutant], sources: dict[str, str]) -> None:
    for file, source in sources.items():
        own = sorted((mutant for mutant in mutants if mutant.file == file), key=lambda mutant: mutant.body)
        text, done = "", 0
        for (start, end), group in groupby(own, key=lambda mutant: mutant.body):
            assert done <= start, f"{file} has a function inside a function"
            variants = list(group)
            # The arms of a match must have one type.
            is_opaque = "-> impl Iterator" in source[source.rfind("fn ", 0, start) : start]
            arm = "Box::new({}) as Box<dyn Iterator<Item = _>>," if is_opaque else "{}"
            text += f"{source[done:start]}{{ match crate::mutant({variants[0].number}) {{\n"
            for mutant in variants:
                first = text.count("\n") + 1
                text += f"Some({mutant.number}) => {arm.format(mutant.text)}\n" if mutant.builds else ""
                mutant.function, mutant.lines = variants[0].number, range(first, text.count("\n") + 1)
            text, done = f"{text}_ => {arm.format(source[start:end])} }} }}", end
        Path(file).write_text(text + source[done:])


def build(mutants: list[Mutant]) -> str:
    """Leaves out the mutants that the compiler objects to, until it gives the test program."""
    sources = {mutant.file: Path(mutant.file).read_text() for mutant in mutants}
    Path("src/lib.rs").write_text(Path("src/lib.rs").read_text() + SWITCH)
    command = (
        "cargo rustc --lib --profile test --message-format json -- --cap-lints allow -Clto=off -Cdebuginfo=0"
    )
    while True:
        weave(mutants, sources)
        ran = subprocess.run(command.split(), capture_output=True, text=True, check=False)
        messages = [json.loads(line) for line in ran.stdout.splitlines()]
        if ran.returncode == 0:
            return str([message["executable"] for message in messages if message.get("executable")][-1])
        errors = [message["message"] for message in messages if message["reason"] == "compiler-message"]
        blamed = []
        for span in (span for error in errors for span in error["spans"] if span["is_primary"]):
            while span["expansion"] and not span["file_name"].startswith("src/"):
                span = span["expansion"]["span"]
            blamed += [m for m in mutants if m.file == span["file_name"] and span["line_start"] in m.lines]
        if not blamed:
            sys.exit("".join(error["rendered"] for error in errors) + ran.stderr)
        for mutant in blamed:
            mutant.builds = False


def catcher(program: str, mutant: Mutant, tests: dict[str, float]) -> str | None:
    """The first test to fail. It is empty for a mutant that crashes, loops or allocates without end."""
    limits = ["prlimit", "--as=4294967296", "timeout", f"{5 + 5 * sum(tests.values()):.0f}"]
    command = [*limits, program, "--test-threads=1", "--exact", *tests]
    environment = {**os.environ, "MUTANT": str(mutant.number), "RUST_BACKTRACE": "0"}
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as ran:
        for line in ran.stdout or []:
            if line.endswith(b"FAILED\n"):
                ran.terminate()
                return line.split()[1].decode()
    return "" if ran.returncode else None


def try_all(program: str, mutants: list[Mutant]) -> None:
    reaching: dict[int, dict[str, float]] = {}
    for test in TESTS.finditer(subprocess.check_output([program, "--list"], text=True)):
        began = time.monotonic()
        said = subprocess.check_output([program, "--nocapture", "--exact", test[0]], stderr=subprocess.STDOUT)
        for function in re.findall(rb"REACHED (\d+)", said):
            reaching.setdefault(int(function), {})[test[0]] = time.monotonic() - began

    viable, survivors = [mutant for mutant in mutants if mutant.builds], 0
    lately: deque[str] = deque(maxlen=4)
    for mutant in viable:
        # A test that caught its neighbour is likely to catch it, and the slow ones come last.
        rounds: list[dict[str, float]] = [{}, {}, {}]
        for name, taken in reaching.get(mutant.function, {}).items():
            rounds[2 if taken > 0.3 else 0 if name in lately else 1][name] = taken
        results = (catcher(program, mutant, tests) for tests in rounds if tests)
        found = next((result for result in results if result is not None), None)
        if found is None:
            survivors += 1
            print(mutant.name, flush=True)
        elif found not in lately:
            lately.append(found)
    print(f"{len(mutants)} mutants: {len(viable)} build, and {survivors} of those survive")


if __name__ == "__main__":
    every = [read_mutant(*entry) for entry in enumerate(json.loads(Path(sys.argv[1]).read_text()))]
    try_all(build(every), every)
