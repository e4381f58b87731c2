"""Reads the suite's JUnit files.

results.py list DIR     prints the tests that were not skipped.
results.py report DIR   writes DIR/results.tsv (outcome, seconds, test, message) for the tests of
                        DIR/selected.txt, and DIR/failures/N.log for the failure on its line N.
                        Fails unless all of them passed.
"""

import sys
from pathlib import Path
from xml.etree import ElementTree


def cases(folder: Path) -> dict[str, ElementTree.Element]:
    found = (
        case for file in folder.rglob("junit_*.xml") for case in ElementTree.parse(file).iter("testcase")
    )
    return {case.attrib["name"]: case for case in found if case.find("skipped") is None}


def report(folder: Path) -> bool:
    ran, rows = cases(folder), []
    (folder / "failures").mkdir(exist_ok=True)
    for line, name in enumerate((folder / "selected.txt").read_text().splitlines(), 1):
        case = ran.get(name)
        if case is None:
            rows.append(("failed", "0", name, "no result: see suite.log"))
            continue
        failure = case.findtext("failure")
        if failure is not None:
            (folder / f"failures/{line}.log").write_text(
                f"{name}\n\n{failure}\n\n{case.findtext('system-out')}"
            )
        # A failure's first line only locates the test.
        message = " ".join((failure or "").partition("\n")[2].split())[:600]
        rows.append(
            ("passed" if failure is None else "failed", f"{float(case.attrib['time']):.0f}", name, message)
        )
    (folder / "results.tsv").write_text("".join("\t".join(row) + "\n" for row in rows))
    failed = [name for outcome, _, name, _ in rows if outcome == "failed"]
    print(
        *(f"FAILED {name}" for name in failed),
        f"{len(rows) - len(failed)} passed, {len(failed)} failed",
        sep="\n",
    )
    return not failed


if sys.argv[1] == "list":
    print(*sorted(cases(Path(sys.argv[2]))), sep="\n")
else:
    sys.exit(not report(Path(sys.argv[2])))
