---
- name: Make the directory for the unit's drop-ins
  ansible.builtin.file:
    path: /etc/systemd/system/vgpuctl.service.d
    state: directory
    mode: "0755"

- name: Let the daemon use TCP
  ansible.builtin.file:
    path: /etc/systemd/system/vgpuctl.service.d/network.conf
    src: /usr/share/vgpuctl/network.conf
    state: link
    force: true
  register: vgpu_network

# Not a handler: the config that asks for a listener is applied next.
- name: Restart it with that # noqa: no-handler
  ansible.builtin.systemd_service:
    name: vgpuctl.service
    daemon_reload: true
    state: restarted
  when: vgpu_network is changed and not ansible_check_mode
