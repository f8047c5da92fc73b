---
vgpu_package_file: /var/cache/vgpuctl/{{ vgpu_package_url | urlsplit('path') | basename }}
vgpu_driver_zip_name: "{{ vgpu_driver_url | urlsplit('path') | basename }}"
# Where stackhpc.linux.vgpu unpacks it, so that a driver which that role installed counts as installed.
vgpu_driver_directory: /opt/{{ vgpu_driver_zip_name | splitext | first }}
vgpu_kernel_headers: "{{ 'linux-headers' if ansible_facts.pkg_mgr == 'apt' else 'kernel-devel' }}"
