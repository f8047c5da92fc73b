version: v1
mig-configs:
  custom:
    - { devices: all, mig-enabled: false }
    - device-filter: ["0x20B510DE", 0x20F110DE]
      devices: all
      mig-enabled: true
      mig-devices: { 1g.10gb: 2, 1c.2g.20gb: 1 }
    - { devices: [0, 2], mig-enabled: true }
