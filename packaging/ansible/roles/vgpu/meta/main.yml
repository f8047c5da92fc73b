---
galaxy_info:
  author: The vgpuctl maintainers
  description: Installs vgpuctl and the vGPU driver, and applies a GPU layout
  license: Apache-2.0
  min_ansible_version: "2.15"
