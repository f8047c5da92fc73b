<domain xmlns:qemu='http://libvirt.org/schemas/domain/qemu/1.0'><name>c</name><qemu:commandline>
<qemu:arg value='-device'/><qemu:arg value='vfio-pci,host=17:00.4'/>
<qemu:arg value='-device'/><qemu:arg value='{"driver":"vfio-pci","host":"0000:17:00.5"}'/>
</qemu:commandline></domain>
