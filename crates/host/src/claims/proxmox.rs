//! The VM configs of Proxmox VE on this node, with the mappings and reservations that they refer
//! to.

use std::collections::BTreeMap;
use std::io;
use std::time::SystemTime;

use vgpuctl_core::model::{Claim, ClaimOrigin, DeviceRef, Guest, OnDemandVgpu, PciAddress};

use super::{ClaimFileReader, ClaimSource, ClaimSourceScan, device_count, qemu, truncate_name};
use crate::Host;
use crate::proxmox::mappings::{MapLine, parse_mappings};
use crate::proxmox::vm_config::{HostPciEntry, ProxmoxVmConfig, VmConfigSection, mdev_uuid};
use crate::proxmox::{MAPPINGS, MAX_FILE_BYTES, ProxmoxPciPath, VM_CONFIGS, node_name, vmid_of};
use vgpuctl_core::model::GuestPlatform;

/// Every Proxmox VE node has this program.
const QM: &str = "/usr/sbin/qm";
const RESERVATIONS: &str = "/run/qemu-server/pci-id-reservations";
/// A mapping counts once for each of its devices, in each VM that uses it.
const MAX_DEVICES: usize = 1 << 18;
const MAX_DEVICES_OF_A_MAPPING: usize = 4096;

/// This node's functions in each mapping, by the mapping's name.
type ProxmoxPciMappings = BTreeMap<String, Vec<PciAddress>>;

pub struct ProxmoxVmConfigs;

impl ClaimSource for ProxmoxVmConfigs {
    fn directory(&self) -> &str {
        VM_CONFIGS
    }

    /// The cluster file system is FUSE. Its mount point is empty, so this directory cannot be a
    /// covered one.
    fn has_persistent_inode(&self) -> bool {
        false
    }

    fn remedy_if_absent(&self, host: &Host) -> Option<&'static str> {
        host.root
            .path(QM)
            .exists()
            .then_some("start pve-cluster.service, which mounts it")
    }

    fn read(&self, files: &mut ClaimFileReader) -> ClaimSourceScan {
        let root = files.host.root.clone();
        let mut reading = ClaimSourceScan::with_limit(MAX_DEVICES);
        let paths = reading.list(&root.path(VM_CONFIGS), files);
        if paths.is_empty() {
            return reading;
        }
        let mut read_shared = |path: &str| match files.read_text(&root.path(path), MAX_FILE_BYTES) {
            Ok(text) => text,
            Err(error) => {
                reading.add(&root.path(path), Err(error));
                String::new()
            }
        };
        let mappings = read_shared(MAPPINGS);
        let reservations = read_shared(RESERVATIONS);
        let mappings = functions_by_mapping(&mappings, &node_name(&files.host));
        let reservations = parse_reservations(&reservations, files);
        for path in &paths {
            let Some(vmid) = vmid_of(path) else { continue };
            let vm = ProxmoxVm {
                vmid,
                mappings: &mappings,
                reserved: reservations.get(&vmid),
            };
            let config = files.read_text(path, MAX_FILE_BYTES);
            reading.add(path, config.and_then(|config| vm.claims(&config, files)));
        }
        reading
    }
}

fn functions_by_mapping(text: &str, node: &str) -> ProxmoxPciMappings {
    let mut functions = ProxmoxPciMappings::new();
    for (name, mapping) in parse_mappings(text) {
        let own_lines = mapping.maps.iter().filter(|line| line.node == node);
        functions.insert(name, own_lines.flat_map(MapLine::functions).collect());
    }
    functions
}

/// One VM of Proxmox VE, with what its config refers to.
struct ProxmoxVm<'a> {
    vmid: u32,
    mappings: &'a ProxmoxPciMappings,
    /// Proxmox has reserved these functions for a start of the VM, or while it runs.
    reserved: Option<&'a Vec<PciAddress>>,
}

impl ProxmoxVm<'_> {
    fn claims(&self, config: &str, files: &mut ClaimFileReader) -> io::Result<Vec<Claim>> {
        let config = ProxmoxVmConfig::parse(config);
        let guest = Guest {
            name: truncate_name(&config.guest_name(self.vmid)),
            uuid: config.live.uuid,
            running: false,
            platform: Some(GuestPlatform::Proxmox { vmid: self.vmid }),
        };
        let own_origin = if config.live.is_template {
            ClaimOrigin::Template
        } else {
            ClaimOrigin::Definition
        };
        // A pending change can be taken back, so what it would remove is still claimed.
        let current = [&config.live, &config.pending].map(|section| (own_origin.clone(), section));
        let snapshots = config
            .snapshots
            .iter()
            .map(|(name, section)| (ClaimOrigin::Snapshot(truncate_name(name)), section));

        let mut claims = Vec::new();
        let mut devices = 0;
        for (origin, section) in current.into_iter().chain(snapshots) {
            let mut claim = Claim::new(guest.clone(), origin, Vec::new());
            // A snapshot blocks nothing, whatever it says.
            if let Err(error) = self.add_devices(section, &mut claim, files)
                && !claim.is_advisory()
            {
                return Err(error);
            }
            devices += device_count(&claim);
            if devices > MAX_DEVICES {
                return Err(io::Error::other(format!(
                    "it has more than {MAX_DEVICES} hostdevs"
                )));
            }
            claims.push(claim);
        }

        // The vGPU of a starting VM exists for a moment before QEMU opens it, and a little after
        // QEMU has ended.
        let created = claims
            .iter()
            .filter(|claim| claim.is_needed_to_start())
            .flat_map(|claim| &claim.on_demand);
        let mdevs = created.map(|vgpu| DeviceRef::Mdev(vgpu.uuid)).collect();
        let reserved = self.reserved.into_iter().flatten();
        let functions = reserved.copied().map(DeviceRef::Pci).collect();
        claims.push(Claim::new(
            guest.clone(),
            ClaimOrigin::CreatedAtStart,
            mdevs,
        ));
        claims.push(Claim::new(
            Guest {
                running: true,
                ..guest
            },
            ClaimOrigin::CreatedAtStart,
            functions,
        ));
        Ok(claims)
    }

    fn add_devices(
        &self,
        section: &VmConfigSection,
        claim: &mut Claim,
        files: &mut ClaimFileReader,
    ) -> io::Result<()> {
        for (index, entry) in section.hostpci.iter().chain(&section.newer_hostpci) {
            let functions = self.functions_of(entry);
            if functions.len() > MAX_DEVICES_OF_A_MAPPING {
                return Err(io::Error::other(format!(
                    "its hostpci{index} has more than {MAX_DEVICES_OF_A_MAPPING} devices"
                )));
            }
            match &entry.mdev {
                // No driver has a type whose id we cannot read.
                Some(type_id) => claim.on_demand.extend(
                    type_id.parse().ok().zip(mdev_uuid(self.vmid, *index)).map(
                        |(type_id, uuid)| OnDemandVgpu {
                            type_id,
                            uuid,
                            parents: functions,
                        },
                    ),
                ),
                None => claim
                    .devices
                    .extend(functions.into_iter().map(DeviceRef::Pci)),
            }
        }
        if let Some(arguments) = &section.args {
            // The shell's rule that `#` starts a comment is not Proxmox's.
            let words = shlex::split(&arguments.replace('#', "\\#"));
            let words = words.ok_or_else(|| io::Error::other("its `args:` has an open quote"))?;
            claim.devices.extend(qemu::devices(&words, files)?);
        }
        Ok(())
    }

    /// A mapping that this node lacks gives no function, since the VM cannot start here.
    fn functions_of(&self, entry: &HostPciEntry) -> Vec<PciAddress> {
        let named = entry
            .host
            .iter()
            .flatten()
            .flat_map(ProxmoxPciPath::functions);
        let mapped = entry
            .mapping
            .iter()
            .filter_map(|name| self.mappings.get(name))
            .flatten();
        named
            .chain(mapped.copied())
            .take(MAX_DEVICES_OF_A_MAPPING + 1)
            .collect()
    }
}

/// Reads lines of `ADDRESS VMID time:EPOCH` or `ADDRESS VMID pid:PID`, and gives those that still
/// hold, by VMID.
fn parse_reservations(text: &str, files: &ClaimFileReader) -> BTreeMap<u32, Vec<PciAddress>> {
    let kernel = &files.host.kernel;
    let now = kernel
        .date()
        .duration_since(SystemTime::UNIX_EPOCH)
        .unwrap_or_default()
        .as_secs();
    let parse = |line: &str| {
        let mut words = line.split_whitespace();
        let address: PciAddress = words.next()?.parse().ok()?;
        let vmid: u32 = words.next()?.parse().ok()?;
        let holds = match words.next()?.split_once(':')? {
            ("time", until) => now <= until.parse().ok()?,
            (_, pid) => kernel.exists(&format!("/proc/{}/comm", pid.parse::<u32>().ok()?)),
        };
        holds.then_some((vmid, address))
    };
    let mut reservations: BTreeMap<u32, Vec<PciAddress>> = BTreeMap::new();
    for (vmid, address) in text.lines().filter_map(parse) {
        reservations.entry(vmid).or_default().push(address);
    }
    reservations
}
