---
# A failure is noted and not raised until the last play, so that every host is in the report.
- name: Check that every host can take the change
  hosts: "{{ vgpu_rollout_hosts | default('vgpu') }}"
  gather_facts: false
  tasks:
    - name: Try the change in check mode
      ansible.builtin.import_tasks: tasks/attempt.yml
      vars:
        vgpu_only_checks: true
        vgpu_results: {failed: refused, changed: not-changed-yet, ok: unchanged}

- name: Make the change, batch by batch
  hosts: "{{ vgpu_rollout_hosts | default('vgpu') }}"
  gather_facts: false
  strategy: linear
  serial: "{{ vgpu_rollout_batch | default(1) }}"
  tasks:
    - name: Stop if a host has refused or failed
      ansible.builtin.set_fact:
        vgpu_rollout_stops: >-
          {{ ansible_check_mode or ansible_play_hosts_all | map('extract', hostvars, ['vgpu_rollout', 'result'])
          | select('in', ['refused', 'failed']) | list | length > 0 }}
      run_once: true # noqa: run-once[task]

    - name: Make the change
      ansible.builtin.import_tasks: tasks/attempt.yml
      when: not vgpu_rollout_stops | bool
      vars:
        vgpu_only_checks: false
        vgpu_results: {failed: failed, changed: changed, ok: unchanged}

- name: Report
  hosts: "{{ vgpu_rollout_hosts | default('vgpu') }}"
  gather_facts: false
  tasks:
    - name: Report each host
      ansible.builtin.debug:
        msg: "{{ inventory_hostname }}: {{ vgpu_rollout.result }}"

    - name: Fail the hosts that have refused or failed
      ansible.builtin.fail:
        msg: "{{ vgpu_rollout.message }}"
      when: vgpu_rollout.result in ['refused', 'failed']
