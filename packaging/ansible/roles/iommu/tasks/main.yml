---
- name: Put the IOMMU's arguments in the boot loader
  become: true
  vgpuctl.host.iommu:
    passthrough: "{{ iommu_pt }}"
    may_reboot: "{{ iommu_do_reboot }}"
  register: iommu_result

- name: Ask for a reboot
  ansible.builtin.debug:
    msg: The running kernel does not have {{ iommu_result.arguments | join(' ') }}.
  when: iommu_result.reboot_required
  changed_when: true
  notify: "{{ kernel_restart_handler | default('reboot') }}"
