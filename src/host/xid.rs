//! Reads the driver's Xids from the kernel's log. Listening through NVML would block `sriov-manage`.

use std::io;

use super::Host;
use crate::model::PciAddress;

#[derive(Clone, Debug, PartialEq)]
pub struct Xid {
    /// Of its record in the log.
    pub sequence: u64,
    pub gpu: PciAddress,
    /// NVML's id of the MIG instance that the driver blames.
    pub instance: Option<u32>,
    pub code: u32,
}

/// Those of this boot that the log still has.
pub fn read(host: &Host) -> io::Result<Vec<Xid>> {
    let mut found = Vec::new();
    host.kernel.read_log(&mut |record| found.extend(parse(record)))?;
    Ok(found)
}

/// From `4,731,90210,-;NVRM: Xid (PCI:0000:17:00 GPU-I:05 GPU-CI:00): 95, pid=...`.
pub fn parse(record: &str) -> Option<Xid> {
    let (head, text) = record.split_once(';')?;
    let (place, rest) = text.strip_prefix("NVRM: Xid (PCI:")?.split_once("): ")?;
    let (mut fields, mut words) = (head.split(','), place.split(' '));
    // What a process has written there has a facility, and so a higher number.
    fields.next()?.parse::<u32>().ok().filter(|priority| *priority < 8)?;
    Some(Xid {
        sequence: fields.next()?.parse().ok()?,
        gpu: format!("{}.0", words.next()?).parse().ok()?,
        instance: words.find_map(|word| word.strip_prefix("GPU-I:")?.parse().ok()),
        code: rest.split(',').next()?.trim().parse().ok()?,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_kernel_s_own_xids_are_read() {
        let gpu = "0000:e3:00.0".parse().unwrap();
        let of_gpu = "4,12,5,-;NVRM: Xid (PCI:0000:e3:00): 79, pid='<unknown>', name=<unknown>, off the bus";
        assert_eq!(parse(of_gpu), Some(Xid { sequence: 12, gpu, instance: None, code: 79 }));
        let of_instance =
            "3,13,6,-,caller=T7;NVRM: Xid (PCI:0000:e3:00 GPU-I:09 GPU-CI:00): 95, name=a): 48, b";
        assert_eq!(parse(of_instance), Some(Xid { sequence: 13, gpu, instance: Some(9), code: 95 }));
        for other in [
            "12,1,1,-;NVRM: Xid (PCI:0000:e3:00): 79, x",
            "4,1,1,-;a[1]: NVRM: Xid (PCI:0000:e3:00): 79, x",
            "4,1,1,-;NVRM: Xid (PCI:",
            " SUBSYSTEM=pci",
        ] {
            assert_eq!(parse(other), None, "{other}");
        }
    }
}
