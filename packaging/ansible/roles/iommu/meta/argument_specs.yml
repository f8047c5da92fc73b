---
argument_specs:
  main:
    short_description: Turn the IOMMU on in the kernel's command line
    description:
      - While the running kernel lacks the arguments, the role notifies a handler that the play must define.
    options:
      iommu_pt:
        type: bool
        default: true
        description: Add C(iommu=pt). False leaves one that is already there.
      iommu_do_reboot:
        type: bool
        default: true
        description: If false, a host that would need a reboot fails, and is not changed.
      kernel_restart_handler:
        type: str
        default: reboot
        description: The handler to notify.
