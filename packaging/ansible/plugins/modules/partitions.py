from __future__ import annotations

from ansible.module_utils.basic import AnsibleModule

from ..module_utils.cli import Vgpuctl, describe

DOCUMENTATION = """
module: partitions
short_description: Cut a host's GPUs into equal vGPUs
description:
  - Runs a job of vgpuctl's daemon, and waits for it. In check mode the job only validates.
  - It fails for a GPU that vgpuctl's config selects, or that a guest is in the way on.
author: The vgpuctl maintainers
options:
  count:
    description: How many vGPUs each GPU is to have.
    type: int
    required: true
  series:
    description: Of the vGPU type. The default is the first of these that a GPU offers.
    type: str
    choices: [Q, C, B, A]
  gpus:
    description: PCI addresses. The default is every capable GPU that is neither in a pool nor C(unmanaged).
    type: list
    elements: str
"""

EXAMPLES = """
- name: Cut each GPU in four
  vgpuctl.host.partitions:
    count: 4
"""

RETURN = """
job:
  description: The job, as the API has it.
  returned: unless the job was refused
  type: dict
steps:
  description: The steps that ran or would run, each with the C(pci_address) of its GPU.
  returned: always
  type: list
problems:
  description: As in vgpuctl's JSON.
  returned: always
  type: list
"""


def main() -> None:
    module = AnsibleModule(
        argument_spec={
            "count": {"type": "int", "required": True},
            "series": {"type": "str", "choices": ["Q", "C", "B", "A"]},
            "gpus": {"type": "list", "elements": "str"},
        },
        supports_check_mode=True,
    )
    if module.params["gpus"] == []:
        module.fail_json(msg="gpus is empty; name a GPU, or leave it out for all")
    options = [f"--gpu={gpu}" for gpu in module.params["gpus"] or []]
    options += [f"--series={module.params['series']}"] if module.params["series"] else []
    options += ["--validate"] if module.check_mode else []
    report = Vgpuctl(module).run("job", "create-partition", *options, "--", str(module.params["count"]))

    reported = report.get("job", {}).get("properties", {}).get("reportedProperties", {})
    stage = reported.get("validationStatus" if module.check_mode else "deploymentStatus", {})
    of_gpus = [step["vgpuctl"] for step in stage.get("steps", [])]
    steps = [{"pci_address": gpu["pci_address"], **step} for gpu in of_gpus for step in gpu["steps"]]
    errors = [problem for problem in report["problems"] if problem["kind"] != "warning"]
    if errors:
        module.fail_json(msg=describe(errors), steps=steps, **report)
    for problem in report["problems"]:
        module.warn(describe([problem]))
    module.exit_json(steps=steps, **report)


if __name__ == "__main__":
    main()
