"""The vgpu role on a host that has its driver."""

import base64
import copy
import json
import re
import subprocess
import time
import tomllib

from scratch import CONFIG, DEADLINE, HERE, REPOSITORY

REFERENCE = tomllib.loads((REPOSITORY / "config/reference.toml").read_text())["vgpu_definitions"]
REFERENCE_VGPUS = {
    "0000:17:00.4": "nvidia-700",
    "0000:17:00.5": "nvidia-700",
    "0000:17:00.6": "nvidia-700",
    "0000:17:00.7": "nvidia-699",
    "0000:65:00.4": "nvidia-697",
    "0000:65:00.5": "nvidia-697",
}
RETYPED_VGPUS = REFERENCE_VGPUS | {"0000:65:00.4": "nvidia-696", "0000:65:00.5": "nvidia-696"}


def wanting(definitions, **more):
    return {"vgpu_nvidia_driver_install_enabled": False, "vgpu_definitions": definitions, **more}


def retyped(kind="nvidia-696"):
    definitions = copy.deepcopy(REFERENCE)
    for function in definitions[1]["virtual_functions"]:
        function["mdev_type"] = kind
    return definitions


def lay_out(host):
    host.add(REPOSITORY / "config/reference.toml", CONFIG)
    host.sh("vgpuctl apply")


def test_check_mode_changes_nothing_the_first_run_changes_and_the_second_does_not(host):
    variables = wanting(REFERENCE)
    check = host.play_changing_nothing("vgpu.yml", variables, "--check", "--diff").passes(changed=True)
    check.says('+pci_address = "0000:17:00.0"').says('0000:65:00.0: create_vgpu uuid="18676236')

    first = host.play("vgpu.yml", variables, "--diff").passes(changed=True)
    assert host.vgpus() == REFERENCE_VGPUS
    steps = [re.findall(r"^0000:.*", play.output, re.MULTILINE) for play in (check, first)]
    assert steps[0] == steps[1]
    facts = json.loads(base64.b64decode(re.search(r"msg: facts (\S+)", first.output)[1]))
    assert facts["providers"] == json.loads(host.sh("vgpuctl inventory --json"))["providers"]
    assert len(facts["providers"]) == 6
    assert [gpu["state"] for gpu in facts["gpus"]] == ["converged", "converged"]

    host.play("vgpu.yml", variables).passes(changed=False)

    # The file is as it should be, and the host is not.
    host.sh("vgpuctl sim reload-driver")
    host.play("vgpu.yml", variables).passes(changed=True)
    assert host.vgpus() == REFERENCE_VGPUS


def test_without_definitions_nothing_is_done(bare):
    bare.play_changing_nothing("vgpu.yml", {}).passes(changed=False)


def test_a_variable_of_the_wrong_type_is_refused(bare):
    variables = wanting(REFERENCE, vgpu_reboot_timeout="soon")
    bare.play_changing_nothing("vgpu.yml", variables).fails("'vgpu_reboot_timeout' is of type str")


def test_old_variables_are_taken_and_text_stays_text(host):
    text = 'echo "a\\b" \'$HOME\' # é “x” \U0001f600\t\x7f\u2028\n[host]\nstop_units = ["sshd"]'
    settings = {
        "nova": {
            "release": 2024.1,
            "config_file": "/etc/nova/vgpu.conf",
            "on_change": text,
            "classes": {"GRID A100D-2-20C": "VGPU"},
            "flavors": [{"type": "700", "name": "true", "extra_specs": {"hw:a.b": "010", "c": "{'d': 1}"}}],
        },
        "daemon": {"finish_blocked": False},
    }
    variables = {
        "vgpu_nvidia_driver_install_enabled": "no",
        "vgpu_mig_definitions": REFERENCE,
        "vgpu_mig_enabled": True,
        "vgpu_sriov_init_delay": 30,
        "vgpu_nvidia_mig_manager_rpm_url": "unused.rpm",
        "vgpu_nvidia_mig_manager_deb_url": "unused.deb",
        "vgpu_settings": settings,
    }
    host.play("vgpu.yml", variables, "--diff").passes(changed=True).says("rewrite /etc/nova/vgpu.conf")
    assert tomllib.loads(host.read(CONFIG)) == {"vgpu_definitions": REFERENCE, **settings}
    assert host.vgpus() == REFERENCE_VGPUS


def test_a_bad_config_never_replaces_a_good_one(host):
    lay_out(host)
    play = host.play_changing_nothing("vgpu.yml", wanting(retyped("nvidia-1")))
    play.fails("unknown-type").says(f"at {CONFIG}:")
    null = [{"pci_address": "0000:17:00.0", "mig_devices": None}]
    host.play_changing_nothing("vgpu.yml", wanting(null)).fails("vgpu_definitions[0].mig_devices has no")

    # Now vgpuctl cannot tell that the config is bad.
    host.sh("vgpuctl sim fault no-nvml")
    host.play_changing_nothing("vgpu.yml", wanting(retyped("nvidia-1"))).fails("nvml-unavailable")


def test_a_mistake_that_shows_only_during_apply_puts_the_old_config_back(host):
    good = '[[vgpu_definitions]]\npci_address = "0000:17:00.0"\nequal_vgpus = 2\n'
    host.write(CONFIG, good)
    # The types of a GPU that has never been seen on its own driver are unknown.
    host.sh("""vgpuctl sim write /sys/bus/pci/devices/0000:65:00.0/driver_override vfio-pci
        vgpuctl sim write /sys/bus/pci/drivers/nvidia/unbind 0000:65:00.0
        vgpuctl sim write /sys/bus/pci/drivers_probe 0000:65:00.0
        vgpuctl apply""")
    host.play("vgpu.yml", wanting(retyped("nvidia-1"))).fails("was put back").says("unknown-type")
    assert host.read(CONFIG) == good
    assert host.vgpus() == {"0000:17:00.4": "nvidia-697", "0000:17:00.5": "nvidia-697"}


def test_config_d_is_part_of_the_plan(host):
    host.write(
        "/etc/vgpuctl/config.d/a.toml", '[[vgpu_definitions]]\npci_address = "65:00.0"\nequal_vgpus = 2'
    )
    play = host.play_changing_nothing("vgpu.yml", wanting(REFERENCE))
    play.fails("ambiguous-definition").says("at /etc/vgpuctl/config.d/a.toml:")
    play = host.play_changing_nothing("vgpu.yml", wanting(REFERENCE[:1]), "--check", "--diff")
    play.passes(changed=True).says("0000:65:00.0: create_vgpu")


def test_a_guest_blocks_a_change(host):
    lay_out(host)
    host.sh("vgpuctl sim start-guest render-1 --vgpu 0000:65:00.4")
    host.play("vgpu.yml", wanting(retyped())).fails("guest render-1 is running")
    lenient = wanting(retyped(), vgpu_fail_when_blocked=False)
    host.play("vgpu.yml", lenient).passes(changed=False).says("[WARNING]: device-held")
    assert host.vgpus() == REFERENCE_VGPUS
    (backup,) = host.path(CONFIG).parent.glob("config.toml.*~")
    assert backup.read_text() == (REPOSITORY / "config/reference.toml").read_text()


def test_a_running_daemon_does_the_work(host, tmp_path):
    lay_out(host)
    log = tmp_path / "daemon.log"
    with log.open("w") as file:
        daemon = subprocess.Popen([HERE / "enter.sh", host.root, "vgpuctl", "daemon"], stderr=file)
    try:
        until = time.monotonic() + DEADLINE
        while not host.path("/lab/run/vgpuctl/api.sock").exists():
            assert daemon.poll() is None and time.monotonic() < until, log.read_text()
            time.sleep(0.1)
        host.play("vgpu.yml", wanting(retyped()), "--check").passes(changed=True)
        assert host.vgpus() == REFERENCE_VGPUS
        host.play("vgpu.yml", wanting(retyped())).passes(changed=True)
        assert host.vgpus() == RETYPED_VGPUS
    finally:
        daemon.terminate()
        daemon.wait()
    assert "create vGPU GRID A100D-20C" in log.read_text()


def test_a_tcp_listener_gets_the_unit_its_network_once(host):
    client = {"name": "ci", "role": "reader", "token_file": "/token"}
    api = {"listen": "127.0.0.1:9443", "certificate_file": "/a", "key_file": "/b", "clients": [client]}
    variables = wanting([], vgpu_settings={"api": api})
    host.play_changing_nothing("vgpu.yml", variables, "--check").passes(changed=True)
    host.play("vgpu.yml", variables).passes(changed=True)
    assert "AF_INET" in host.sh("cat /etc/systemd/system/vgpuctl.service.d/network.conf")
    assert len(host.take_calls()) == 1
    host.play("vgpu.yml", variables).passes(changed=False)
