---
- name: Turn the IOMMU on
  hosts: iommu:vgpu
  gather_facts: false
  tags: [iommu, vgpu]
  roles:
    - vgpuctl.host.iommu
  handlers:
    - name: Refuse a reboot that is forbidden
      listen: reboot
      ansible.builtin.fail:
        msg: The IOMMU needs a reboot; set vgpu_do_reboot to true to allow it.
      when: not (vgpu_do_reboot | default(true) | bool)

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
