"""Keeps a reboot from taking a guest's GPU. It needs no vgpuctl, which may not be installed yet."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path

from ansible.module_utils.basic import AnsibleModule

from .cli import Vgpuctl

# A process with one of these open uses a VFIO device, a virtual machine, or CUDA.
GPU_USER_FILES = ("/dev/vfio/", "anon_inode:[vfio-device]", "anon_inode:kvm-vm", "/dev/nvidia-uvm")


def may_use_gpu(process: Path) -> bool:
    # NVIDIA's own daemons keep its files open.
    with contextlib.suppress(OSError):
        if (process / "comm").read_bytes().startswith(b"nvidia-"):
            return False
    for descriptor in process.glob("fd/*"):
        with contextlib.suppress(OSError):
            if os.readlink(descriptor).startswith(GPU_USER_FILES):
                return True
    return False


def in_use(vgpuctl: Vgpuctl) -> list[str]:
    found = []
    for gpu in vgpuctl.field("status", "gpus") if vgpuctl.is_installed else []:
        for device in [*gpu["vgpus"], gpu["passthrough"]]:
            if device and device["use"] in ("held", "unknown"):
                guests = ", ".join(guest["name"] for guest in device["guests"])
                found.append(f"{device.get('parent', gpu['pci_address'])} ({guests or 'a process'})")
    return found or [f"process {path.name}" for path in Path("/proc").glob("[0-9]*") if may_use_gpu(path)]


def require_none(module: AnsibleModule, what: str) -> None:
    found = in_use(Vgpuctl(module))
    if found:
        module.fail_json(
            msg=f"{what} needs a reboot, and guests or jobs are running: {'; '.join(found)}. "
            "Stop or migrate them first."
        )
