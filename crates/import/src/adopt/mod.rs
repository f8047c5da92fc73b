//! Takes a host over from whatever set its GPUs up, and hands it back.
//!
//! No unit is stopped, for some disable the VFs when they stop. They are only kept from starting at the next
//! boot, and only once vgpuctl is able to take their place there.

mod handback;
mod on_demand;
mod takeover;

use std::path::Path;

use serde::{Deserialize, Serialize};
use uuid::Uuid;
use vgpuctl_agent::reconcile::load_checked;
use vgpuctl_core::model::{Layout, PciAddress, Problem, ProblemCode};
use vgpuctl_core::paths;
use vgpuctl_host::Host;
use vgpuctl_host::owners::UnitSymlink;

pub use handback::hand_back;
pub use on_demand::NovaOptions;
pub use takeover::Takeover;

const CONFIG_DIR: &str = "/etc/vgpuctl";

/// How the host was, as far as adopting it changed that.
#[derive(Default, Serialize, Deserialize)]
struct Adoption {
    links: Vec<UnitSymlink>,
    /// What it wrote in the config's directory.
    files: Vec<String>,
    gpus: Vec<Former>,
}

impl Adoption {
    /// Handing back makes the links as root, so one that leads out of systemd's directory is not believed.
    fn load(host: &Host) -> Result<Option<Self>, Problem> {
        let is_name = |text: &String| {
            Path::new(text)
                .file_name()
                .is_some_and(|name| *name == **text)
        };
        load_checked(
            &host.root,
            paths::ADOPTION,
            |adoption: &Self| match adoption
                .links
                .iter()
                .all(|link| is_name(&link.dir) && is_name(&link.unit))
            {
                true => Ok(()),
                false => Err("it has a link outside systemd's directory"),
            },
        )
    }
}

/// A GPU as its earlier owners had it.
#[derive(Clone, Serialize, Deserialize)]
struct Former {
    pci_address: PciAddress,
    layout: Layout,
    mdevctl: Vec<Saved>,
}

/// An mdevctl definition, byte for byte.
#[derive(Clone, Serialize, Deserialize)]
struct Saved {
    parent: PciAddress,
    uuid: Uuid,
    text: String,
}

/// The next boot reads the links anew in any case.
fn reload_systemd(host: &Host, links: &[UnitSymlink]) -> Option<Problem> {
    let said = links
        .first()
        .and_then(|_| vgpuctl_host::systemctl(host, &["daemon-reload"]).err())?;
    Some(Problem::warning(
        ProblemCode::UnitFailed,
        format!("systemd did not reload: {said}"),
        "run `systemctl daemon-reload`",
    ))
}
