---
- name: Run the role as a site's own playbook would
  hosts: vgpu
  gather_facts: false
  tasks:
    - name: Turn the IOMMU on
      ansible.builtin.import_role:
        name: vgpuctl.host.iommu
  handlers:
    - name: reboot # noqa: name[casing]
      ansible.builtin.debug:
        msg: the site's handler ran
