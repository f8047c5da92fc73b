"""Connects Ansible to the scratch root that is named as the host's address."""

import shutil
import subprocess
from pathlib import Path

from ansible.errors import AnsibleConnectionFailure
from ansible.plugins.connection import ConnectionBase

DOCUMENTATION = """
name: scratch
short_description: Run tasks in a scratch root
description: For tests.
author: The vgpuctl maintainers
extends_documentation_fragment: [connection_pipelining]
options:
  remote_addr:
    description: The root.
    vars: [{name: ansible_host}]
"""

ENTER = Path(__file__).parent.parent / "enter.sh"


class Connection(ConnectionBase):
    transport = "scratch"
    has_pipelining = True

    def _connect(self):
        return self

    def _outside(self, path):
        return Path(self.get_option("remote_addr"), path.lstrip("/"))

    def exec_command(self, cmd, in_data=None, sudoable=True):
        if not self._outside("/").exists():
            raise AnsibleConnectionFailure("there is no such root")
        command = [ENTER, self.get_option("remote_addr"), "/bin/sh", "-c", cmd]
        ran = subprocess.run(command, input=in_data or b"", capture_output=True, check=False)
        return ran.returncode, ran.stdout, ran.stderr

    def put_file(self, in_path, out_path):
        shutil.copyfile(in_path, self._outside(out_path))

    def fetch_file(self, in_path, out_path):
        shutil.copyfile(self._outside(in_path), out_path)

    def reset(self):
        pass

    def close(self):
        pass
