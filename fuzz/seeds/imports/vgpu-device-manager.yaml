version: v1
vgpu-configs:
  default:
    - devices: all
      vgpu-devices: { A100D-40C: 2 }
    - device-filter: "0x1EB810DE"
      devices: [2]
      vgpu-devices: { T4-4Q: 4 }
