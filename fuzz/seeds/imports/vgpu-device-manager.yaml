version: v1
vgpu-configs:
  default:
    - devices: all
      vgpu-devices: { A100D-40C: 2 }
    - device-filter: "0x26B910DE"
      devices: [1]
      vgpu-devices: { L40S-12Q: 4 }
