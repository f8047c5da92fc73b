from __future__ import annotations

import re
from pathlib import Path

from ansible.module_utils.basic import AnsibleModule

from ..module_utils import files, guests

DOCUMENTATION = """
module: iommu
short_description: Put the IOMMU's arguments on the kernel's command line
description:
  - Adds C(intel_iommu=on) on Intel processors and C(iommu=pt), and drops arguments that undo them.
  - Uses C(grubby), or else a file in C(/etc/default/grub.d) and C(update-grub).
  - Supports check mode and diff mode.
author: The vgpuctl maintainers
options:
  passthrough:
    description: Add C(iommu=pt).
    type: bool
    default: true
  may_reboot:
    description: If false, fail and change nothing on a host that would need a reboot.
    type: bool
    default: true
"""

EXAMPLES = """
- name: Turn the IOMMU on
  vgpuctl.host.iommu:
"""

RETURN = """
arguments:
  description: The arguments that this host needs.
  returned: success
  type: list
reboot_required:
  description: Whether the running kernel has yet to get them.
  returned: success
  type: bool
"""

# The name sorts last, since cloud images replace the command line in a file of their own.
DROP_IN = Path("/etc/default/grub.d/zz-iommu.cfg")
GRUB_MENU = Path("/boot/grub/grub.cfg")
PRINT_DEFAULTS = """
for file in /etc/default/grub /etc/default/grub.d/*.cfg; do [ ! -e "$file" ] || . "$file" >&2; done
printf '%s %s' "$GRUB_CMDLINE_LINUX" "$GRUB_CMDLINE_LINUX_DEFAULT"
"""


class KernelArguments:
    def __init__(self, is_intel: bool, passthrough: bool) -> None:
        self.wanted = ["intel_iommu=on"] if is_intel else []
        self.unwanted = ["intel_iommu=off" if is_intel else "amd_iommu=off", "iommu=off"]
        if passthrough:
            self.wanted.append("iommu=pt")
            self.unwanted.append("iommu=nopt")

    def missing_from(self, line: str) -> list[str]:
        # `intel_iommu=on,sm_on` says two things.
        pairs = (word.partition("=") for word in line.split())
        said = {f"{key}={value}" for key, _, values in pairs for value in values.split(",")}
        return [word for word in self.wanted if word not in said]

    def undone_by(self, line: str) -> list[str]:
        return [word for word in self.unwanted if word in line.split()]

    def are_in(self, line: str) -> bool:
        return not self.missing_from(line) and not self.undone_by(line)


def output(module: AnsibleModule, *command: str) -> str:
    return str(module.run_command(list(command), check_rc=True, expand_user_and_vars=False)[1])


def with_grubby(module: AnsibleModule, grubby: str, arguments: KernelArguments) -> list[dict[str, str]]:
    def stale_entries() -> list[str]:
        entries = re.findall(r'^args="(.*)"$', output(module, grubby, "--info=ALL"), re.MULTILINE)
        if not entries:
            module.fail_json(msg="grubby lists no kernel")
        return [line for line in entries if not arguments.are_in(line)]

    stale = stale_entries()
    if not stale:
        return []
    # grubby replaces an argument of the same name, so one that is right already is not named.
    changes = {
        "--args": sorted({word for line in stale for word in arguments.missing_from(line)}),
        "--remove-args": sorted({word for line in stale for word in arguments.undone_by(line)}),
    }
    options = [f"{option}={' '.join(words)}" for option, words in changes.items() if words]
    if not module.check_mode:
        output(module, grubby, "--update-kernel=ALL", *options)
        if stale_entries():
            module.fail_json(msg="grubby succeeded, but the boot entries lack the change", changed=True)
    return [{"prepared": f"grubby --update-kernel=ALL {' '.join(options)}"}]


def drop_in(arguments: KernelArguments) -> str:
    words = "|".join(arguments.wanted + arguments.unwanted)
    return f"""\
# Written by Ansible's vgpuctl.host.iommu.
without_iommu() {{
    printf ' %s \\n' "$1" | sed -E -e :again -e 's/\\s({words})\\s/ /' -e 't again' -e 's/^ +| +$//g'
}}
GRUB_CMDLINE_LINUX="$(without_iommu "$GRUB_CMDLINE_LINUX") {" ".join(arguments.wanted)}"
GRUB_CMDLINE_LINUX_DEFAULT="$(without_iommu "$GRUB_CMDLINE_LINUX_DEFAULT")"
"""


def with_update_grub(
    module: AnsibleModule, update_grub: str, arguments: KernelArguments
) -> list[dict[str, str]]:
    def menu_is_right() -> bool:
        first = re.search(r"^\s*linux\s.*", files.read(GRUB_MENU) or "", re.MULTILINE)
        return first is not None and arguments.are_in(first[0])

    diffs = []
    if not arguments.are_in(output(module, "/bin/sh", "-c", PRINT_DEFAULTS)):
        diffs.append(files.diff(DROP_IN, files.read(DROP_IN), drop_in(arguments)))
        if not module.check_mode:
            files.replace(module, DROP_IN, drop_in(arguments))
    if diffs or not menu_is_right():
        diffs.append({"prepared": "update-grub"})
        if not module.check_mode:
            output(module, update_grub)
            if not menu_is_right():
                message = f"update-grub succeeded, but the first entry of {GRUB_MENU} lacks the change"
                module.fail_json(msg=message, changed=True)
    return diffs


def main() -> None:
    module = AnsibleModule(
        argument_spec={
            "passthrough": {"type": "bool", "default": True},
            "may_reboot": {"type": "bool", "default": True},
        },
        supports_check_mode=True,
    )
    is_intel = b"GenuineIntel" in Path("/proc/cpuinfo").read_bytes()
    arguments = KernelArguments(is_intel, module.params["passthrough"])
    reboot_required = not arguments.are_in(files.read(Path("/proc/cmdline")) or "")
    if reboot_required and not module.params["may_reboot"]:
        module.fail_json(msg="The IOMMU needs a reboot; set iommu_do_reboot to true to allow it.")
    if reboot_required:
        guests.require_none(module, "The IOMMU")

    grubby = module.get_bin_path("grubby")
    update_grub = module.get_bin_path("update-grub")
    diffs = []
    if grubby:
        diffs = with_grubby(module, grubby, arguments)
    elif update_grub:
        diffs = with_update_grub(module, update_grub, arguments)
    elif reboot_required:
        module.fail_json(
            msg="This host has neither grubby nor update-grub. Have its boot loader pass "
            f"'{' '.join(arguments.wanted)}' and none of '{' '.join(arguments.unwanted)}', and reboot."
        )
    module.exit_json(
        changed=bool(diffs), diff=diffs, arguments=arguments.wanted, reboot_required=reboot_required
    )


if __name__ == "__main__":
    main()
