---
- name: Make the directory for {{ vgpu_fetch.what }}
  ansible.builtin.file:
    path: "{{ vgpu_fetch.dest | dirname }}"
    state: directory
    mode: "0755"
  register: vgpu_fetch_directory

- name: Copy {{ vgpu_fetch.what }}
  ansible.builtin.copy:
    src: "{{ vgpu_fetch.url | regex_replace('^file://', '') }}"
    remote_src: "{{ vgpu_fetch.url is not match('file://') }}"
    dest: "{{ vgpu_fetch.dest }}"
    mode: "0644"
  diff: false
  register: vgpu_fetch_copy
  when:
    - vgpu_fetch.url | urlsplit('scheme') in ['file', '']
    - not (ansible_check_mode and vgpu_fetch_directory is changed)

- name: Download {{ vgpu_fetch.what }}
  ansible.builtin.get_url:
    url: "{{ vgpu_fetch.url }}"
    checksum: "{{ vgpu_fetch.checksum }}"
    dest: "{{ vgpu_fetch.dest }}"
    mode: "0644"
  register: vgpu_fetch_download
  when:
    - vgpu_fetch.url | urlsplit('scheme') not in ['file', '']
    - not (ansible_check_mode and vgpu_fetch_directory is changed)
