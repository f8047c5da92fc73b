//! A driver or kernel update can move a GPU between mdevs and vendor VFIO. Its vGPUs come back, but
//! guests name them differently.

use vgpuctl_core::model::{Code, DeviceRef, Gpu, Interface, Problem, Record, Vgpu};

use super::tend::Subject;
use super::{Intent, Run, memory};

/// Without VFs the interface is a guess. Once VFs have proved it wrong it is not made again in this boot, or a
/// layout that suits only the guess would be begun and undone for ever.
pub fn correct_guess(run: &Run<'_>, before: &Gpu, mut now: Gpu) -> Gpu {
    let (root, is_sure) = (&run.host.root, |gpu: &Gpu| gpu.vfs.iter().any(|vf| vf.ready));
    let known = memory::proven_interface(root, now.address);
    if !is_sure(&now) {
        now.interface = known.unwrap_or(now.interface);
    } else if known.unwrap_or(before.interface) != now.interface && run.request.intent != Intent::Look {
        memory::note_proven_interface(root, now.address, now.interface);
    }
    now
}

/// `before` is the record as the run found it.
pub fn changes(subject: &Subject<'_>, before: Option<&Record>) -> Vec<Problem> {
    let (gpu, root) = (&subject.gpu, &subject.run.host.root);
    let Some(record) = subject.record.as_ref().filter(|_| gpu.vfs.iter().any(|vf| vf.ready)) else {
        return Vec::new();
    };
    let is_news = before.is_some_and(|old| old.applied.vfs && old.interface != gpu.interface);
    // The record now follows the host, so the rest of this boot has to be told otherwise.
    if is_news && subject.run.request.intent != Intent::Look {
        memory::note_interface_change(root, gpu.address);
    }
    let (moved, nova) = match gpu.interface {
        Interface::Vfio => ("from mdevs to vendor VFIO: its vGPUs are now VFs, with no UUID", "[pci]"),
        Interface::Mdev => ("from vendor VFIO to mdevs: its vGPUs are now mdevs, named by UUID", "[devices]"),
    };
    let notice = Problem::warning(
        Code::InterfaceChanged,
        format!("the driver has moved {} {moved}", gpu.address),
        format!(
            "change each guest's hostdev, and list the vGPUs under {nova} in nova.conf; or go back to the earlier kernel and driver"
        ),
    );
    let notice = (is_news || memory::has_interface_changed(root, gpu.address)).then_some(notice);
    let stranded = record.applied.vgpus.iter().flat_map(|vgpu| stranded_guests(subject, vgpu));
    notice.into_iter().chain(stranded).collect()
}

/// The guests that name a vGPU as the other interface would.
fn stranded_guests(subject: &Subject<'_>, vgpu: &Vgpu) -> Vec<Problem> {
    let (mdev, vf) = (DeviceRef::Mdev(vgpu.uuid), DeviceRef::Pci(vgpu.parent));
    let (old, new, hostdev) = match subject.gpu.interface {
        Interface::Vfio => (mdev, vf, "a PCI hostdev with managed='no'"),
        Interface::Mdev => (vf, mdev, "an mdev hostdev"),
    };
    let problem = |name: &String| {
        let message =
            format!("guest {name} cannot start on its vGPU: it names {old}, and the vGPU is now {new}");
        let remedy = format!("give it {hostdev} for {new}, or go back to the earlier kernel and driver");
        Problem::warning(Code::InterfaceChanged, message, remedy).about(Some(new), [name.clone()])
    };
    let guests = subject.usage.of_function(&[old], &Default::default()).guests;
    guests.iter().map(|guest| problem(&guest.name)).collect()
}
