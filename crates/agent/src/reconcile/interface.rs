//! A driver or kernel update can move a GPU between mdevs and vendor VFIO. Its vGPUs come back, but
//! guests name them differently.

use vgpuctl_core::model::{DeviceRef, Gpu, GpuRecord, Problem, ProblemCode, Vgpu, VgpuInterface};

use super::gpu_run::GpuRun;
use super::{HostRun, RunMode, boot_notes};

/// Without VFs the interface is a guess. Once VFs have proved it wrong it is not made again in this boot, or a
/// layout that suits only the guess would be begun and undone for ever.
pub fn correct_guess(run: &HostRun<'_>, before: &Gpu, mut now: Gpu) -> Gpu {
    let (root, is_sure) = (&run.host.root, |gpu: &Gpu| {
        gpu.vfs.iter().any(|vf| vf.ready)
    });
    let known = boot_notes::proven_interface(root, now.address);
    if !is_sure(&now) {
        now.interface = known.unwrap_or(now.interface);
    } else if known.unwrap_or(before.interface) != now.interface
        && run.request.intent != RunMode::Look
    {
        boot_notes::note_proven_interface(root, now.address, now.interface);
    }
    now
}

/// `before` is the record as the run found it.
pub fn changes(subject: &GpuRun<'_>, before: Option<&GpuRecord>) -> Vec<Problem> {
    let (gpu, root) = (&subject.gpu, &subject.run.host.root);
    let Some(record) = subject
        .record
        .as_ref()
        .filter(|_| gpu.vfs.iter().any(|vf| vf.ready))
    else {
        return Vec::new();
    };
    let is_news = before.is_some_and(|old| old.applied.vfs && old.interface != gpu.interface);
    // The record now follows the host, so the rest of this boot has to be told otherwise.
    if is_news && subject.run.request.intent != RunMode::Look {
        boot_notes::note_interface_change(root, gpu.address);
    }
    let (moved, nova) = match gpu.interface {
        VgpuInterface::Vfio => (
            "from mdevs to vendor VFIO: its vGPUs are now VFs, with no UUID",
            "[pci]",
        ),
        VgpuInterface::Mdev => (
            "from vendor VFIO to mdevs: its vGPUs are now mdevs, named by UUID",
            "[devices]",
        ),
    };
    let notice = Problem::warning(
        ProblemCode::InterfaceChanged,
        format!("the driver has moved {} {moved}", gpu.address),
        format!(
            "change each guest's hostdev, and list the vGPUs under {nova} in nova.conf; or go back to the earlier kernel and driver"
        ),
    );
    let notice =
        (is_news || boot_notes::has_interface_changed(root, gpu.address)).then_some(notice);
    let stranded = record
        .applied
        .vgpus
        .iter()
        .flat_map(|vgpu| stranded_guests(subject, vgpu));
    notice.into_iter().chain(stranded).collect()
}

/// The guests that name a vGPU as the other interface would.
fn stranded_guests(subject: &GpuRun<'_>, vgpu: &Vgpu) -> Vec<Problem> {
    let (mdev, vf) = (DeviceRef::Mdev(vgpu.uuid), DeviceRef::Pci(vgpu.parent));
    let (old, new, hostdev) = match subject.gpu.interface {
        VgpuInterface::Vfio => (mdev, vf, "a PCI hostdev with managed='no'"),
        VgpuInterface::Mdev => (vf, mdev, "an mdev hostdev"),
    };
    let problem = |name: &String| {
        let message = format!(
            "guest {name} cannot start on its vGPU: it names {old}, and the vGPU is now {new}"
        );
        let remedy =
            format!("give it {hostdev} for {new}, or go back to the earlier kernel and driver");
        Problem::warning(ProblemCode::InterfaceChanged, message, remedy)
            .about(Some(new), [name.clone()])
    };
    let guests = subject
        .usage
        .of_function(&[old], &Default::default())
        .guests;
    guests.iter().map(|guest| problem(&guest.name)).collect()
}
