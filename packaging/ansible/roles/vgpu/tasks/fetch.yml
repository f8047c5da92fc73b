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

- name: Check the copy of {{ vgpu_fetch.what }}
  ansible.builtin.stat:
    path: "{{ vgpu_fetch.dest }}"
    checksum_algorithm: "{{ vgpu_fetch.checksum.split(':')[0] }}"
  register: vgpu_fetch_sum
  failed_when: vgpu_fetch_sum.stat.checksum | default('') != vgpu_fetch.checksum.split(':')[-1] | lower
  when: vgpu_fetch.checksum | length > 0 and vgpu_fetch_copy is not skipped and not ansible_check_mode

- name: Download {{ vgpu_fetch.what }}
  ansible.builtin.get_url:
    url: "{{ vgpu_fetch.url }}"
    checksum: "{{ vgpu_fetch.checksum }}"
    dest: "{{ vgpu_fetch.dest }}"
    mode: "0644"
  register: vgpu_fetch_download
  # A signed link, or one with a password.
  no_log: "{{ vgpu_fetch.url is search('[?@]') }}"
  when:
    - vgpu_fetch.url | urlsplit('scheme') not in ['file', '']
    - not (ansible_check_mode and vgpu_fetch_directory is changed)
