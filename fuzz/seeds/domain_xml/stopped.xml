<domain><name>b</name><devices>
<hostdev type='pci'><source><address domain='0' bus='0x17' slot='00' function='4'/></source></hostdev>
<hostdev type='usb'/>
</devices></domain>
