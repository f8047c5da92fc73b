//! Mixed sizes on the 550 branch, which gives a vGPU its slot only when the guest starts.

use std::collections::BTreeSet;

use vgpuctl_core::model::DeviceRef;
use vgpuctl_host::{Kernel, definitions};
use vgpuctl_sim::{DriverBranch, DriverInterface};

use crate::properties::for_seeds;
use crate::{Rig, asking, codes, first};

/// It fills an A40, and both large ones have only the slots 0 and 32.
const TIGHT: &str = "vgpus = { A40-16Q = 2, A40-4Q = 1, A40-6Q = 1 }";

fn a40(flavour: DriverInterface) -> Rig {
    Rig::new(&["a40"], flavour, DriverBranch::R550)
}

impl Rig {
    fn try_guest(&self, device: DeviceRef) -> bool {
        self.edit(|state| state.start_guest(&self.host.root, &device.to_string(), &[device]))
            .is_ok()
    }

    fn params(&self) -> Vec<String> {
        self.sim.view(|state| {
            state.gpus[&first()]
                .vgpus
                .iter()
                .map(|vgpu| vgpu.params.clone())
                .collect()
        })
    }

    fn defined_params(&self) -> Vec<String> {
        let defined = definitions::read_all(&self.host.root).defined;
        defined.iter().map(|own| own.params.to_string()).collect()
    }

    fn clear_params(&self, device: DeviceRef) {
        let dir = match device {
            DeviceRef::Mdev(uuid) => format!("/sys/bus/mdev/devices/{uuid}"),
            DeviceRef::Pci(vf) => format!("/sys/bus/pci/devices/{vf}"),
        };
        self.sim
            .write(&format!("{dir}/nvidia/vgpu_params"), " \n")
            .unwrap();
    }

    fn device_of_type(&self, kind: &str) -> DeviceRef {
        self.devices(first())[self
            .types(first())
            .iter()
            .position(|own| own == kind)
            .unwrap()]
    }
}

#[test]
fn every_guest_starts_in_whatever_order_and_after_a_reboot() {
    for_seeds(12, |rng| {
        let rig = a40(rng
            .choice([DriverInterface::Mdev, DriverInterface::Vfio])
            .unwrap());
        let config = asking(&format!("{TIGHT}\nparams.enable_uvm = 1"));
        rig.converge(&config);
        for _boot in 0..2 {
            let mut devices = rig.devices(first());
            rng.shuffle(&mut devices);
            assert!(
                devices.iter().all(|device| rig.try_guest(*device)),
                "{:?}",
                rig.params()
            );
            assert!(
                rig.params()
                    .iter()
                    .all(|params| params.contains("enable_uvm=1"))
            );
            rig.leaves_alone(&config);
            rig.reboot();
            rig.apply("");
        }
    });
}

#[test]
fn without_its_pin_a_small_guest_keeps_a_large_one_from_starting() {
    let rig = a40(DriverInterface::Mdev);
    rig.converge(&asking(TIGHT));
    let small = rig.device_of_type("nvidia-560");
    rig.clear_params(small);
    assert!(rig.try_guest(small));
    let others = rig
        .devices(first())
        .into_iter()
        .filter(|device| *device != small);
    assert_eq!(others.filter(|device| !rig.try_guest(*device)).count(), 1);
}

#[test]
fn vgpus_that_have_no_pin_get_one_around_a_running_guest_and_none_is_removed() {
    for flavour in [DriverInterface::Mdev, DriverInterface::Vfio] {
        let rig = a40(flavour);
        let config = asking("vgpus = { A40-24Q = 1, A40-12Q = 2 }");
        rig.converge(&config);
        let devices = rig.devices(first());
        devices.iter().for_each(|device| rig.clear_params(*device));
        // It takes slot 0, which was planned for the large one.
        let running = rig.device_of_type("nvidia-563");
        assert!(rig.try_guest(running));
        assert_eq!(rig.removals(&config), 0);
        assert!(
            devices
                .iter()
                .rev()
                .all(|device| *device == running || rig.try_guest(*device))
        );

        rig.stop_guest(&running.to_string());
        assert_eq!(rig.removals(&config), 0);
        assert!(
            rig.params()
                .iter()
                .all(|params| params.starts_with("vgpu-placement-id="))
        );
        assert!(rig.try_guest(running));
    }
}

#[test]
fn a_later_driver_gets_no_pin() {
    let rig = a40(DriverInterface::Mdev);
    rig.converge(&asking(TIGHT));
    assert!(
        rig.defined_params()
            .iter()
            .all(|params| params.starts_with("vgpu-placement-id="))
    );
    rig.edit(|state| state.branch = DriverBranch::R570);
    rig.reboot();
    rig.apply("");
    assert_eq!(rig.params(), [""; 4]);
    assert_eq!(rig.defined_params(), [""; 4]);
}

#[test]
fn a_pin_in_a_definition_does_not_enter_the_layout() {
    let rig = a40(DriverInterface::Mdev);
    rig.converge(&asking(TIGHT));
    rig.unmanage("", false);
    rig.reboot();
    rig.converge(&asking(TIGHT));
    assert!(
        rig.record()
            .applied
            .vgpus
            .iter()
            .all(|vgpu| vgpu.params.is_empty())
    );
}

#[test]
fn a_vgpu_that_is_not_running_gets_a_new_pin_if_a_guest_has_taken_its_slot() {
    let config = asking("vgpus = { A40-24Q = 1, A40-12Q = 1, A40-4Q = 2 }");
    for flavour in [DriverInterface::Mdev, DriverInterface::Vfio] {
        for (is_claimed, goal) in [(true, &*config), (false, &*config), (true, "")] {
            let rig = a40(flavour);
            rig.converge(&config);
            if is_claimed {
                rig.define_guest("big", rig.device_of_type("nvidia-565"));
            }
            let small = rig.device_of_type("nvidia-560");
            rig.clear_params(small);
            assert!(rig.try_guest(small));
            assert_eq!(rig.removals(goal), 0);
            assert!(
                rig.devices(first())
                    .into_iter()
                    .all(|device| device == small || rig.try_guest(device))
            );
            if flavour == DriverInterface::Mdev {
                assert_eq!(
                    BTreeSet::from_iter(rig.defined_params()),
                    BTreeSet::from_iter(rig.params())
                );
            }
        }
    }
}

#[test]
fn pins_stay_as_they_are_when_a_vgpu_is_added_that_fits_beside_them() {
    let rig = a40(DriverInterface::Mdev);
    rig.converge(&asking("vgpus = { A40-12Q = 1, A40-4Q = 2 }"));
    let before = rig.params();
    assert_eq!(
        rig.removals(&asking("vgpus = { A40-12Q = 2, A40-4Q = 2 }")),
        0
    );
    assert_eq!(rig.params()[..3], before);
}

#[test]
fn a_slot_that_the_config_names_is_kept() {
    let rig = a40(DriverInterface::Mdev);
    let large = "{ mdev_type = 'A40-24Q', index = 0, params = { vgpu-placement-id = 24 } }";
    rig.converge(&asking(&format!(
        "virtual_functions = [{large}, {{ mdev_type = 'A40-12Q', index = 1 }}]"
    )));
    assert!(rig.params().contains(&"vgpu-placement-id=24".to_owned()));
    assert!(
        rig.devices(first())
            .into_iter()
            .rev()
            .all(|device| rig.try_guest(device))
    );
}

#[test]
fn slots_that_the_config_names_and_that_overlap_are_refused() {
    let rig = a40(DriverInterface::Mdev);
    let config = asking("vgpus = { A40-24Q = 1, A40-12Q = 1 }\nparams.vgpu-placement-id = 24");
    rig.refuses(&config, &["does-not-fit"]);
}

#[test]
fn mixed_sizes_are_refused_if_the_driver_lists_no_slots_to_pin_them_to() {
    let rig = a40(DriverInterface::Mdev);
    rig.alter_card(|card| card.types.iter_mut().for_each(|kind| kind.slots.clear()));
    assert_eq!(codes(&rig.apply(&asking(TIGHT))), ["does-not-fit"]);
}
