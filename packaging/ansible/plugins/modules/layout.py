from __future__ import annotations

import json
from pathlib import Path
from typing import Any

from ansible.module_utils.basic import AnsibleModule

from ..module_utils import files, toml
from ..module_utils.cli import Vgpuctl, describe, problems_of

DOCUMENTATION = """
module: layout
short_description: Write vgpuctl's config and apply it
description:
  - Plans the new config together with C(config.d), and writes it only if vgpuctl finds no mistake.
  - Disables whatever else builds vGPUs at boot, with C(vgpuctl adopt).
  - Supports check mode and diff mode.
author: The vgpuctl maintainers
options:
  definitions:
    description: The entries of C([[vgpu_definitions]]).
    type: list
    elements: dict
    required: true
  settings:
    description: The config's other tables, by name.
    type: dict
    default: {}
  fail_when_blocked:
    description: If false, a change that a guest is in the way of is only a warning.
    type: bool
    default: true
  offline:
    description: In check mode, check only what needs no driver.
    type: bool
    default: false
"""

EXAMPLES = """
- name: Cut each A100 in two
  vgpuctl.host.layout:
    definitions:
      - match: {model: "*A100*"}
        equal_vgpus: 2
"""

RETURN = """
installed:
  description: Whether the host has vgpuctl. Only check mode succeeds without it.
  returned: always
  type: bool
steps:
  description: The steps that ran or would run, each with the C(pci_address) of its GPU.
  returned: always
  type: list
files:
  description: Nova's files that were or would be rewritten.
  returned: always
  type: list
owners:
  description: The other boot-time owners that were or would be disabled.
  returned: always
  type: list
problems:
  description: As in vgpuctl's JSON.
  returned: always
  type: list
"""

CONFIG = Path("/etc/vgpuctl/config.toml")
HEADER = "# Ansible's vgpuctl.host.layout replaces this file. Local additions go in config.d.\n"
ERRORS = ("invalid", "failed", "blocked")


def of_kind(problems: list[dict[str, Any]], *kinds: str) -> list[dict[str, Any]]:
    return [problem for problem in problems if problem["kind"] in kinds]


def step_line(pci_address: str, action: str, **details: object) -> str:
    words = [f"{key}={json.dumps(value)}" for key, value in details.items() if value is not None]
    return " ".join([f"{pci_address}:", action, *words])


class LayoutRun:
    def __init__(self, module: AnsibleModule, text: str) -> None:
        self.module = module
        self.vgpuctl = Vgpuctl(module)
        self.text = text
        self.before = files.read(CONFIG)
        self.is_new = text != self.before
        self.result: dict[str, Any] = {
            "changed": False,
            "installed": self.vgpuctl.is_installed,
            "diff": [],
            "steps": [],
            "files": [],
            "owners": [],
            "problems": [],
        }

    def run_on_new_config(self, *arguments: str) -> dict[str, Any]:
        """Runs a verb on the new config. `--config -` would leave config.d out of it."""
        stage = Path(self.module.tmpdir, "vgpuctl")
        stage.mkdir()
        (stage / CONFIG.name).write_bytes(self.text.encode())
        (stage / "config.d").symlink_to(CONFIG.parent / "config.d")
        report = json.dumps(self.vgpuctl.run(*arguments, "--config", str(stage)))
        renamed: dict[str, Any] = json.loads(report.replace(json.dumps(str(stage))[1:-1], str(CONFIG.parent)))
        return renamed

    def blocking_problems(self, plan: dict[str, Any], owners: list[str]) -> list[dict[str, Any]]:
        """Lists the problems that keep the new config from being written."""
        selected = [gpu for gpu in plan.get("gpus", []) if gpu["definition"]]
        of_config = problems_of({**plan, "gpus": selected})
        found = of_kind(problems_of(plan), "invalid")
        if owners:
            # `adopt` would refuse, and the next boot would have two owners with two layouts.
            found += of_kind(of_config, "failed", "blocked")
        elif self.is_new and self.before is not None:
            # A failure can hide a mistake.
            found += of_kind(of_config, "failed")
        return found

    def note(self, report: dict[str, Any]) -> None:
        self.result["changed"] |= report.get("changed", False)
        self.result["problems"] = problems_of(report)
        self.result["files"] += report.get("files", [])
        self.result["owners"] += report.get("owners", [])
        for gpu in report.get("gpus", []):
            self.result["steps"] += [{"pci_address": gpu["pci_address"], **step} for step in gpu["steps"]]

    def note_config(self) -> None:
        if self.is_new:
            self.result["changed"] = True
            self.result["diff"].append(files.diff(CONFIG, self.before, self.text))

    def converge(self) -> None:
        module = self.module
        vgpuctl = self.vgpuctl
        if module.check_mode and not vgpuctl.is_installed:
            module.warn("vgpuctl is not installed yet, so the config is not checked and there is no plan")
            self.note_config()
            return

        is_offline = module.check_mode and module.params["offline"]
        check = ["validate", "--offline"] if is_offline else ["plan"]
        plan = self.run_on_new_config(*check)
        owners = [] if is_offline else vgpuctl.field("adopt", "owners")
        blocking = self.blocking_problems(plan, owners)
        if not is_offline and vgpuctl.field("status", "paused"):
            module.fail_json(msg=f"vgpuctl is paused, so {CONFIG} is left as it was; run `vgpuctl resume`.")
        if blocking:
            self.result["problems"] = blocking
            self.finish(f"{CONFIG} is left as it was.\n", must_fail=True)

        self.note_config()
        if not module.check_mode:
            self.apply(plan, owners)
        elif not is_offline:
            self.note({**plan, "changed": plan.get("changed", False) or bool(owners), "owners": owners})

    def apply(self, plan: dict[str, Any], owners: list[str]) -> None:
        module = self.module
        vgpuctl = self.vgpuctl
        if self.is_new:
            if self.before is not None and not self.before.startswith(HEADER):
                self.result["backup_file"] = module.backup_local(str(CONFIG))
            files.replace(module, CONFIG, self.text)

        # Without `--config`, `adopt` and `apply` have a running daemon reload and do the work.
        if owners:
            self.adopt(plan)
            return
        self.note(vgpuctl.run("apply"))

        # Some types are known only after a change of MIG mode or driver, so a plan can miss a mistake.
        problems = self.result["problems"]
        if of_kind(problems, "invalid") and self.is_new and self.before is not None:
            self.put_back()
            self.note(vgpuctl.run("apply"))
            self.result["problems"] += problems
            self.finish(f"{CONFIG} was put back as it was.\n")

    def adopt(self, plan: dict[str, Any]) -> None:
        report = self.vgpuctl.run("adopt", "--yes")
        if not of_kind(report["problems"], *ERRORS):
            # `adopt` does not list the steps that it ran.
            self.note(plan)
            self.note(report)
            return
        self.result["problems"] = report["problems"]
        if report.get("changed", True):
            self.result["changed"] = True
            self.finish("The adoption is unfinished.\n", must_fail=True)
        self.put_back()
        self.result["changed"] = False
        self.finish(f"The host cannot be adopted, so {CONFIG} is as it was.\n", must_fail=True)

    def put_back(self) -> None:
        self.result["diff"] = []
        if self.before is None:
            CONFIG.unlink()
        elif self.is_new:
            files.replace(self.module, CONFIG, self.before)

    def finish(self, preface: str = "", must_fail: bool = False) -> None:
        result = self.result
        lines = [f"disable {owner}" for owner in result["owners"]]
        lines += [step_line(**step) for step in result["steps"]]
        lines += [f"rewrite {path}" for path in result["files"]]
        if lines:
            result["diff"].append({"prepared": "\n".join(lines)})
        if not self.module._diff:
            del result["diff"]

        fatal = ERRORS if must_fail or self.module.params["fail_when_blocked"] else ("invalid", "failed")
        for problem in result["problems"]:
            if problem["kind"] not in fatal:
                self.module.warn(describe([problem]))
        errors = of_kind(result["problems"], *fatal)
        if errors:
            self.module.fail_json(msg=preface + describe(errors), **result)
        self.module.exit_json(**result)


def main() -> None:
    module = AnsibleModule(
        argument_spec={
            "definitions": {"type": "list", "elements": "dict", "required": True},
            "settings": {"type": "dict", "default": {}},
            "fail_when_blocked": {"type": "bool", "default": True},
            "offline": {"type": "bool", "default": False},
        },
        supports_check_mode=True,
    )
    settings = module.params["settings"]
    if "vgpu_definitions" in settings:
        module.fail_json(msg="vgpu_definitions is not a setting; move it out of the settings")
    try:
        text = HEADER + toml.dumps({**settings, "vgpu_definitions": module.params["definitions"]})
    except toml.NotTomlError as error:
        module.fail_json(msg=str(error))
    layout = LayoutRun(module, text)
    layout.converge()
    layout.finish()


if __name__ == "__main__":
    main()
