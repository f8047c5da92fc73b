"""The rollout playbook, on many hosts."""

import contextlib
import re
import shutil
import subprocess
import time

import pytest
from scratch import CONFIG, DEADLINE, HERE, ScratchHost, playbook, run

ROLLOUT = "vgpuctl.host.rollout"
HALVES = {"vgpu_definitions": [{"match": {"model": "*"}, "equal_vgpus": 2}]}


@pytest.fixture
def fleet(host, tmp_path):
    """Gives a function that makes a number of hosts, by name. They share /usr, by hard links."""

    def copy(name):
        new_host = ScratchHost(tmp_path / name, host.collections)
        new_host.root.mkdir(parents=True)
        run("cp", "-al", host.path("/usr"), new_host.root)
        unshared = [path for path in host.root.iterdir() if path.name not in ("usr", "srv")]
        run("cp", "-a", *unshared, new_host.root)
        return new_host

    yield lambda count: {f"gpu{number:02}": copy(f"gpu{number:02}") for number in range(1, count + 1)}
    for directory in tmp_path.glob("gpu*"):
        shutil.rmtree(directory)


@contextlib.contextmanager
def daemons(hosts):
    started = []
    try:
        for host in hosts.values():
            command = [HERE / "enter.sh", host.root, "vgpuctl", "daemon"]
            started.append(subprocess.Popen(command, stderr=subprocess.DEVNULL))
        until = time.monotonic() + DEADLINE
        while not all(host.path("/lab/run/vgpuctl/api.sock").exists() for host in hosts.values()):
            assert all(daemon.poll() is None for daemon in started) and time.monotonic() < until
            time.sleep(0.1)
        yield
    finally:
        for daemon in started:
            daemon.terminate()
            daemon.wait()


def roll_out(hosts, variables, *options):
    """Gives the exit status, each host's result in order, and all that was printed."""
    ran = playbook(hosts, ROLLOUT, variables, *options)
    results = dict(re.findall(r"msg: '?(gpu\d+): ([a-z-]+)", ran.stdout))
    assert sorted(results) == list(hosts), ran.stdout
    return ran.returncode, [results[name] for name in hosts], ran.stdout


def counts(hosts):
    return [len(host.vgpus()) for host in hosts.values()]


def test_a_count_goes_to_twenty_hosts_or_with_one_that_cannot_take_it_to_none(fleet):
    hosts = fleet(20)
    with daemons(hosts):
        status, results, output = roll_out(hosts, {"vgpu_partition_count": 4}, "-e", "vgpu_rollout_batch=25%")
        assert (status, results, counts(hosts)) == (0, ["changed"] * 20, [8] * 20), output

        hosts["gpu17"].sh("vgpuctl sim start-guest render-1 --vgpu 0000:65:00.4")
        status, results, output = roll_out(hosts, {"vgpu_partition_count": 2}, "-e", "vgpu_rollout_batch=25%")
        assert results == ["not-changed-yet"] * 16 + ["refused"] + ["not-changed-yet"] * 3, output
        assert (status, counts(hosts)) == (2, [8] * 20)
        assert "guest render-1 is running on it" in output


def test_a_layout_stops_after_the_batch_in_which_a_host_fails(fleet):
    hosts = fleet(6)
    hosts["gpu03"].sh("vgpuctl sim fault fail create-vgpu")
    status, results, output = roll_out(hosts, HALVES, "-e", "vgpu_rollout_batch=2")
    assert results == ["changed", "changed", "failed", "changed", "not-changed-yet", "not-changed-yet"], (
        output
    )
    assert (status, counts(hosts)) == (2, [4, 4, 0, 4, 0, 0])
    assert "driver-refused" in output and not hosts["gpu05"].path(CONFIG).exists()

    hosts["gpu03"].sh("vgpuctl sim fault clear")
    status, results, output = roll_out(hosts, HALVES)
    assert results == ["unchanged", "unchanged", "changed", "unchanged", "changed", "changed"], output
    assert (status, counts(hosts)) == (0, [4] * 6)


def test_check_mode_and_any_host_that_cannot_be_checked_change_nothing(fleet):
    hosts = fleet(4)
    assert roll_out(hosts, HALVES, "--check")[:2] == (0, ["not-changed-yet"] * 4)
    status, results, output = roll_out(hosts, {})
    assert (status, results) == (2, ["refused"] * 4) and "Set vgpu_definitions" in output

    hosts["gpu01"].sh("vgpuctl sim refit 0000:17:00.0 --model gvt-g")
    hosts["gpu02"].sh("rm /usr/sbin/vgpuctl /usr/bin/vgpuctl")
    hosts["gpu03"].root.rename(hosts["gpu03"].directory / "away")
    fifths = {"vgpu_definitions": [{"match": {"model": "*"}, "equal_vgpus": 5}]}
    status, results, output = roll_out(hosts, fifths)
    assert (status, results) == (2, ["refused"] * 3 + ["not-changed-yet"]), output
    assert hosts["gpu04"].vgpus() == {}
