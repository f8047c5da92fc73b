---
- name: Turn the IOMMU on
  hosts: iommu:vgpu
  gather_facts: false
  tags: [iommu, vgpu]
  roles:
    - vgpuctl.host.iommu
  handlers:
    - name: Reboot
      listen: reboot
      become: true
      ansible.builtin.reboot:
        reboot_timeout: "{{ vgpu_reboot_timeout | default(3600) }}"

- name: Lay out the GPUs
  hosts: vgpu
  gather_facts: false
  tags: [vgpu]
  roles:
    - vgpuctl.host.vgpu
