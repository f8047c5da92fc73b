//! Reads the driver's Xids from the kernel's log, and says what NVIDIA's catalogue asks for each.
//! Listening through NVML would block `sriov-manage`.

use std::io;
use std::time::Duration;

use vgpuctl_core::model::{PciAddress, RequiredGpuRecovery};

use crate::Host;

/// This Xid reports each change of the recovery action, a change to none too.
const RECOVERY_ACTION_CHANGED: u32 = 154;

#[derive(Clone, Debug, PartialEq)]
pub struct Xid {
    /// The number of the Xid's record in the log.
    pub sequence: u64,
    pub since_boot: Duration,
    pub gpu: PciAddress,
    /// NVML's id of the MIG instance that the driver blames.
    pub instance: Option<u32>,
    pub code: u32,
    /// The rest of the driver's message.
    detail: String,
}

impl Xid {
    pub fn is_of_nvlink(&self) -> bool {
        matches!(self.code, 74 | 144..=150 | 155)
    }

    /// Gives the cure and the meaning of an Xid that is the GPU's fault. The others are an
    /// application's or a guest's fault, or call for nothing. A reset is of the whole GPU, even if
    /// the driver blames one MIG instance.
    pub fn as_fault(&self) -> Option<(RequiredGpuRecovery, &'static str)> {
        Some(match self.code {
            46 => (RequiredGpuRecovery::Reset, "it has stopped processing"),
            48 => (RequiredGpuRecovery::Reset, "a double-bit ECC error"),
            54 => (
                RequiredGpuRecovery::Inspection,
                "its auxiliary power is not connected",
            ),
            62 => (RequiredGpuRecovery::Reset, "a micro-controller has halted"),
            64 => (
                RequiredGpuRecovery::Reset,
                "bad memory could not be remapped",
            ),
            74 | 155 => (RequiredGpuRecovery::Reset, "an NVLink error"),
            79 => (RequiredGpuRecovery::Reboot, "it has fallen off the bus"),
            95 => (RequiredGpuRecovery::Reset, "an uncontained memory error"),
            109 => (RequiredGpuRecovery::Reset, "a context switch timed out"),
            110 => (RequiredGpuRecovery::Reset, "a security fault"),
            119 => (RequiredGpuRecovery::Reset, "its GSP did not answer"),
            120 => (RequiredGpuRecovery::Reset, "a GSP error"),
            136 => (RequiredGpuRecovery::Reset, "link training failed"),
            140 => (RequiredGpuRecovery::Reset, "an unrecovered ECC error"),
            143 => (RequiredGpuRecovery::Reset, "it failed to initialise"),
            144..=150 => return self.as_nvlink_fault(),
            156 => (RequiredGpuRecovery::Reset, "a part of it has to be retired"),
            158 => (RequiredGpuRecovery::Reset, "a fatal timeout"),
            _ => return None,
        })
    }

    /// The driver decodes these itself, and writes the severity as a word. A non-fatal error that
    /// needs more than nothing also changes the recovery action.
    fn as_nvlink_fault(&self) -> Option<(RequiredGpuRecovery, &'static str)> {
        let has_word = |word: &str| self.detail.split_whitespace().any(|other| other == word);
        if has_word("Nonfatal") {
            None
        } else if has_word("Fatal") {
            Some((RequiredGpuRecovery::Reset, "a fatal NVLink error"))
        } else {
            Some((
                RequiredGpuRecovery::Inspection,
                "an NVLink error of unknown severity",
            ))
        }
    }

    /// Gives the new action from
    /// `GPU recovery action changed from 0x0 (None) to 0x1 (GPU Reset Required)`.
    pub fn recovery_action(&self) -> Option<u32> {
        if self.code != RECOVERY_ACTION_CHANGED {
            return None;
        }
        let (_, new) = self.detail.rsplit_once(" to 0x")?;
        u32::from_str_radix(new.split(' ').next()?, 16).ok()
    }

    pub fn concerns_health(&self) -> bool {
        self.as_fault().is_some() || self.recovery_action().is_some()
    }
}

/// Gives the cure and the meaning of a recovery action. Xid 154 and NVML use the same numbers.
pub fn recovery_fault(action: u32) -> Option<(RequiredGpuRecovery, &'static str)> {
    Some(match action {
        0 => return None,
        1 => (RequiredGpuRecovery::Reset, "a reset"),
        2 => (RequiredGpuRecovery::Reboot, "a reboot"),
        3 => (
            RequiredGpuRecovery::Inspection,
            "its peer-to-peer traffic to be drained",
        ),
        4 => (RequiredGpuRecovery::Reset, "it to be drained and reset"),
        _ => (
            RequiredGpuRecovery::Reboot,
            "a recovery action that vgpuctl does not know",
        ),
    })
}

/// Gives the Xids of this boot that the log still has.
pub fn read(host: &Host) -> io::Result<Vec<Xid>> {
    let mut xids = Vec::new();
    host.kernel
        .read_log(&mut |record| xids.extend(parse(record)))?;
    Ok(xids)
}

/// Reads a record such as
/// `4,731,90210,-;NVRM: Xid (PCI:0000:17:00 GPU-I:05 GPU-CI:00): 95, pid=...`.
pub fn parse(record: &str) -> Option<Xid> {
    let (head, text) = record.split_once(';')?;
    let (source, rest) = text.strip_prefix("NVRM: Xid (PCI:")?.split_once("): ")?;
    let (code, detail) = rest.split_once(',').unwrap_or((rest, ""));
    let mut fields = head.split(',');
    let mut words = source.split(' ');
    // A record that a process has written has a facility, and so a higher number.
    let priority: u32 = fields.next()?.parse().ok()?;
    if priority >= 8 {
        return None;
    }
    Some(Xid {
        sequence: fields.next()?.parse().ok()?,
        since_boot: Duration::from_micros(fields.next()?.parse().ok()?),
        gpu: format!("{}.0", words.next()?).parse().ok()?,
        instance: words.find_map(|word| word.strip_prefix("GPU-I:")?.parse().ok()),
        code: code.trim().parse().ok()?,
        detail: detail.to_owned(),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn xid(text: &str) -> Xid {
        parse(&format!("4,1,1,-;NVRM: Xid (PCI:0000:e3:00): {text}")).unwrap()
    }

    #[test]
    fn only_the_kernel_s_own_xids_are_read() {
        let read = |record| {
            parse(record).map(|parsed| {
                (
                    parsed.sequence,
                    parsed.gpu.to_string(),
                    parsed.instance,
                    parsed.code,
                )
            })
        };
        let of_gpu =
            "4,12,5,-;NVRM: Xid (PCI:0000:e3:00): 79, pid='<unknown>', name=<unknown>, off the bus";
        assert_eq!(read(of_gpu), Some((12, "0000:e3:00.0".into(), None, 79)));
        let of_instance =
            "3,13,6,-,caller=T7;NVRM: Xid (PCI:0000:e3:00 GPU-I:09 GPU-CI:00): 95, name=a): 48, b";
        assert_eq!(
            read(of_instance),
            Some((13, "0000:e3:00.0".into(), Some(9), 95))
        );
        for other in [
            "12,1,1,-;NVRM: Xid (PCI:0000:e3:00): 79, x",
            "4,1,1,-;a[1]: NVRM: Xid (PCI:0000:e3:00): 79, x",
            "4,1,1,-;NVRM: Xid (PCI:",
            " SUBSYSTEM=pci",
        ] {
            assert_eq!(parse(other), None, "{other}");
        }
    }

    #[test]
    fn the_recovery_follows_nvidia_s_catalogue() {
        let with_recovery = |cure| {
            let has_it = |code: &u32| {
                xid(&format!("{code}, x"))
                    .as_fault()
                    .is_some_and(|(actual, _)| actual == cure)
            };
            Vec::from_iter((1..200).filter(has_it))
        };
        assert_eq!(
            with_recovery(RequiredGpuRecovery::Reset),
            [
                46, 48, 62, 64, 74, 95, 109, 110, 119, 120, 136, 140, 143, 155, 156, 158
            ]
        );
        assert_eq!(with_recovery(RequiredGpuRecovery::Reboot), [79]);
        assert_eq!(
            with_recovery(RequiredGpuRecovery::Inspection),
            [54, 144, 145, 146, 147, 148, 149, 150]
        );
        assert_eq!(
            xid("149, NETIR_LINK_EVT  Fatal   XC0 i0 Link 01")
                .as_fault()
                .unwrap()
                .0,
            RequiredGpuRecovery::Reset
        );
        assert_eq!(
            xid("145, RLW_REMAP Nonfatal XC0 i0 Link 0").as_fault(),
            None
        );
    }

    #[test]
    fn xid_154_counts_by_its_new_action() {
        let changed =
            |text: &str| xid(&format!("154, GPU recovery action changed {text}")).recovery_action();
        assert_eq!(changed("from 0x0 (None) to 0x4 (Drain and Reset)"), Some(4));
        assert_eq!(changed("from 0x3 (Drain P2P) to 0x0 (None)"), Some(0));
        assert_eq!(xid("31, name=a to 0x2 b").recovery_action(), None);
    }
}
