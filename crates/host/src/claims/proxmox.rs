//! The VM configs of Proxmox VE on this node, with the mappings and reservations that they refer
//! to.

use std::collections::BTreeMap;
use std::io;
use std::path::Path;
use std::time::SystemTime;

use uuid::Uuid;
use vgpuctl_core::model::{Claim, ClaimOrigin, DeviceRef, Guest, OnDemandVgpu, PciAddress};

use super::{ClaimFileReader, ClaimSource, ClaimSourceScan, device_count, qemu, truncate_name};
use crate::Host;

/// This directory is a link to the node's own part of the cluster file system, and is absent until
/// that is mounted.
const VM_CONFIGS: &str = "/etc/pve/qemu-server";
/// Every Proxmox VE node has this program.
const QM: &str = "/usr/sbin/qm";
const MAPPINGS: &str = "/etc/pve/mapping/pci.cfg";
const RESERVATIONS: &str = "/run/qemu-server/pci-id-reservations";
/// The cluster file system holds no larger file.
const MAX_FILE_BYTES: u64 = 1 << 20;
/// A mapping counts once for each of its devices, in each VM that uses it.
const MAX_DEVICES: usize = 1 << 18;
const MAX_DEVICES_OF_A_MAPPING: usize = 4096;
const HOSTPCI_ENTRIES: u32 = 16;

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
        let hostname = files.host.hostname();
        let mappings = parse_mappings(&mappings, hostname.split('.').next().unwrap_or_default());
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

fn vmid_of(path: &Path) -> Option<u32> {
    path.file_name()?
        .to_str()?
        .strip_suffix(".conf")?
        .parse()
        .ok()
}

/// One section of a VM config. The live config is the first, and has no header.
struct ProxmoxConfigSection<'a> {
    /// The snapshot's name is `None` for the live config and for `[PENDING]`, which the next cold
    /// start applies.
    snapshot: Option<&'a str>,
    values: BTreeMap<&'a str, &'a str>,
}

/// Splits a config into sections. It leaves out `[special:…]`, which holds no devices, and the
/// sections that Proxmox itself skips.
fn parse_sections(config: &str) -> Vec<ProxmoxConfigSection<'_>> {
    let is_snapshot_name = |name: &str| {
        name.len() >= 2
            && name.starts_with(|first: char| first.is_ascii_alphabetic())
            && name
                .chars()
                .all(|letter| letter.is_ascii_alphanumeric() || matches!(letter, '_' | '-'))
    };
    let mut sections = vec![ProxmoxConfigSection {
        snapshot: None,
        values: BTreeMap::new(),
    }];
    let mut is_skipping = false;
    for line in config.lines().map(str::trim_end) {
        if let Some(name) = line
            .strip_prefix('[')
            .and_then(|rest| rest.strip_suffix(']'))
        {
            is_skipping = !is_snapshot_name(name);
            let snapshot = if name.eq_ignore_ascii_case("pending") {
                None
            } else {
                Some(name)
            };
            if !is_skipping {
                sections.push(ProxmoxConfigSection {
                    snapshot,
                    values: BTreeMap::new(),
                });
            }
        } else if !is_skipping
            && let (Some((key, value)), Some(section)) = (line.split_once(':'), sections.last_mut())
        {
            section.values.insert(key, value.trim());
        }
    }
    sections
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
        let sections = parse_sections(config);
        let live_value = |key: &str| {
            sections
                .first()
                .and_then(|section| section.values.get(key).copied())
        };
        // QEMU is given the same name, so the guest is also known as the holder of its devices.
        let name = live_value("name").filter(|name| !name.is_empty());
        let name = name.map_or_else(|| format!("vm{}", self.vmid), truncate_name);
        let uuid = live_value("smbios1").and_then(|smbios| property(smbios, "uuid")?.parse().ok());
        let guest = Guest {
            name,
            uuid,
            running: false,
        };
        let is_template = matches!(live_value("template"), Some("1" | "on" | "yes" | "true"));

        let mut claims = Vec::new();
        let mut devices = 0;
        for section in &sections {
            let origin = match section.snapshot {
                Some(name) => ClaimOrigin::Snapshot(truncate_name(name)),
                None if is_template => ClaimOrigin::Template,
                None => ClaimOrigin::Definition,
            };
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
        section: &ProxmoxConfigSection<'_>,
        claim: &mut Claim,
        files: &mut ClaimFileReader,
    ) -> io::Result<()> {
        for index in 0..HOSTPCI_ENTRIES {
            let key = format!("hostpci{index}");
            let Some(entry) = section.values.get(key.as_str()) else {
                continue;
            };
            let malformed = || {
                io::Error::other(format!(
                    "its `{key}: {}` cannot be understood",
                    truncate_name(entry)
                ))
            };
            let functions = self.functions_of(entry).ok_or_else(malformed)?;
            match property(entry, "mdev") {
                Some(type_id) => claim.on_demand.push(OnDemandVgpu {
                    type_id: type_id.parse().map_err(|_| malformed())?,
                    uuid: self.mdev_uuid(index).ok_or_else(malformed)?,
                    parents: functions,
                }),
                None => claim
                    .devices
                    .extend(functions.into_iter().map(DeviceRef::Pci)),
            }
        }
        if let Some(arguments) = section.values.get("args") {
            // The shell's rule that `#` starts a comment is not Proxmox's.
            let words = shlex::split(&arguments.replace('#', "\\#"));
            let words = words.ok_or_else(|| io::Error::other("its `args:` has an open quote"))?;
            claim.devices.extend(qemu::devices(&words, files)?);
        }
        Ok(())
    }

    /// A mapping that this node lacks gives no function, since the VM cannot start here.
    fn functions_of(&self, entry: &str) -> Option<Vec<PciAddress>> {
        let functions = if let Some(name) = property(entry, "mapping") {
            self.mappings.get(name).cloned().unwrap_or_default()
        } else {
            let unnamed_value = || {
                entry
                    .split(',')
                    .map(str::trim)
                    .find(|part| !part.is_empty() && !part.contains('='))
            };
            parse_functions(property(entry, "host").or_else(unnamed_value)?)?
        };
        (functions.len() <= MAX_DEVICES_OF_A_MAPPING).then_some(functions)
    }

    /// Proxmox writes the entry's index and the VMID as decimal digits.
    fn mdev_uuid(&self, index: u32) -> Option<Uuid> {
        format!("{index:08}-0000-0000-0000-{:012}", self.vmid)
            .parse()
            .ok()
    }
}

/// Finds a value in `name=value,name=value`.
fn property<'a>(text: &'a str, name: &str) -> Option<&'a str> {
    text.split(',')
        .find_map(|part| part.trim().strip_prefix(name)?.strip_prefix('='))
}

/// Reads addresses that `;` joins. An address with no function stands for every function of its
/// slot.
fn parse_functions(text: &str) -> Option<Vec<PciAddress>> {
    let mut functions = Vec::new();
    for address in text.split(';') {
        if address.contains('.') {
            functions.push(address.parse().ok()?);
        } else {
            let first: PciAddress = format!("{address}.0").parse().ok()?;
            functions.extend((0..8).filter_map(|function| first.offset(function)));
        }
    }
    Some(functions)
}

/// A mapping is its name on a line, and then an indented `map node=…,path=…` for each alternative.
/// Proxmox skips a line that it cannot read.
fn parse_mappings(text: &str, node: &str) -> ProxmoxPciMappings {
    let mut mappings = ProxmoxPciMappings::new();
    let mut name = "";
    for line in text
        .lines()
        .filter(|line| !line.trim_start().starts_with('#'))
    {
        if !line.starts_with(char::is_whitespace) {
            name = line.trim();
        } else if let Some(("map", properties)) = line.trim().split_once(char::is_whitespace)
            && property(properties, "node") == Some(node)
            && let Some(functions) = property(properties, "path").and_then(parse_functions)
        {
            mappings
                .entry(name.to_owned())
                .or_default()
                .extend(functions);
        }
    }
    mappings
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
