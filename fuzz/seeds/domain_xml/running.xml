<?xml version='1.0'?>
<!-- WARNING: THIS IS AN AUTO-GENERATED FILE. -->
<domstatus state='running'><domain type='kvm'>
<name>a &amp; <![CDATA[b]]></name><uuid>11111111-1111-4111-8111-111111111111</uuid>
<metadata><nova:instance xmlns:nova="http://openstack.org/xmlns/libvirt/nova/1.1"/></metadata>
<devices><hostdev type='mdev'><source><address uuid='882a0ef7-024a-525c-96e9-b39646068650'/></source></hostdev></devices>
</domain></domstatus>
