---
iommu_pt: true
iommu_do_reboot: true
