//! Tests of mixed sizes on the 550 branch, which gives a vGPU its slot only when the guest starts.

use std::collections::BTreeSet;

use vgpuctl_core::model::DeviceRef;
use vgpuctl_host::{KernelAccess, definitions};
use vgpuctl_sim::{DriverBranch, SimDriverInterface};

use crate::properties::for_seeds;
use crate::{SimTestRig, error_codes, first_gpu, gpu_config};

/// This layout fills an A40, and its two large vGPUs have only the slots 0 and 32.
const FULL_A40: &str = "vgpus = { A40-16Q = 2, A40-4Q = 1, A40-6Q = 1 }";

fn a40_on_r550(interface: SimDriverInterface) -> SimTestRig {
    SimTestRig::new(&["a40"], interface, DriverBranch::R550)
}

impl SimTestRig {
    fn try_start_guest(&self, device: DeviceRef) -> bool {
        self.edit_sim(|state| state.start_guest(&self.host.root, &device.to_string(), &[device]))
            .is_ok()
    }

    fn live_params(&self) -> Vec<String> {
        self.sim.view(|state| {
            state.gpus[&first_gpu()]
                .vgpus
                .iter()
                .map(|vgpu| vgpu.params.clone())
                .collect()
        })
    }

    fn defined_params(&self) -> Vec<String> {
        let defined = definitions::read_all(&self.host.root).defined;
        defined
            .iter()
            .map(|definition| definition.params.to_string())
            .collect()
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

    fn device_of_type(&self, vgpu_type: &str) -> DeviceRef {
        let types = self.vgpu_types(first_gpu());
        let index = types.iter().position(|other| other == vgpu_type).unwrap();
        self.devices(first_gpu())[index]
    }
}

#[test]
fn every_guest_starts_in_whatever_order_and_after_a_reboot() {
    for_seeds(12, |rng| {
        let rig = a40_on_r550(
            rng.choice([SimDriverInterface::Mdev, SimDriverInterface::Vfio])
                .unwrap(),
        );
        let config = gpu_config(&format!("{FULL_A40}\nparams.enable_uvm = 1"));
        rig.converge(&config);
        for _boot in 0..2 {
            let mut devices = rig.devices(first_gpu());
            rng.shuffle(&mut devices);
            assert!(
                devices.iter().all(|device| rig.try_start_guest(*device)),
                "{:?}",
                rig.live_params()
            );
            assert!(
                rig.live_params()
                    .iter()
                    .all(|params| params.contains("enable_uvm=1"))
            );
            rig.assert_unchanged(&config);
            rig.reboot();
            rig.apply("");
        }
    });
}

#[test]
fn without_its_pin_a_small_guest_keeps_a_large_one_from_starting() {
    let rig = a40_on_r550(SimDriverInterface::Mdev);
    rig.converge(&gpu_config(FULL_A40));
    let small = rig.device_of_type("nvidia-560");
    rig.clear_params(small);
    assert!(rig.try_start_guest(small));
    let others = rig
        .devices(first_gpu())
        .into_iter()
        .filter(|device| *device != small);
    assert_eq!(
        others
            .filter(|device| !rig.try_start_guest(*device))
            .count(),
        1
    );
}

#[test]
fn vgpus_that_have_no_pin_get_one_around_a_running_guest_and_none_is_removed() {
    for interface in [SimDriverInterface::Mdev, SimDriverInterface::Vfio] {
        let rig = a40_on_r550(interface);
        let config = gpu_config("vgpus = { A40-24Q = 1, A40-12Q = 2 }");
        rig.converge(&config);
        let devices = rig.devices(first_gpu());
        for device in &devices {
            rig.clear_params(*device);
        }
        // This guest takes slot 0, which was planned for the large vGPU.
        let running = rig.device_of_type("nvidia-563");
        assert!(rig.try_start_guest(running));
        assert_eq!(rig.count_removals(&config), 0);
        assert!(
            devices
                .iter()
                .rev()
                .all(|device| *device == running || rig.try_start_guest(*device))
        );

        rig.stop_guest(&running.to_string());
        assert_eq!(rig.count_removals(&config), 0);
        assert!(
            rig.live_params()
                .iter()
                .all(|params| params.starts_with("vgpu-placement-id="))
        );
        assert!(rig.try_start_guest(running));
    }
}

#[test]
fn a_later_driver_gets_no_pin() {
    let rig = a40_on_r550(SimDriverInterface::Mdev);
    rig.converge(&gpu_config(FULL_A40));
    assert!(
        rig.defined_params()
            .iter()
            .all(|params| params.starts_with("vgpu-placement-id="))
    );
    rig.edit_sim(|state| state.branch = DriverBranch::R570);
    rig.reboot();
    rig.apply("");
    assert_eq!(rig.live_params(), [""; 4]);
    assert_eq!(rig.defined_params(), [""; 4]);
}

#[test]
fn a_pin_in_a_definition_does_not_enter_the_layout() {
    let rig = a40_on_r550(SimDriverInterface::Mdev);
    rig.converge(&gpu_config(FULL_A40));
    rig.unmanage("", false);
    rig.reboot();
    rig.converge(&gpu_config(FULL_A40));
    assert!(
        rig.first_gpu_record()
            .applied
            .vgpus
            .iter()
            .all(|vgpu| vgpu.params.is_empty())
    );
}

#[test]
fn a_vgpu_that_is_not_running_gets_a_new_pin_if_a_guest_has_taken_its_slot() {
    let config = gpu_config("vgpus = { A40-24Q = 1, A40-12Q = 1, A40-4Q = 2 }");
    for interface in [SimDriverInterface::Mdev, SimDriverInterface::Vfio] {
        for (is_claimed, next_config) in [(true, &*config), (false, &*config), (true, "")] {
            let rig = a40_on_r550(interface);
            rig.converge(&config);
            if is_claimed {
                rig.define_guest("big", rig.device_of_type("nvidia-565"));
            }
            let small = rig.device_of_type("nvidia-560");
            rig.clear_params(small);
            assert!(rig.try_start_guest(small));
            assert_eq!(rig.count_removals(next_config), 0);
            assert!(
                rig.devices(first_gpu())
                    .into_iter()
                    .all(|device| device == small || rig.try_start_guest(device))
            );
            if interface == SimDriverInterface::Mdev {
                assert_eq!(
                    BTreeSet::from_iter(rig.defined_params()),
                    BTreeSet::from_iter(rig.live_params())
                );
            }
        }
    }
}

#[test]
fn pins_stay_as_they_are_when_a_vgpu_is_added_that_fits_beside_them() {
    let rig = a40_on_r550(SimDriverInterface::Mdev);
    rig.converge(&gpu_config("vgpus = { A40-12Q = 1, A40-4Q = 2 }"));
    let before = rig.live_params();
    assert_eq!(
        rig.count_removals(&gpu_config("vgpus = { A40-12Q = 2, A40-4Q = 2 }")),
        0
    );
    assert_eq!(rig.live_params()[..3], before);
}

#[test]
fn a_slot_that_the_config_names_is_kept() {
    let rig = a40_on_r550(SimDriverInterface::Mdev);
    let large = "{ mdev_type = 'A40-24Q', index = 0, params = { vgpu-placement-id = 24 } }";
    rig.converge(&gpu_config(&format!(
        "virtual_functions = [{large}, {{ mdev_type = 'A40-12Q', index = 1 }}]"
    )));
    assert!(
        rig.live_params()
            .contains(&"vgpu-placement-id=24".to_owned())
    );
    assert!(
        rig.devices(first_gpu())
            .into_iter()
            .rev()
            .all(|device| rig.try_start_guest(device))
    );
}

#[test]
fn slots_that_the_config_names_and_that_overlap_are_refused() {
    let rig = a40_on_r550(SimDriverInterface::Mdev);
    let config = gpu_config("vgpus = { A40-24Q = 1, A40-12Q = 1 }\nparams.vgpu-placement-id = 24");
    rig.assert_refused(&config, &["does-not-fit"]);
}

#[test]
fn mixed_sizes_are_refused_if_the_driver_lists_no_slots_to_pin_them_to() {
    let rig = a40_on_r550(SimDriverInterface::Mdev);
    rig.alter_card(|card| {
        for vgpu_type in &mut card.types {
            vgpu_type.slots.clear();
        }
    });
    assert_eq!(
        error_codes(&rig.apply(&gpu_config(FULL_A40))),
        ["does-not-fit"]
    );
}
