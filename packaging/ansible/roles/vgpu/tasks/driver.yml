---
- name: See whether the driver is installed
  vgpuctl.host.driver:
    directory: "{{ vgpu_driver_directory }}"
    force: "{{ vgpu_driver_force_install }}"
    may_reboot: "{{ vgpu_do_reboot }}"
  check_mode: true
  changed_when: ansible_check_mode and vgpu_driver_state.install_required
  register: vgpu_driver_state

- name: Install the driver
  when: vgpu_driver_state.install_required and not ansible_check_mode
  block:
    - name: Check the config before the host is rebooted for it
      vgpuctl.host.layout:
        definitions: "{{ vgpu_definitions }}"
        settings: "{{ vgpu_settings }}"
        offline: true
      check_mode: true
      diff: false
      changed_when: false

    - name: Install what builds the driver
      ansible.builtin.package:
        name: >-
          {{ ['gcc', 'make']
          + ([] if vgpu_driver_state.has_headers else [vgpu_kernel_headers ~ '-' ~ ansible_facts.kernel])
          + (['dkms'] if vgpu_driver_dkms | bool else []) }}
        state: present

    - name: Fetch the driver
      ansible.builtin.import_tasks: fetch.yml
      vars:
        vgpu_fetch:
          what: the driver
          url: "{{ vgpu_driver_url }}"
          checksum: "{{ vgpu_driver_checksum }}"
          dest: "{{ vgpu_driver_directory }}/{{ vgpu_driver_zip_name }}"

    - name: Run NVIDIA's installer
      vgpuctl.host.driver:
        directory: "{{ vgpu_driver_directory }}"
        archive: "{{ vgpu_driver_directory }}/{{ vgpu_driver_zip_name }}"
        force: "{{ vgpu_driver_force_install }}"
        dkms: "{{ vgpu_driver_dkms }}"

- name: See that no guest has started while the driver was built
  vgpuctl.host.driver:
    directory: "{{ vgpu_driver_directory }}"
  check_mode: true
  changed_when: false
  when: vgpu_driver_state.install_required and not ansible_check_mode

- name: Reboot into the new driver
  ansible.builtin.reboot:
    reboot_timeout: "{{ vgpu_reboot_timeout }}"
  when: vgpu_driver_state.reboot_required

# The host can answer before NVIDIA's services have started. vgpuctl's starts after them.
- name: Wait for the service to have started
  ansible.builtin.systemd_service:
    name: vgpuctl.service
    state: started
  when: vgpu_driver_state.reboot_required and not ansible_check_mode
