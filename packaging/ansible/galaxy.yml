---
namespace: vgpuctl
name: host
version: 0.1.0
readme: README.md
authors:
  - The vgpuctl maintainers
description: Sets up the IOMMU, NVIDIA's vGPU driver and vgpuctl, and applies a GPU layout
license:
  - Apache-2.0
tags:
  - linux
  - infrastructure
  - nvidia
  - vgpu
build_ignore:
  - .ansible
  - .ansible-lint
  - mypy.ini
  - "*__pycache__"
