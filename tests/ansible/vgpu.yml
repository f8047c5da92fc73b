---
- name: Run the role as a site's own playbook would
  hosts: vgpu
  gather_facts: false
  tasks:
    - name: Lay out the GPUs
      ansible.builtin.import_role:
        name: vgpuctl.host.vgpu

    - name: Show the facts
      ansible.builtin.debug:
        msg: facts {{ ansible_facts.vgpuctl | default({}) | to_json | b64encode }}
