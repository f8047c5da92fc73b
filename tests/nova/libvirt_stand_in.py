"""libvirt's node devices, read from the sysfs of a simulated host."""

import subprocess
import sys
import uuid
from unittest import mock

DEVICES = "/sys/bus/pci/devices"


class NoDeviceError(Exception):
    def get_error_code(self):
        return "no-node-device"


def install():
    """Nova imports libvirt's bindings, which are not on PyPI as a wheel."""
    sys.modules["libvirt"] = mock.MagicMock(
        libvirtError=NoDeviceError, VIR_ERR_NO_NODE_DEVICE="no-node-device"
    )


def underscored(text):
    return text.translate(str.maketrans(":.-", "___"))


def is_uuid(text):
    try:
        return str(uuid.UUID(text)) == text
    except ValueError:
        return False


class SimulatedSysfs:
    def __init__(self, vgpuctl):
        self.command = [*vgpuctl, "sim", "read"]

    def read(self, path):
        """Gives the lines of a file, a directory or a link, or no lines if it is absent."""
        done = subprocess.run(
            [*self.command, f"{DEVICES}/{path}"], capture_output=True, text=True, check=False
        )
        return done.stdout.splitlines()

    def link(self, path):
        return self.read(path)[0].rsplit("/", 1)[-1]

    def functions(self):
        return {address: self.read(address) for address in self.read("")}


class NodeDevice:
    def __init__(self, name, parent, capability):
        self.xml = f"<device><name>{name}</name><parent>{parent}</parent>{capability}</device>"
        self.name = lambda: name

    def XMLDesc(self, _flags):
        return self.xml


class LibvirtConnection:
    """This connection has no call that makes a device, so a Nova that tries to make one fails."""

    def __init__(self, sysfs, type_ids):
        self.by_capability = {"mdev_types": {}, "mdev": {}}
        for address, entries in sysfs.functions().items():
            if "mdev_supported_types" in entries:
                self.add_parent(sysfs, address, type_ids)
            for mdev in filter(is_uuid, entries):
                name = underscored(f"mdev_{mdev}_{address}")
                kind = sysfs.link(f"{address}/{mdev}/mdev_type")
                body = f"<type id='{kind}'/><uuid>{mdev}</uuid><iommuGroup number='0'/>"
                device = NodeDevice(
                    name, underscored(f"pci_{address}"), f"<capability type='mdev'>{body}</capability>"
                )
                self.by_capability["mdev"][name] = device

    def add_parent(self, sysfs, address, type_ids):
        offered = ""
        for kind in type_ids:
            for count in sysfs.read(f"{address}/mdev_supported_types/{kind}/available_instances"):
                offered += f"<type id='{kind}'><name>{kind}</name><deviceAPI>vfio-pci</deviceAPI>"
                offered += f"<availableInstances>{count}</availableInstances></type>"
        parts = zip(("domain", "bus", "slot", "function"), underscored(address).split("_"), strict=True)
        body = "".join(f"<{tag}>{int(number, 16)}</{tag}>" for tag, number in parts)
        body += f"<product id='{sysfs.read(f'{address}/device')[0]}'/><vendor id='{sysfs.read(f'{address}/vendor')[0]}'/>"
        body += f"<capability type='mdev_types'>{offered}</capability>"
        name = underscored(f"pci_{address}")
        self.by_capability["mdev_types"][name] = NodeDevice(
            name, "computer", f"<capability type='pci'>{body}</capability>"
        )

    def listDevices(self, capability, _flags=0):
        return list(self.by_capability[capability])

    def nodeDeviceLookupByName(self, name):
        for devices in self.by_capability.values():
            if name in devices:
                return devices[name]
        raise NoDeviceError(name)
