"""Runs vgpuctl, and reads the JSON that it prints."""

from __future__ import annotations

import json
from typing import Any

from ansible.module_utils.basic import AnsibleModule


class Vgpuctl:
    def __init__(self, module: AnsibleModule) -> None:
        self.module = module
        self.program = module.get_bin_path("vgpuctl")

    @property
    def is_installed(self) -> bool:
        return self.program is not None

    def run(self, *arguments: str) -> dict[str, Any]:
        """Gives the verb's report, whatever its exit status: the problems in it say more."""
        if not self.is_installed:
            self.module.fail_json(msg="vgpuctl is not installed on this host")
        status, stdout, stderr = self.module.run_command([self.program, "--json", *arguments])
        try:
            report: dict[str, Any] = json.loads(stdout)
        except ValueError:
            message = f"`vgpuctl {arguments[0]}` printed no JSON"
            self.module.fail_json(msg=message, rc=status, stdout=stdout, stderr=stderr)
        return report

    def require(self, *arguments: str) -> dict[str, Any]:
        """Gives the report of a verb that has to succeed."""
        report = self.run(*arguments)
        errors = [problem for problem in report["problems"] if problem["kind"] != "warning"]
        if errors:
            self.module.fail_json(msg=describe(errors), problems=errors)
        return report

    def field(self, verb: str, name: str) -> Any:
        """Gives one field of a verb's report, even if the report has problems."""
        report = self.run(verb)
        if name not in report:
            self.module.fail_json(msg=describe(report["problems"]), problems=report["problems"])
        return report[name]


def problems_of(report: dict[str, Any]) -> list[dict[str, Any]]:
    owners = [report, *report.get("gpus", [])]
    return [problem for owner in owners for problem in owner.get("problems", [])]


def describe(problems: list[dict[str, Any]]) -> str:
    lines = []
    for problem in problems:
        lines.append(f"{problem['code']}: {problem['message']}")
        for place in problem.get("places", []):
            lines.append(f"  at {place['file']}:{place['line']}: {place['text'].strip()}")
        if problem.get("remedy"):
            lines.append(f"  help: {problem['remedy']}")
    return "\n".join(lines)
