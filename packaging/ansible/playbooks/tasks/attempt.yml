---
- name: Ask vgpuctl
  become: true
  check_mode: "{{ vgpu_only_checks }}"
  ignore_unreachable: true
  block:
    - name: Cut the GPUs
      vgpuctl.host.partitions:
        count: "{{ vgpu_partition_count }}"
        series: "{{ vgpu_partition_series | default(omit) }}"
        gpus: "{{ vgpu_partition_gpus | default(omit) }}"
      when: vgpu_partition_count is defined
      register: vgpu_of_count
      ignore_errors: true

    - name: Lay out the GPUs
      vgpuctl.host.layout:
        definitions: >-
          {{ vgpu_definitions | default(vgpu_mig_definitions)
          | mandatory('Set vgpu_definitions or vgpu_partition_count.') }}
        settings: "{{ vgpu_settings | default({}) }}"
      when: vgpu_partition_count is undefined
      register: vgpu_of_layout
      ignore_errors: true

- name: Note the result
  ansible.builtin.set_fact:
    vgpu_rollout:
      result: "{{ vgpu_results['failed' if vgpu_is_amiss else 'changed' if vgpu_attempt is changed else 'ok'] }}"
      message: "{{ vgpu_attempt.msg | default('vgpuctl is not installed on this host') if vgpu_is_amiss else '' }}"
      steps: "{{ vgpu_attempt.steps | default([]) }}"
  vars:
    vgpu_attempt: "{{ vgpu_of_count if vgpu_partition_count is defined else vgpu_of_layout }}"
    vgpu_is_amiss: "{{ vgpu_attempt is failed or vgpu_attempt is unreachable or not vgpu_attempt.installed | default(true) }}"
