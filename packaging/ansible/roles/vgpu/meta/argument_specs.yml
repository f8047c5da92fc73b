---
argument_specs:
  main:
    short_description: Install vgpuctl and the vGPU driver, and apply a GPU layout
    description:
      - With neither definitions nor settings, the role does nothing.
      - It sets the fact C(vgpuctl), as M(vgpuctl.host.facts) does.
    options:
      vgpu_definitions:
        type: list
        elements: dict
        description:
          - The entries of C([[vgpu_definitions]]), with any key that vgpuctl takes. vgpuctl checks them.
          - The default is C(vgpu_mig_definitions).
      vgpu_mig_definitions:
        type: list
        elements: dict
        default: []
        description: An older name for C(vgpu_definitions).
      vgpu_settings:
        type: dict
        default: {}
        description: The config's other tables by name, such as C(nova), C(host) and C(daemon).
      vgpu_fail_when_blocked:
        type: bool
        default: true
        description: If false, a change that a guest is in the way of is only a warning.
      vgpu_package_url:
        type: str
        default: ""
        description:
          - vgpuctl's .deb or .rpm, in any of the forms of C(vgpu_driver_url).
          - If empty, C(vgpuctl) comes from the host's repositories, unless it is installed.
      vgpu_package_checksum:
        type: str
        default: ""
        description: Checked if the package is downloaded, as C(sha256:DIGEST).
      vgpu_package_check_signature:
        type: bool
        default: false
        description: Refuse an .rpm from C(vgpu_package_url) unless a key that the host trusts has signed it.
      vgpu_nvidia_driver_install_enabled:
        type: bool
        default: true
        description: Set to false if the driver is installed in another way.
      vgpu_driver_url:
        type: str
        default: ""
        description:
          - NVIDIA's zip, with one installer under C(Host_Drivers).
          - A C(file://) URL is read on the controller. Any other URL, or a bare path, is read by the host.
      vgpu_driver_checksum:
        type: str
        default: ""
        description: Checked if the zip is downloaded, as C(sha256:DIGEST).
      vgpu_driver_force_install:
        type: bool
        default: false
        description: Run the installer, and reboot, even if that zip is installed.
      vgpu_driver_dkms:
        type: bool
        default: false
        description: Have DKMS rebuild the driver for each new kernel.
      vgpu_do_reboot:
        type: bool
        default: true
        description: If false, a host that needs the driver installed fails before the installer runs.
      vgpu_reboot_timeout:
        type: int
        default: 3600
        description: Seconds to wait for the host after a reboot.
      vgpu_mig_enabled:
        type: raw
        description: Has no effect. MIG mode follows from each definition.
      vgpu_sriov_init_delay:
        type: raw
        description: Has no effect. vgpuctl waits until the driver is ready.
      vgpu_nvidia_mig_manager_rpm_url:
        type: raw
        description: Has no effect. vgpuctl makes MIG instances itself.
      vgpu_nvidia_mig_manager_deb_url:
        type: raw
        description: Has no effect. vgpuctl makes MIG instances itself.
