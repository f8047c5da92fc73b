{{- if .Values.enabled }}
kind: ConfigMap
metadata:
  name: {{ .Release.Name }}-layouts
data:
  mig.yaml: |
    version: v1
    mig-configs:
      custom:
        - {devices: all, mig-enabled: false}
        - {device-filter: "0x20B510DE:0x153310DE", devices: all, mig-enabled: true, mig-devices: {3g.40gb: 2}}
  vgpu.yaml: |
    version: v1
    vgpu-configs:
      default:
        - {device-filter: "0x25B610DE", devices: all, vgpu-devices: {A16-8Q: 2}}
        - {device-filter: "0x25B610DE", devices: all, vgpu-devices: {A2-8Q: 2}}
{{- end }}
