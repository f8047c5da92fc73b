---
- name: Install vgpuctl from the host's repositories
  ansible.builtin.package:
    name: vgpuctl
    state: present
  when: vgpu_package_url | length == 0

- name: Fetch the package
  ansible.builtin.import_tasks: fetch.yml
  vars:
    vgpu_fetch:
      what: the package
      url: "{{ vgpu_package_url }}"
      checksum: "{{ vgpu_package_checksum }}"
      dest: "{{ vgpu_package_file }}"
  when: vgpu_package_url | length > 0

- name: Install the package, unless check mode has left it unfetched
  when:
    - vgpu_package_url | length > 0
    - >-
      not (ansible_check_mode and
      (vgpu_fetch_directory is changed or vgpu_fetch_copy is changed or vgpu_fetch_download is changed))
  block:
    - name: Install the .deb
      ansible.builtin.apt:
        deb: "{{ vgpu_package_file }}"
      when: ansible_facts.pkg_mgr == 'apt'

    - name: Install the .rpm
      ansible.builtin.dnf:
        name: "{{ vgpu_package_file }}"
        disable_gpg_check: "{{ not vgpu_package_check_signature | bool }}"
      when: ansible_facts.pkg_mgr != 'apt'
