---
galaxy_info:
  author: The vgpuctl maintainers
  description: Turns the IOMMU on in the kernel's command line
  license: Apache-2.0
  min_ansible_version: "2.15"
