//! The targets whose input is one file of the operator's, or of another program's.

use std::sync::LazyLock;

use clap::Parser;
use vgpuctl::cli::rehearsal::Verb;
use vgpuctl_agent::reconcile::RunReport;
use vgpuctl_core::config::{Config, NovaRelease, NovaSettings};
use vgpuctl_core::model::{Gpu, Problem};
use vgpuctl_core::plan::certain_ties;
use vgpuctl_host::definitions;
use vgpuctl_import::{Draft, Tool, from_ansible, from_host, from_nvidia_tool, import_yaml};
use vgpuctl_mdevctl::Mdevctl;
use vgpuctl_nova::{LayoutSource, NovaConfSources, OfferedVgpus};
use vgpuctl_sim::{DriverBranch, DriverInterface, SimState};

use crate::lab::{CONFIG, Lab, Scratch, Site, is_clean, show_problems};
use crate::{has, must};

/// A config that is applied without an error leaves nothing to do.
pub fn config(input: &[u8]) -> bool {
    let config = Config::from_text(input);
    show_problems(config.all_problems().cloned().chain(certain_ties(&config)));
    if config.all_problems().next().is_some() {
        // The host would only be kept as it is, which one input in sixteen is enough to show.
        if input.len().is_multiple_of(16) && !config.definitions.is_empty() {
            let lab = Lab::at(Site::NoVfs);
            lab.put(CONFIG, input);
            lab.show(Verb::ValidateOffline);
            lab.apply();
        }
        return false;
    }
    if config.definitions.is_empty() {
        return true;
    }
    let site = [
        ("65:00", Site::Reference),
        ("A100", Site::Mig),
        ("17:00", Site::Vfio),
    ]
    .into_iter()
    .find_map(|(word, site)| has(input, word).then_some(site));
    let lab = Lab::at(site.unwrap_or(Site::NoVfs));
    // With the guest, most changes are blocked. Without it they are made.
    if !input.len().is_multiple_of(4) {
        must(must(lab.sim.change(|state| {
            state.delete_guest(&lab.host.root, "render-1")
        })));
    }
    lab.put(CONFIG, input);
    lab.show(if config.settings.nova.is_some() {
        Verb::NovaFlavors
    } else {
        Verb::Validate
    });
    if is_clean(&lab.apply()) {
        let plan = lab.show(Verb::Plan);
        assert!(plan["changed"] == false, "{plan}");
    }
    true
}

/// What an import prints is a config without a mistake.
pub(super) fn check_draft(draft: &Draft) {
    show_problems(draft.problems.iter().cloned());
    let (text, config) = (draft.text(), Config::from_text(draft.text()));
    let problems: Vec<Problem> = config
        .all_problems()
        .cloned()
        .chain(certain_ties(&config))
        .collect();
    assert!(
        problems.is_empty() && config.definitions.is_empty() == draft.is_empty(),
        "{text}\n{problems:#?}"
    );
}

pub fn imports(input: &[u8]) -> bool {
    static GPUS: LazyLock<Vec<Gpu>> = LazyLock::new(|| {
        [Site::Reference, Site::Whole]
            .into_iter()
            .flat_map(|site| must(vgpuctl_host::discover(&Lab::at(site).host)))
            .collect()
    });
    let scratch = Scratch::new();
    let path = scratch.put("input.yaml", input);
    let of_tool = |tool, name| {
        import_yaml(&path, |input| {
            from_nvidia_tool(tool, input, name, &scratch.0, &GPUS)
        })
    };
    let drafts = [
        import_yaml(&path, from_ansible),
        of_tool(Tool::MigParted, None),
        of_tool(Tool::MigParted, Some("custom")),
        of_tool(Tool::VgpuDeviceManager, None),
    ];
    for draft in &drafts {
        draft
            .as_ref()
            .map_or_else(|problem| _ = show_problems([problem.clone()]), check_draft);
    }
    drafts.iter().flatten().any(|draft| !draft.is_empty())
}

/// A vGPU that a domain, a save image or a Proxmox VM names outlasts a config that asks for none.
pub fn domain_xml(input: &[u8]) -> bool {
    let path = if has(input, "LibvirtQemud") {
        "/var/lib/libvirt/qemu/save/input.save"
    } else if has(input, "hostpci") {
        "/etc/pve/qemu-server/100.conf"
    } else {
        "/etc/libvirt/qemu/input.xml"
    };
    let scratch = Scratch::new();
    scratch.put(path, input);
    let usage = vgpuctl_agent::reconcile::claims(
        &vgpuctl_host::Host::linux(scratch.0.dir()),
        &Config::default(),
    );
    assert!(usage.claims.unknown.len() <= 1);
    let is_read = usage.claims.unknown.is_empty();
    // To the rest of the program, one file that cannot be read is much like another.
    if usage.claims.all().is_empty() && (is_read || !input.len().is_multiple_of(64)) {
        return is_read;
    }
    let lab = Lab::at(if has(input, "mdev") {
        Site::NoVfs
    } else {
        Site::Vfio
    });
    lab.put(path, input);
    lab.put(
        CONFIG,
        "[[vgpu_definitions]]\nmatch.model = '*'\nvgpus = {}",
    );
    must(must(lab.sim.change(|state| {
        state.delete_guest(&lab.host.root, "render-1")
    })));
    let mut claimed = lab.devices();
    claimed.retain(|device| !is_read || usage.is_named(*device));
    if !claimed.is_empty() {
        lab.show(Verb::Status);
        lab.apply();
        assert!(claimed.iter().all(|device| lab.devices().contains(device)));
    }
    is_read
}

/// Both readers get it. What the stand-in for mdevctl writes, it reads back the same.
pub fn mdevctl_definitions(input: &[u8]) -> bool {
    const UUID: &str = "11111111-1111-4111-8111-111111111111";
    let is_json = serde_json::from_slice::<serde::de::IgnoredAny>(input).is_ok();
    let (site, parent) = if has(input, "nvidia-11") {
        (Site::Vfio, "0000:17:01.4")
    } else {
        (Site::NoVfs, "0000:3b:00.0")
    };
    let lab = Lab::at(site);
    let path = lab.put(&format!("{}/{parent}/{UUID}", definitions::DIR), input);
    let problems = definitions::read_all(&lab.host.root).problems;
    let is_read = problems.is_empty();
    show_problems(problems);

    let stand_in = |words: &[&str]| {
        vgpuctl_mdevctl::rehearse(
            &lab.host,
            Mdevctl::parse_from([&["mdevctl"], words].concat()),
        )
    };
    let listing =
        || stand_in(&["list", "--defined", "--dumpjson", "-u", UUID]).filter(|text| text != "[]");
    let listed = listing();
    assert!(is_json || !is_read && listed.is_none());
    if let Some(listed) = listed {
        assert!(
            stand_in(&["list", "--defined", "--verbose"]).is_some_and(|text| text.contains(UUID))
        );
        let other = lab.put("/given.json", input).display().to_string();
        assert!(stand_in(&["modify", "-u", UUID, "-p", parent, "--jsonfile", &other]).is_some());
        assert_eq!(listing(), Some(listed));
        if has(input, "auto") {
            stand_in(&["start", "-u", UUID]);
        }
        must(std::fs::write(path, input));
    }
    if is_read {
        // Only on a GPU without a record do the definitions count as its layout.
        must(std::fs::remove_dir_all(
            lab.host.root.path("/var/lib/vgpuctl/gpus"),
        ));
        check_draft(&from_host(&lab.host, lab.look().gpus.iter()));
        lab.apply();
    }
    is_read
}

/// A `nova.conf`, or a `clouds.yaml`. No message may have the password that another of Nova's files holds.
pub fn nova_conf(input: &[u8]) -> bool {
    const SECRET: &str = "c0rrect-h0rse";
    static SITES: LazyLock<[(RunReport, Vec<OfferedVgpus>); 2]> = LazyLock::new(|| {
        [Site::Reference, Site::Vfio].map(|site| {
            let report = Lab::at(site).look();
            let offers =
                vgpuctl_nova::offers(&report, LayoutSource::Applied, &NovaSettings::default()).0;
            (report, offers)
        })
    });
    let lab = Lab::of(SimState::new(DriverInterface::Mdev, DriverBranch::R580));
    let path = lab.put("/input", input);
    if has(input, "clouds") {
        return vgpuctl_nova::rehearse_logins(&path)
            .map_err(|problem| show_problems([problem]))
            .is_ok();
    }
    let secrets =
        format!("[DEFAULT]\ntransport_url = {SECRET}\n[placement]\npassword = {SECRET}\n");
    let paths = vec![lab.put("/secrets.conf", secrets), path];
    let (report, offers) = &SITES[usize::from(has(input, "pci"))];
    let mut is_read = false;
    for release in [None, Some(NovaRelease::OLDEST)] {
        let mut settings = NovaSettings::default();
        settings.release = release;
        let sources = NovaConfSources::named(paths.clone(), Vec::new());
        let (files, mut problems) =
            vgpuctl_nova::compare_conf(&lab.host, report, offers, &sources, &settings);
        is_read |= !files.is_empty();
        let in_use = vgpuctl_nova::classes_in_use(paths.clone(), release, report);
        problems.extend(in_use.map_or_else(|problem| vec![problem], |(_, problems)| problems));
        let shown = show_problems(problems);
        assert!(!shown.contains(SECRET) || has(input, SECRET), "{shown}");
    }
    is_read
}
