small: &small { mdev_type: nvidia-699, index: 3 }
kinds: { large: nvidia-700 }
first:
  - pci_address: "0000:17:00.0"
    mig_devices: { 1g.10gb: 1, "2g.20gb": 3 }
    virtual_functions:
      - { mdev_type: "{{ kinds.large }}", index: 0 }
      - *small
second:
  - pci_address: "0000:65:00.0"
    virtual_functions: [{ <<: *small, index: 1 }]
vgpu_definitions: "{{ first + second }}"
vgpu_driver_url: x
