import functools
import http.server
import os
import shutil
import sys
import threading
from pathlib import Path

import pytest
from scratch import PACKAGES, REPOSITORY, ScratchHost, package, run

# Empty packages, in a repository beside vgpuctl's, stand in for what builds the driver.
MAKE_REPOSITORY = f"""
cd /srv/packages
for name in gcc make dkms linux-headers-{os.uname().release.lower()}; do
    mkdir -p /tmp/empty/DEBIAN
    printf 'Package: %s\\nVersion: 1\\nArchitecture: all\\nMaintainer: none\\nDescription: empty\\n' $name \\
        >/tmp/empty/DEBIAN/control
    dpkg-deb --build /tmp/empty $name.deb
done
for file in *.deb; do
    dpkg-deb --field $file
    printf 'Filename: ./%s\\nSize: %s\\nSHA256: %.64s\\n\\n' $file $(stat -c %s $file) "$(sha256sum $file)"
done >Packages
echo 'deb [trusted=yes] file:/srv/packages ./' >/etc/apt/sources.list
echo 'APT::Sandbox::User root;' >/etc/apt/apt.conf.d/single-user
apt-get update
dpkg-deb --fsys-tarfile vgpuctl.deb | tar -xO ./usr/bin/vgpuctl >/usr/local/lib/vgpuctl
chmod +x /usr/local/lib/vgpuctl
mkdir /lab
ln -s ../etc /lab/etc
/usr/local/lib/vgpuctl --sim /lab sim init
"""
# The wrapper that adds `--sim` is on the PATH only once the package is installed.
WRAP = "test ! -e /usr/bin/vgpuctl || ln -sf /usr/local/lib/wrapper/vgpuctl /usr/sbin"


@pytest.fixture(scope="session")
def template(tmp_path_factory):
    directory = tmp_path_factory.mktemp("template")
    galaxy = Path(sys.executable).with_name("ansible-galaxy")
    run(
        *[galaxy, "collection", "install", "--offline", package("vgpuctl-host-*.tar.gz")],
        env={"ANSIBLE_HOME": directory, "LC_ALL": "C.UTF-8", "PATH": os.environ["PATH"]},
    )
    host = ScratchHost(directory, directory / "collections")
    host.root.mkdir()
    tarball = REPOSITORY / "target/ansible/debian.tar"
    run("tar", "-xf", tarball, "-C", host.root, "--no-same-owner", "--exclude=./dev/*")

    host.write("/calls", "")
    host.write("/proc/cpuinfo", "vendor_id\t: GenuineIntel\n")
    host.write("/proc/cmdline", "root=/dev/sda1 quiet\n")
    host.write("/proc/sys/kernel/random/boot_id", "first\n")
    host.write("/etc/default/grub", 'GRUB_CMDLINE_LINUX_DEFAULT="quiet"\n')
    host.write("/boot/grub/grub.cfg", "\tlinux /vmlinuz root=/dev/sda1 quiet\n")
    host.write("/etc/dpkg/dpkg.cfg.d/simulate", f"post-invoke={WRAP}\n")
    host.sh("mkdir -p /run/systemd/system /run/active; mv /usr/bin/systemctl /usr/bin/systemctl.real")
    host.stand_in("systemctl", "/usr/bin")
    host.stand_in("shutdown", "/usr/sbin")
    host.stand_in("update-grub", "/usr/sbin")
    host.stand_in("vgpuctl", "/usr/local/lib/wrapper")
    host.add(package("vgpuctl_*.deb"), "/srv/packages/vgpuctl.deb")
    host.sh(MAKE_REPOSITORY)
    yield host
    shutil.rmtree(directory)


@pytest.fixture
def bare(template, tmp_path):
    """Gives a host with neither vgpuctl nor the IOMMU."""
    host = template.copy(tmp_path)
    yield host
    shutil.rmtree(host.root)


@pytest.fixture
def host(bare):
    """Gives a host with vgpuctl, and no config."""
    bare.sh("dpkg --install /srv/packages/vgpuctl.deb")
    bare.take_calls()
    return bare


@pytest.fixture
def rocky(bare):
    """Gives a bare host with dnf and grubby. One package provides what Debian's files do."""
    bare.sh(
        "rm /usr/bin/apt-get /usr/sbin/update-grub /boot/grub/grub.cfg /etc/debian_version /etc/os-release"
    )
    bare.write("/etc/os-release", 'NAME="Rocky Linux"\nID="rocky"\nVERSION_ID="9.4"\n')
    bare.write("/etc/redhat-release", "Rocky Linux release 9.4 (Blue Onyx)\n")
    bare.write("/boot/entries", 'index=0\nargs="ro iommu=off"\nindex=1\nargs="ro"\n')
    bare.stand_in("grubby", "/usr/sbin")

    needs = run("rpm", "--query", "--requires", "--package", *PACKAGES.glob("*.rpm")).splitlines()
    provides = "".join(f"Provides: {need}\n" for need in needs if not need.startswith(("rpmlib(", "vgpuctl")))
    bare.write(
        "/tmp/base.spec",
        f"Name: base\nVersion: 9\nRelease: 1\nSummary: base\nLicense: none\n{provides}"
        "Provides: system-release, system-release(releasever) = 9\n%description\n"
        f"%triggerin -- vgpuctl\n{WRAP}\n%files\n",
    )
    scratch = bare.path("/tmp")
    places = [f"--define={name} {scratch}" for name in ("_topdir", "_dbpath", "_tmppath")]
    run("rpmbuild", "-bb", "--nodeps", *places, scratch / "base.spec")
    bare.sh("rpm --install /tmp/RPMS/*/base-*.rpm")
    return bare


@pytest.fixture
def web(tmp_path):
    """Gives a directory, and the URL that serves it."""
    directory = tmp_path / "web"
    directory.mkdir()
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=directory)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever).start()
        yield directory, f"http://127.0.0.1:{server.server_port}"
        server.shutdown()
