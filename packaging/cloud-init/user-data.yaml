#cloud-config
# Two A100 80GB cards and six vGPUs, as in config/reference.toml.
# The image must have NVIDIA's host driver, the IOMMU on, and a repository that offers vgpuctl.

write_files:
  - path: /etc/vgpuctl/config.toml
    permissions: "0644"
    content: |
      [[vgpu_definitions]]
      pci_address = "0000:17:00.0"
      mig_devices = { "1g.10gb" = 1, "2g.20gb" = 3 }
      virtual_functions = [
        { mdev_type = "nvidia-700", index = 0 },
        { mdev_type = "nvidia-700", index = 1 },
        { mdev_type = "nvidia-700", index = 2 },
        { mdev_type = "nvidia-699", index = 3 },
      ]

      [[vgpu_definitions]]
      pci_address = "0000:65:00.0"
      virtual_functions = [
        { mdev_type = "nvidia-697", index = 0 },
        { mdev_type = "nvidia-697", index = 1 },
      ]

# It starts the service, which builds the layout now and at every boot.
packages:
  - vgpuctl

# A GPU that fails does not fail the service. This makes it fail `cloud-init status`.
runcmd:
  - [vgpuctl, apply]
