//! The other programs on the host.

use vgpuctl_core::model::{GpuState, Problem, ProblemCode, UnknownClaims, VgpuInterface, listed};
use vgpuctl_host::{clients, definitions, find_process, libvirt, may_stop, owners, unit_of};

use crate::Verdict::{Failed, Warning};
use crate::{Finding, Patient};

pub fn blockers(patient: &Patient<'_>) -> Finding {
    if patient.with_sriov().next().is_none() {
        return Finding::skipped("no GPU needs sriov-manage");
    }
    let host = patient.host;
    let mut clients = clients::stoppable(host, None);
    clients.retain(|process| !may_stop(host, process, &patient.config.settings.host.stop_units));
    let evidence = clients.iter().map(|process| match unit_of(host, process) {
        Some(unit) => format!("{process}, of {unit}, has a GPU open"),
        None => format!("{process} has a GPU open"),
    });
    let next_step = "VFs and MIG mode cannot change meanwhile; stop it, or list its unit under `stop_units` in `[host]`";
    Finding::of(Warning, evidence, next_step).unwrap_or_else(|| {
        match patient.report.observed.usage.scan_incomplete {
            true => Finding::skipped("only root can see every process"),
            false => Finding::ok("nothing that vgpuctl may not stop has a GPU open"),
        }
    })
}

pub fn rivals(patient: &Patient<'_>) -> Finding {
    let root = &patient.host.root;
    let units =
        Some(listed(owners::unit_names(&owners::known(root)))).filter(|list| !list.is_empty());
    let is_ours = |parent| {
        patient
            .gpus()
            .any(|(found, gpu)| found.state != GpuState::Unmanaged && gpu.has_function(parent))
    };
    let automatic = definitions::read_all(root)
        .defined
        .into_iter()
        .filter(|own| own.auto && !own.aside && is_ours(own.parent));
    let automatic = automatic.map(|own| {
        format!(
            "udev starts the mdev {}, whose mdevctl definition is `auto`",
            own.uuid
        )
    });
    let suspects = owners::suspects(root)
        .into_iter()
        .map(|path| format!("{} seems to set GPUs up", path.display()));
    let races = units.is_some()
        && patient
            .report
            .gpus
            .iter()
            .any(|found| found.state != GpuState::Unmanaged);
    let evidence = units
        .map(|units| format!("enabled at boot: {units}"))
        .into_iter()
        .chain(automatic)
        .chain(suspects);
    let next_step = "`vgpuctl adopt` disables the units that it knows and `auto` definitions; take the rest out by hand";
    Finding::of(if races { Failed } else { Warning }, evidence, next_step)
        .unwrap_or_else(|| Finding::ok("nothing else sets GPUs up at boot"))
}

pub fn libvirt(patient: &Patient<'_>) -> Finding {
    let (host, daemons) = (patient.host, ["virtnodedevd", "libvirtd"]);
    // Through the process's own root, since it may be in a container.
    let its_root = daemons
        .iter()
        .find_map(|name| find_process(host, name))
        .map(|pid| format!("/proc/{pid}/root"));
    let its_root = its_root.filter(|root| host.kernel.exists(&format!("{root}/usr")));
    let is_installed = daemons
        .iter()
        .any(|name| host.programs.is_installed(&format!("/usr/sbin/{name}")));
    if its_root.is_none() && !is_installed
        || patient
            .gpus()
            .all(|(_, gpu)| gpu.interface == VgpuInterface::Vfio)
    {
        return Finding::skipped("there is no libvirt to be seen, or no GPU with mdevs");
    }
    let sees = |path: &str| {
        its_root.as_ref().map_or_else(
            || host.programs.is_installed(path),
            |root| host.kernel.exists(&format!("{root}{path}")),
        )
    };
    let Some(program) = ["/usr/bin/mdevctl", "/usr/sbin/mdevctl"]
        .into_iter()
        .find(|path| sees(path))
    else {
        let next_step = "install mdevctl where libvirt runs: without it libvirt can use an mdev, but neither define nor create one";
        return Finding::new(Warning, vec!["libvirt has no mdevctl".into()], next_step);
    };
    let definitions::MdevctlListing {
        defined,
        problems: unreadable,
        ..
    } = definitions::read_all(&host.root);
    let hidden = defined.iter().find(|own| {
        !own.aside && its_root.is_some() && !sees(&format!("/etc/mdevctl.d/{}", own.parent))
    });
    if hidden.is_some() {
        return Finding::ok(format!(
            "libvirt has {program} and an /etc/mdevctl.d of its own, so it sees only the mdevs that exist"
        ));
    }
    let corrupt = unreadable
        .into_iter()
        .filter(|problem| !problem.message.contains("Permission denied"))
        .map(|problem| problem.message);
    Finding::of(
        Failed,
        corrupt,
        "mend or delete it: one such file hides every definition from libvirt",
    )
    .unwrap_or_else(|| Finding::ok(format!("libvirt has {program}, and shares /etc/mdevctl.d")))
}

pub fn versions(patient: &Patient<'_>) -> Finding {
    if patient
        .with_sriov()
        .all(|gpu| gpu.interface != VgpuInterface::Vfio)
    {
        return Finding::skipped("no GPU has vendor VFIO");
    }
    let is_live_migratable =
        vgpuctl_nova::is_live_migratable(patient.host, patient.config.settings.nova.as_ref());
    let versions = libvirt::versions(patient.host);
    let next_step =
        "upgrade it; if only live migration needs that, taking `live_migratable` out does too";
    if let Some(finding) = Finding::of(Failed, versions.shortfalls(is_live_migratable), next_step) {
        return finding;
    }
    match (versions.libvirt, versions.qemu) {
        (None, _) => Finding::skipped("there is no libvirt to be seen"),
        (Some(_), None) if is_live_migratable => {
            Finding::skipped("QEMU's version is known only to root, and once libvirt has run")
        }
        (Some(libvirt), None) => Finding::ok(format!("libvirt {libvirt} is recent enough")),
        (Some(libvirt), Some(qemu)) => Finding::ok(format!(
            "libvirt {libvirt} and QEMU {qemu} are recent enough"
        )),
    }
}

pub fn guests(patient: &Patient<'_>) -> Finding {
    let is_of_guest = |problem: &&Problem| {
        problem
            .about
            .as_ref()
            .is_some_and(|about| !about.guests.is_empty())
    };
    let lacking: Vec<_> = patient
        .problems(&[
            ProblemCode::GuestDeviceMissing,
            ProblemCode::InterfaceChanged,
        ])
        .filter(is_of_guest)
        .collect();
    let usage = &patient.report.observed.usage;
    match (lacking.first(), usage.claims.unknown.first()) {
        (Some(first), _) => Finding::new(
            Failed,
            lacking
                .iter()
                .map(|problem| problem.message.clone())
                .collect(),
            &first.remedy,
        ),
        (None, Some(missing @ UnknownClaims::Missing { .. })) => {
            Finding::new(Warning, vec![missing.to_string()], &missing.remedy())
        }
        (None, Some(unreadable)) => Finding::skipped(&unreadable.to_string()),
        (None, None) => Finding::ok("every vGPU that a domain names exists"),
    }
}
