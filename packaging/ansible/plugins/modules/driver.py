from __future__ import annotations

import os
import shutil
import zipfile
from pathlib import Path, PurePosixPath

from ansible.module_utils.basic import AnsibleModule

from ..module_utils import guests
from ..module_utils.cli import Vgpuctl

DOCUMENTATION = """
module: driver
short_description: Install NVIDIA's vGPU host driver from its zip
description:
  - Refuses while a guest or a CUDA job is running, since a new driver needs a reboot.
  - Pauses vgpuctl until that reboot, which is left to the caller.
  - Supports check mode.
author: The vgpuctl maintainers
options:
  directory:
    description: Where the installer is unpacked, and its success noted. One for each zip, side by side.
    type: path
    required: true
  archive:
    description: The zip on the host, which is deleted once it is installed. Check mode does not need it.
    type: path
  force:
    description: Install it even if it is installed.
    type: bool
    default: false
  dkms:
    description: Register the module with DKMS.
    type: bool
    default: false
  may_reboot:
    description: If false, fail rather than make a reboot necessary.
    type: bool
    default: true
"""

EXAMPLES = """
- name: Install the driver
  vgpuctl.host.driver:
    directory: /opt/vgpu-580
    archive: /opt/vgpu-580/vgpu-580.zip
"""

RETURN = """
install_required:
  description: Whether the installer ran, or would run.
  returned: success
  type: bool
reboot_required:
  description: Whether the host has yet to boot with this driver.
  returned: success
  type: bool
has_headers:
  description: Whether the running kernel's build directory is there.
  returned: success
  type: bool
"""

# stackhpc.linux.vgpu leaves such a file empty. Ours holds the id of the boot that made it.
MARKERS = "Host_Drivers/*.run.complete"
BOOT_ID = Path("/proc/sys/kernel/random/boot_id")


def unpack(module: AnsibleModule, archive: Path, directory: Path) -> Path:
    """Takes the host's installer alone: most of the zip is drivers for guests."""
    try:
        with zipfile.ZipFile(archive) as bundle:
            names = [name for name in bundle.namelist() if PurePosixPath(name).match("Host_Drivers/*.run")]
            if len(names) != 1:
                module.fail_json(
                    msg=f"{archive.name} has {len(names)} files named Host_Drivers/*.run, and should have "
                    "one; use NVIDIA's zip for Linux KVM"
                )
            installer = directory / "Host_Drivers" / PurePosixPath(names[0]).name
            installer.parent.mkdir(parents=True, exist_ok=True)
            with bundle.open(names[0]) as source, installer.open("wb") as target:
                shutil.copyfileobj(source, target)
    except zipfile.BadZipFile as error:
        # The archive must go, or a later download would be skipped as up to date.
        archive.unlink()
        module.fail_json(msg=f"{archive.name} is not a whole zip archive: {error}")
    installer.chmod(0o700)
    return installer


def install(module: AnsibleModule, vgpuctl: Vgpuctl, archive: Path, directory: Path) -> None:
    installer = unpack(module, archive, directory)
    # The installer runs programs from here, and /tmp may be mounted noexec.
    scratch = directory / "tmp"
    scratch.mkdir(exist_ok=True)
    command = [str(installer), "--no-questions", "--ui=none", f"--tmpdir={scratch}"]
    command += ["--disable-nouveau", "--no-nouveau-check"] + (["--dkms"] if module.params["dkms"] else [])

    has_paused = vgpuctl.is_installed and vgpuctl.require("pause")["changed"]
    # Even an installer that fails may have removed those drivers, so going back has to install again.
    for marker in directory.parent.glob(f"*/{MARKERS}"):
        marker.unlink()
    status, stdout, stderr = module.run_command(command, environ_update={"TMPDIR": str(scratch)})
    if status != 0:
        if has_paused:
            vgpuctl.run("resume")
        message = f"{installer.name} failed; see /var/log/nvidia-installer.log on the host"
        module.fail_json(msg=message, changed=True, rc=status, stdout=stdout, stderr=stderr)

    Path(f"{installer}.complete").write_bytes(BOOT_ID.read_bytes())
    archive.unlink()


def main() -> None:
    module = AnsibleModule(
        argument_spec={
            "directory": {"type": "path", "required": True},
            "archive": {"type": "path"},
            "force": {"type": "bool", "default": False},
            "dkms": {"type": "bool", "default": False},
            "may_reboot": {"type": "bool", "default": True},
        },
        supports_check_mode=True,
    )
    vgpuctl = Vgpuctl(module)
    directory = Path(module.params["directory"])
    boots = [marker.read_bytes() for marker in directory.glob(MARKERS)]
    install_required = module.params["force"] or not boots
    reboot_required = install_required or BOOT_ID.read_bytes() in boots

    if reboot_required:
        if not module.params["may_reboot"]:
            module.fail_json(msg="The driver needs a reboot; set vgpu_do_reboot to true to allow it.")
        guests.require_none(module, "The driver")
    if install_required and not module.check_mode:
        if not module.params["archive"]:
            module.fail_json(msg="archive is required to install the driver")
        install(module, vgpuctl, Path(module.params["archive"]), directory)

    module.exit_json(
        changed=install_required,
        install_required=install_required,
        reboot_required=reboot_required,
        has_headers=Path("/lib/modules", os.uname().release, "build").exists(),
    )


if __name__ == "__main__":
    main()
