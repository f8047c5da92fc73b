//! Stored state that is damaged, old or cannot be written, each story written out.

use std::fs;
use std::sync::Arc;
use std::time::Duration;

use vgpuctl_agent::pool::{SharedPoolState, partitions, requests, shares};
use vgpuctl_agent::reconcile::set_cordoned;
use vgpuctl_core::model::{
    EndReason, ObjectName, Problem, ProblemCode, RequestState, ShareIsolation, SharePriority,
};
use vgpuctl_host::files;
use vgpuctl_sim::{DriverBranch, DriverInterface};

use super::holds::order;
use super::{Lab, user};
use crate::soak::damage::{Contents, Damage, stored_files};
use crate::{Rig, first};

#[derive(Clone, Copy, Debug)]
enum Afterwards {
    Running,
    Restart,
    Reboot,
}

impl Lab {
    pub(super) fn share(
        &mut self,
        by: u32,
        name: &str,
        lease: Option<u64>,
    ) -> Result<(), Vec<Problem>> {
        let order = shares::ShareSpec {
            name: name.parse().unwrap(),
            pool: None,
            gpu: None,
            percent: Some(10),
            memory_mib: 1024,
            priority: SharePriority::Low,
            policy: None,
            lease: lease.map(Duration::from_secs),
            isolation: ShareIsolation::Preferred,
        };
        self.at_desk(|book, sight, now, _| shares::create(book, sight, now, &user(by), &order))?;
        self.pass(0);
        Ok(())
    }

    pub(super) fn start_container(&self, share: &str) -> Result<(), Problem> {
        let device = format!("vgpuctl.io/share={share}");
        let name = format!("{share}.{}", self.chronicle.log.len());
        self.rig
            .edit(|state| state.start_container(&self.rig.host.root, &name, &device, None, false))
    }

    fn release(&mut self, by: u32, id: u64) {
        self.at_desk(|book, sight, now, _| requests::release(book, sight, now, &user(by), id))
            .unwrap();
        self.pass(0);
    }

    /// Starts a daemon that knows nothing of the last one's book.
    pub(super) fn boot_afresh(&mut self) {
        self.desk = Arc::new(SharedPoolState::new(self.rig.host.clone()));
        let booted = self.boot(None);
        self.expect(booted);
    }

    /// Gives who has which devices, and who waits.
    fn holdings(&self) -> String {
        let book = self.snapshot().state;
        let partitions = book.partitions.values().map(|own| {
            let devices: Vec<_> = own
                .devices
                .iter()
                .map(|device| (device.uuid, device.parent, &device.fault))
                .collect();
            format!(
                "{} {} {:?} {devices:?}\n",
                own.name, own.owner.id, own.operation
            )
        });
        let requests = book
            .requests
            .values()
            .map(|own| format!("{} {:?} {:?}\n", own.id, own.phase, own.started));
        partitions.chain(requests).collect()
    }

    /// Damages each stored file in each way, and checks each time that nothing comes of it.
    fn survive_all_damage(&mut self, older: &Contents, resume: impl Fn(&Self)) {
        let root = self.rig.host.root.clone();
        let expected = (
            self.holdings(),
            self.rig.identities(),
            self.commands().len(),
        );
        let stored = stored_files(&root);
        assert!(
            stored
                .keys()
                .any(|path| path.ends_with("var/lib/vgpuctl/pools.db"))
                && stored.len() > 15
        );
        for afterwards in [Afterwards::Running, Afterwards::Restart, Afterwards::Reboot] {
            // A reboot empties `/run` anyway.
            let is_meant = |path: &&std::path::PathBuf| {
                !matches!(afterwards, Afterwards::Reboot) || !path.starts_with(root.path("/run"))
            };
            for path in stored.keys().filter(is_meant) {
                for damage in Damage::all_for(fs::read(path).unwrap_or_default().len()) {
                    let story = format!("{damage:?} {path:?} {afterwards:?}");
                    self.chronicle.log.push(story.clone());
                    damage.inflict(path, older);
                    let verdict = match afterwards {
                        Afterwards::Running => self.notice(),
                        Afterwards::Restart => self.start(),
                        Afterwards::Reboot => self.boot(None).inspect(|()| resume(self)),
                    };
                    let verdict = verdict.and_then(|()| self.check_mended());
                    self.expect(verdict);
                    assert_eq!(
                        (
                            self.holdings(),
                            self.rig.identities(),
                            self.commands().len()
                        ),
                        expected,
                        "{story}"
                    );
                }
            }
        }
    }
}

fn l40s(flavour: DriverInterface) -> Lab {
    Lab::ready(
        Rig::new(&["l40s"], flavour, DriverBranch::R580),
        "grace = 0",
    )
}

fn no_file_costs_a_hold(flavour: DriverInterface) {
    let mut lab = l40s(flavour);
    let earlier = lab.ask(0, order("L40S-24Q", 101, 60));
    lab.give_to_guest("earlier", lab.device(earlier));
    set_cordoned(
        &lab.rig.host,
        "0000:17:01.0".parse().unwrap(),
        true,
        &|_| {},
    )
    .unwrap();
    lab.pass(0);
    let older = stored_files(&lab.rig.host.root);
    // The first hold ends, and its VF goes to another tenant.
    lab.pass(100);
    let hold = lab.ask(1, order("L40S-24Q", 101, 10_000_000));
    let device = lab.device(hold);
    lab.give_to_guest("tenant", device);
    lab.ask(2, order("L40S-24Q", 101, 10_000_000));
    let last = lab.ask(0, order("L40S-24Q", 101, 60));
    assert_eq!(
        [earlier, hold, last].map(|id| lab.state(id).0),
        [
            RequestState::Ended,
            RequestState::Holding,
            RequestState::Queued
        ]
    );

    lab.survive_all_damage(&older, |lab| lab.rig.start_guest("tenant", device));
    assert_eq!(lab.ask(0, order("L40S-24Q", 101, 60)), last + 1);
    assert_eq!(
        vgpuctl_agent::reconcile::cordoned(&lab.rig.host)
            .unwrap()
            .len(),
        1
    );
}

#[test]
fn no_stored_file_costs_a_hold_on_mdevs() {
    no_file_costs_a_hold(DriverInterface::Mdev);
}

#[test]
fn no_stored_file_costs_a_hold_under_vendor_vfio() {
    no_file_costs_a_hold(DriverInterface::Vfio);
}

#[test]
fn no_stored_file_costs_a_share() {
    let mut lab = Lab::ready(
        Rig::new(&["a30", "t4"], DriverInterface::Compute, DriverBranch::R580),
        "max_inst = 1",
    );
    lab.share(0, "gone", None).unwrap();
    let older = stored_files(&lab.rig.host.root);
    let gone: ObjectName = "gone".parse().unwrap();
    lab.at_desk(|book, sight, _, usage| {
        partitions::remove(book, sight, usage, &user(0), &gone, false)
    })
    .unwrap();
    lab.pass(0);
    let start_both = |lab: &Lab| {
        ["mig", "mps"]
            .into_iter()
            .for_each(|name| lab.start_container(name).unwrap())
    };
    lab.share(1, "mig", None).unwrap();
    lab.share(2, "mps", None).unwrap();
    start_both(&lab);
    lab.survive_all_damage(&older, start_both);
}

#[test]
fn a_whole_older_state_stops_no_other_tenant_s_guest() {
    let mut lab = l40s(DriverInterface::Vfio);
    let earlier = lab.ask(0, order("L40S-24Q", 101, 600));
    let vf = lab.device(earlier);
    lab.give_to_guest("earlier", vf);
    lab.pass(0);
    let older = stored_files(&lab.rig.host.root);
    lab.release(0, earlier);
    let later = lab.ask(1, order("L40S-24Q", 101, 100_000));
    assert_eq!(lab.device(later), vf);
    lab.give_to_guest("tenant", vf);
    lab.pass(0);

    let commands = lab.commands().len();
    fs::remove_dir_all(lab.rig.host.root.path("/var/lib/vgpuctl")).unwrap();
    for (path, bytes) in &older {
        files::replace(path, bytes).unwrap();
    }
    lab.boot_afresh();
    lab.rig.start_guest("tenant", vf);
    assert_eq!(lab.state(earlier).0, RequestState::Holding);
    lab.pass(1000);
    assert_eq!(
        (lab.state(earlier), lab.commands().len()),
        ((RequestState::Ended, Some(EndReason::Expired)), commands)
    );
    let kept = lab
        .snapshot()
        .state
        .partitions
        .values()
        .next()
        .cloned()
        .unwrap();
    assert!(
        kept.is_recovered() && kept.devices[0].device_ref() == vf,
        "{kept:?}"
    );
}

#[test]
fn a_hold_s_own_guest_is_still_stopped_after_a_reboot() {
    let mut lab = l40s(DriverInterface::Vfio);
    let hold = lab.ask(0, order("L40S-24Q", 101, 600));
    lab.give_to_guest("tenant", lab.device(hold));
    lab.pass(0);
    lab.boot_afresh();
    lab.pass(1000);
    assert_eq!(
        (lab.commands(), lab.rig.devices(first())),
        (vec!["/notify", "/stop"], vec![])
    );
}

#[test]
fn files_that_have_been_copied_into_place_give_no_id_twice() {
    let mut lab = l40s(DriverInterface::Mdev);
    let hold = lab.ask(0, order("L40S-24Q", 101, 100_000));
    // The copies then look as they do after `cp` from a backup of some age.
    for name in ["pools.db", "vgpuctl.db"] {
        let database =
            rusqlite::Connection::open(lab.rig.host.root.path("/var/lib/vgpuctl").join(name))
                .unwrap();
        let age = "UPDATE pools SET entry = json_set(entry, '$.written', 1000) WHERE kind = 'seal'";
        assert_eq!(database.execute(age, []), Ok(1));
    }
    lab.boot_afresh();
    assert_eq!(lab.state(hold).0, RequestState::Holding);
    assert!(lab.ask(1, order("L40S-24Q", 101, 60)) > 100_000);
}

#[test]
fn a_pooled_gpu_whose_record_and_layout_have_no_whole_copy_keeps_its_share() {
    let mut lab = Lab::ready(
        Rig::new(&["a30"], DriverInterface::Compute, DriverBranch::R580),
        "",
    );
    lab.share(0, "train", None).unwrap();
    lab.rig.lose_copies();
    for dir in ["gpus", "pools"] {
        lab.rig
            .put(&format!("/var/lib/vgpuctl/{dir}/{}.json", first()), "");
    }
    let started = lab.start();
    lab.expect(started);
    lab.pass(700);
    lab.start_container("train").unwrap();
}

#[test]
fn on_a_disk_that_takes_nothing_shares_come_back_and_nothing_new_is_granted() {
    let mut lab = Lab::ready(
        Rig::new(&["a30"], DriverInterface::Compute, DriverBranch::R580),
        "",
    );
    lab.share(0, "train", None).unwrap();
    lab.share(0, "brief", Some(3)).unwrap();
    lab.rig.sim.reboot().unwrap();
    vgpuctl_host::Kernel::pause(&lab.rig.sim, Duration::from_secs(1000));
    // SQLite can read a database whose journal it cannot create.
    let state = lab.rig.host.root.path("/var/lib/vgpuctl");
    let journals = ["pools.db-journal", "vgpuctl.db-journal"].map(|name| state.join(name));
    journals
        .iter()
        .for_each(|path| std::os::unix::fs::symlink("/nowhere/a", path).unwrap());
    let layout_in_the_way = lab.rig.put(
        &format!("/var/lib/vgpuctl/pools/.{}.json.new/a", first()),
        "",
    );
    let started = lab.start();
    lab.expect(started);
    lab.pass(20);
    lab.start_container("train").unwrap();
    assert_eq!(
        lab.share(1, "new", None).unwrap_err()[0].code,
        ProblemCode::DatabaseFailed
    );
    assert_eq!(lab.snapshot().store_problems.len(), 2);

    journals
        .iter()
        .for_each(|path| fs::remove_file(path).unwrap());
    fs::remove_dir_all(layout_in_the_way.parent().unwrap()).unwrap();
    lab.pass(400);
    let mended = lab.check_mended();
    lab.expect(mended);
    assert_eq!(
        Vec::from_iter(
            lab.snapshot()
                .state
                .partitions
                .keys()
                .map(ObjectName::to_string)
        ),
        ["train"]
    );
}

#[test]
fn a_history_that_is_newer_than_the_book_beside_it_casts_no_doubt() {
    let mut lab = l40s(DriverInterface::Mdev);
    let hold = lab.ask(0, order("L40S-24Q", 101, 100_000));
    let state = lab.rig.host.root.path("/var/lib/vgpuctl");
    let age = "UPDATE pools SET entry = json_set(entry, '$.written', 1000) WHERE kind = 'seal'";
    assert_eq!(
        rusqlite::Connection::open(state.join("vgpuctl.db"))
            .unwrap()
            .execute(age, []),
        Ok(1)
    );
    fs::remove_file(state.join("pools.db")).unwrap();
    lab.boot_afresh();
    assert_eq!(lab.ask(1, order("L40S-24Q", 101, 60)), hold + 1);
}
