from __future__ import annotations

from ansible.module_utils.basic import AnsibleModule

from ..module_utils.cli import Vgpuctl

DOCUMENTATION = """
module: facts
short_description: Gather a host's GPUs and its Nova inventory
description: Sets the fact C(vgpuctl). Without root, the driver hides MIG instances.
author: The vgpuctl maintainers
"""

EXAMPLES = """
- name: Gather the inventory
  vgpuctl.host.facts:
"""

RETURN = """
ansible_facts:
  description:
    - C(vgpuctl.gpus) is C(gpus) of C(vgpuctl status --json).
    - C(vgpuctl.providers) is C(providers) of C(vgpuctl inventory --json).
  returned: success
  type: dict
"""


def main() -> None:
    module = AnsibleModule(argument_spec={}, supports_check_mode=True)
    vgpuctl = Vgpuctl(module)
    facts = {
        "gpus": vgpuctl.field("status", "gpus"),
        "providers": vgpuctl.field("inventory", "providers"),
    }
    module.exit_json(changed=False, ansible_facts={"vgpuctl": facts})


if __name__ == "__main__":
    main()
