---
# meta/argument_specs.yml describes these.
vgpu_mig_definitions: []
vgpu_definitions: "{{ vgpu_mig_definitions }}"
vgpu_settings: {}
vgpu_fail_when_blocked: true

vgpu_package_url: ""
vgpu_package_checksum: ""
vgpu_package_check_signature: false

vgpu_nvidia_driver_install_enabled: true
vgpu_driver_url: ""
vgpu_driver_checksum: ""
vgpu_driver_force_install: false
vgpu_driver_dkms: false
vgpu_do_reboot: true
vgpu_reboot_timeout: 3600
