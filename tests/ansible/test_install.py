"""The IOMMU, the package and the driver."""

import hashlib
import os
import shutil
import zipfile

from scratch import CONFIG, HERE, REPOSITORY, package
from test_layout import REFERENCE, REFERENCE_VGPUS, lay_out, retyped, wanting

SITE = "vgpuctl.host.site"
INSTALLER = "NVIDIA-Linux-x86_64-vgpu-kvm.run"
HANDLER = "the site's handler ran"


def driver_zip(path, installer=f"Host_Drivers/{INSTALLER}"):
    with zipfile.ZipFile(path, "w") as bundle:
        bundle.write(HERE / "stand-ins/installer", installer)
        bundle.writestr("Guest_Drivers/NVIDIA-Linux-x86_64-grid.run", "exit 1")
    return path


def with_driver(path, **more):
    return {"vgpu_definitions": REFERENCE, "vgpu_driver_url": f"file://{path}", **more}


def test_the_playbook_takes_a_bare_debian_host_to_the_reference_layout(bare, web):
    directory, url = web
    digest = hashlib.sha256(driver_zip(directory / "grid-580.zip").read_bytes()).hexdigest()
    shutil.copy(package("vgpuctl_*.deb"), directory / "vgpuctl.deb")
    bare.sh("rm /srv/packages/vgpuctl.deb; /usr/local/lib/vgpuctl --sim /lab sim fault no-nvml")
    variables = {
        "vgpu_definitions": REFERENCE,
        "vgpu_package_url": f"{url}/vgpuctl.deb",
        "vgpu_driver_url": f"{url}/grid-580.zip?download=1",
        "vgpu_driver_checksum": f"sha256:{digest}",
        "vgpu_driver_dkms": True,
    }
    check = bare.play_changing_nothing(SITE, variables, "--check", "--diff").passes(changed=True)
    check.says("intel_iommu=on iommu=pt").says("vgpuctl is not installed yet")

    bare.play(SITE, variables, "--tags=vgpu").passes(changed=True)
    assert bare.take_calls() == [
        "update-grub",
        "reboot",
        "restart vgpuctl.service",
        f"{INSTALLER} --no-questions --ui=none --tmpdir=/opt/grid-580/tmp --disable-nouveau --no-nouveau-check --dkms",
        "reboot",
    ]
    assert bare.read("/proc/cmdline").split() == ["root=/dev/sda1", "intel_iommu=on", "iommu=pt", "quiet"]
    bare.sh(f"dpkg --status gcc make dkms linux-headers-{os.uname().release}")
    assert bare.vgpus() == REFERENCE_VGPUS

    bare.play(SITE, variables).passes(changed=False)
    bare.play_changing_nothing(SITE, variables, "--check").passes(changed=False)
    assert bare.take_calls() == []


def test_the_playbook_takes_a_bare_rocky_host_to_the_reference_layout(rocky):
    variables = wanting(REFERENCE, vgpu_package_url=f"file://{package('vgpuctl-[0-9]*.rpm')}")
    rocky.play_changing_nothing(SITE, variables, "--check").passes(changed=True)
    rocky.play(SITE, variables).passes(changed=True)
    assert rocky.read("/boot/entries").count('args="ro intel_iommu=on iommu=pt"') == 2
    assert rocky.take_calls()[1:] == ["reboot", "restart vgpuctl.service"]
    assert rocky.vgpus() == REFERENCE_VGPUS
    rocky.play(SITE, variables).passes(changed=False)
    assert rocky.take_calls() == []


def test_the_iommu_role_keeps_other_arguments_and_asks_until_the_host_has_rebooted(bare):
    bare.write("/etc/default/grub", "GRUB_CMDLINE_LINUX='intel_iommu=off  intel_iommu=off a=\"b c\"'\n")
    bare.write("/etc/default/grub.d/50-cloud.cfg", "GRUB_CMDLINE_LINUX_DEFAULT='iommu=off intel_iommu=sm_on'")
    bare.play_changing_nothing("iommu.yml", {"iommu_do_reboot": False}).fails("iommu_do_reboot")

    for calls in (["update-grub"], []):
        bare.play("iommu.yml", {"iommu_pt": False}).passes(changed=True).says(HANDLER)
        assert bare.take_calls() == calls
    bare.sh("shutdown")
    assert bare.read("/proc/cmdline") == 'root=/dev/sda1 a="b c" intel_iommu=on intel_iommu=sm_on\n'


def test_the_iommu_role_leaves_an_amd_host_that_was_set_up_in_another_way(bare):
    bare.write("/proc/cpuinfo", "vendor_id\t: AuthenticAMD\n")
    bare.write("/etc/default/grub", 'GRUB_CMDLINE_LINUX_DEFAULT="quiet iommu=pt"\n')
    bare.sh("update-grub; shutdown")
    bare.play_changing_nothing("iommu.yml", {"iommu_do_reboot": False}).passes(changed=False)


def test_the_driver_is_not_touched_without_a_url_a_reboot_or_under_a_guest(host, tmp_path):
    lay_out(host)
    host.sh("vgpuctl sim start-guest render-1 --vgpu 0000:65:00.4")
    archive = driver_zip(tmp_path / "grid-580.zip")
    for variables, complaint in [
        ({"vgpu_definitions": REFERENCE}, "Set vgpu_driver_url"),
        (with_driver(archive, vgpu_do_reboot=False), "set vgpu_do_reboot to true"),
        (with_driver(archive), "0000:65:00.4 (render-1)"),
    ]:
        host.play_changing_nothing("vgpu.yml", variables).fails(complaint)


def test_no_reboot_is_begun_under_a_holder_that_only_proc_shows(bare, tmp_path):
    bare.sh("mkdir -p /proc/77/fd; ln -s 'anon_inode:[vfio-device]' /proc/77/fd/3")
    bare.play_changing_nothing("iommu.yml", {}).fails("process 77")
    bare.sh("rm -r /proc/77")
    bare.play(SITE, with_driver(tmp_path / "none.zip", vgpu_do_reboot=False)).fails("set vgpu_do_reboot")
    assert "reboot" not in bare.take_calls()


def test_a_wrong_checksum_or_a_pause_stops_the_play_and_settings_alone_do_nothing(host, tmp_path):
    host.play_changing_nothing("vgpu.yml", {"vgpu_settings": {"nova": {}}}).passes(changed=False)
    variables = with_driver(driver_zip(tmp_path / "grid-580.zip"), vgpu_driver_checksum="sha256:00")
    host.play("vgpu.yml", variables).fails("Check the copy of the driver")
    assert host.take_calls() == []
    host.sh("vgpuctl pause")
    host.play_changing_nothing("vgpu.yml", wanting(REFERENCE)).fails("vgpuctl is paused")


def test_a_failed_driver_install_is_tried_again(bare, tmp_path):
    archive = driver_zip(tmp_path / "grid-580.zip", "Host_Drivers/vmware.vib")
    bare.play("vgpu.yml", with_driver(archive)).fails("has 0 files named Host_Drivers/*.run")

    bare.write("/installer-fails", "")
    bare.write("/opt/grid-535/Host_Drivers/old.run.complete", "")
    bare.play("vgpu.yml", with_driver(driver_zip(archive))).fails("the module did not build")
    assert "reboot" not in bare.take_calls()
    assert '"paused": false' in bare.sh("vgpuctl status --json")
    assert not bare.path(CONFIG).exists()

    bare.path("/installer-fails").unlink()
    assert not bare.path("/opt/grid-535/Host_Drivers/old.run.complete").exists()
    bare.play("vgpu.yml", with_driver(archive)).passes(changed=True)
    assert [call.split()[0] for call in bare.take_calls()] == [INSTALLER, "reboot"]
    assert bare.vgpus() == REFERENCE_VGPUS


def test_a_driver_that_awaits_its_reboot_gets_it_and_force_installs_it_again(host, tmp_path):
    archive = driver_zip(tmp_path / "grid-580.zip")
    host.write(f"/opt/grid-580/Host_Drivers/{INSTALLER}.complete", "first\n")
    host.play("vgpu.yml", with_driver(archive)).passes(changed=True)
    assert host.take_calls() == ["reboot"]
    host.play("vgpu.yml", with_driver(archive, vgpu_driver_force_install=True)).passes(changed=True)
    assert [call.split()[0] for call in host.take_calls()] == [INSTALLER, "reboot"]


def test_a_typo_is_found_before_the_driver_is_installed(host, tmp_path):
    variables = with_driver(driver_zip(tmp_path / "grid-580.zip"), vgpu_settings={"deamon": {}})
    host.play_changing_nothing("vgpu.yml", variables).fails("unknown key `deamon`")


def test_a_host_of_the_old_role_is_adopted_under_its_guest_with_no_install_and_no_reboot(host):
    uuid = "1ba5392c-c61f-4f48-8fb1-4c6b2bbb0673"
    front, _, back = (REPOSITORY / "config/reference.toml").read_text().rpartition("index = 1")
    host.write(CONFIG, f'{front}index = 1, uuid = "{uuid}"{back}')
    host.sh(f"vgpuctl apply; rm -r {CONFIG} /lab/var/lib/vgpuctl /lab/run/vgpuctl/copies.v1")
    host.sh(f"vgpuctl sim start-guest g --vgpu {uuid}")
    host.write(f"/opt/grid-525/Host_Drivers/{INSTALLER}.complete", "")
    units = ["nvidia-sriov-0000:65:00.0.service", "nvidia-mig-manager.service", f"nvidia-mdev@{uuid}.service"]
    wants = host.path("/etc/systemd/system/multi-user.target.wants")
    for unit in units:
        host.write(f"/etc/systemd/system/{unit}", "[Install]\nWantedBy=multi-user.target\n")
        (wants / unit).symlink_to(f"../{unit}")
    log = host.sh("vgpuctl sim log")
    variables = with_driver("/long/gone/grid-525.zip", vgpu_do_reboot=False)

    blocked = variables | {"vgpu_definitions": retyped(), "vgpu_fail_when_blocked": False}
    host.play_changing_nothing("vgpu.yml", blocked).fails("device-held")
    ownerless = [REFERENCE[0], {"pci_address": "0000:65:00.0", "unmanaged": True}]
    host.play_changing_nothing("vgpu.yml", variables | {"vgpu_definitions": ownerless}).fails("no-successor")
    check = host.play_changing_nothing("vgpu.yml", variables, "--check", "--diff")
    check.passes(changed=True).says(f"disable {units[0]}")

    host.play("vgpu.yml", variables).passes(changed=True)
    assert [unit for unit in units if (wants / unit).is_symlink()] == []
    assert (host.sh("vgpuctl sim log"), host.take_calls()) == (log, [])
    host.play("vgpu.yml", variables).passes(changed=False)
    assert uuid in host.sh("shutdown >/dev/null; vgpuctl apply >/dev/null; vgpuctl status")
