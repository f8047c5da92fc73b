//! These tests show that the simulator is as strict as the hardware. If it were more lenient, the
//! engine's tests would prove little.

use std::time::Duration;

use nix::errno::Errno;
use vgpuctl_core::model::{DeviceRef, PciAddress, SliceRange};
use vgpuctl_core::paths::HostRoot;
use vgpuctl_host::nvml::NvmlCode;
use vgpuctl_host::{KernelAccess, Nvml, ProgramRunner};

use crate::{DriverBranch, SimDriverInterface, SimHost, SimProcess, SimState};

const GPU: &str = "/sys/bus/pci/devices/0000:17:00.0";
const UUID: &str = "11111111-1111-1111-1111-111111111111";

fn gpu() -> PciAddress {
    "0000:17:00.0".parse().unwrap()
}

fn sim_host(model: &str, flavour: SimDriverInterface) -> (tempfile::TempDir, SimHost) {
    let dir = tempfile::tempdir().unwrap();
    let mut state = SimState::new(flavour, DriverBranch::R580);
    state.add_gpu(model, gpu()).unwrap();
    let sim = SimHost::in_memory(dir.path(), state);
    (dir, sim)
}

fn sriov_manage(sim: &SimHost, flag: &str) -> String {
    let output = sim
        .run(
            "/usr/lib/nvidia/sriov-manage",
            &[flag, "0000:17:00.0"],
            std::time::Duration::MAX,
        )
        .unwrap();
    sim.pause(Duration::from_secs(15));
    output.text
}

fn errno<T>(result: std::io::Result<T>) -> Option<Errno> {
    result
        .err()
        .map(|error| Errno::from_raw(error.raw_os_error().unwrap()))
}

fn vf_path(vf: u32, file: &str) -> String {
    format!(
        "/sys/bus/pci/devices/{}/{file}",
        gpu().offset(4 + vf).unwrap()
    )
}

fn create_mdev(sim: &SimHost, vf: u32, type_id: u32, uuid: &str) -> Option<Errno> {
    errno(sim.write(
        &vf_path(vf, &format!("mdev_supported_types/nvidia-{type_id}/create")),
        uuid,
    ))
}

#[test]
fn vfs_come_only_through_the_script_and_only_with_nvml_closed() {
    let (_dir, sim) = sim_host("a40", SimDriverInterface::Mdev);
    let write = |count| errno(sim.write(&format!("{GPU}/sriov_numvfs"), count));
    assert_eq!(
        [write("0"), write("32"), write("33")],
        [None, Some(Errno::ENOENT), Some(Errno::ERANGE)]
    );
    let client = sim.open(gpu()).unwrap();
    assert!(sriov_manage(&sim, "-e").starts_with("Cannot obtain unbindLock"));
    drop(client);
    assert_eq!(sriov_manage(&sim, "-e"), "Enabling VFs on 0000:17:00.0\n");
    assert_eq!(
        sim.read_link(&format!("{GPU}/virtfn31")).unwrap(),
        "../0000:17:04.3"
    );
}

#[test]
fn vfs_enabled_before_the_types_are_loaded_never_offer_any() {
    let (_dir, sim) = sim_host("a40", SimDriverInterface::Mdev);
    sim.change(|state| state.types_in = Duration::from_secs(1))
        .unwrap();
    sriov_manage(&sim, "-e");
    assert!(sim.exists(&vf_path(0, "driver")) && !sim.exists(&vf_path(0, "mdev_supported_types")));
}

#[test]
fn every_vf_offers_the_whole_card_until_one_takes_it() {
    let (_dir, sim) = sim_host("a100-80gb", SimDriverInterface::Mdev);
    sriov_manage(&sim, "-e");
    let available = |type_id| {
        sim.read(&vf_path(
            5,
            &format!("mdev_supported_types/nvidia-{type_id}/available_instances"),
        ))
    };
    assert_eq!(
        [available(698).unwrap(), available(700).unwrap()],
        ["1\n", "0\n"]
    );
    assert_eq!(
        [
            create_mdev(&sim, 0, 698, "short"),
            create_mdev(&sim, 0, 698, UUID)
        ],
        [Some(Errno::EINVAL), None]
    );
    assert_eq!(create_mdev(&sim, 1, 698, UUID), Some(Errno::EEXIST));
    assert_eq!(available(698).unwrap(), "0\n");
}

#[test]
fn removing_a_held_mdev_hangs_and_is_recorded_as_harm() {
    let (dir, sim) = sim_host("a40", SimDriverInterface::Mdev);
    sriov_manage(&sim, "-e");
    create_mdev(&sim, 0, 565, UUID);
    let device = DeviceRef::Mdev(UUID.parse().unwrap());
    sim.change(|state| state.start_guest(&HostRoot::new(dir.path()), "desk", &[device]))
        .unwrap()
        .unwrap();
    assert_eq!(
        errno(sim.open_group("/dev/vfio/100000")),
        Some(Errno::EBUSY)
    );
    sim.write(&format!("/sys/bus/mdev/devices/{UUID}/remove"), "1")
        .unwrap_err();
    assert_eq!(
        sim.view(|state| state.harm.clone()),
        [format!("{UUID} was removed while held by desk")]
    );
    assert!(sim.now() > Duration::from_secs(3600));
}

#[test]
fn vendor_vfio_has_the_driver_s_bytes_and_errors() {
    let (_dir, sim) = sim_host("l40s", SimDriverInterface::Vfio);
    sriov_manage(&sim, "-e");
    let set = |vf, id| errno(sim.write(&vf_path(vf, "nvidia/current_vgpu_type"), id));
    assert!(!sim.exists("/sys/bus/mdev"));
    assert_eq!(
        errno(sim.read(&vf_path(0, "nvidia/placement_id"))),
        Some(Errno::ENXIO)
    );
    assert_eq!(
        [set(0, "1155"), set(0, "1155"), set(1, "1153")],
        [None, Some(Errno::EPERM), Some(Errno::EIO)]
    );
    let creatable = sim
        .read(&vf_path(1, "nvidia/creatable_vgpu_types"))
        .unwrap();
    assert_eq!(
        creatable,
        "ID    : vGPU Name\n1155  : NVIDIA L40S-24Q\n1165  : NVIDIA L40S-24A\n9026  : NVIDIA L40S-24C\n"
    );
    sim.write(&vf_path(0, "nvidia/vgpu_params"), "a=10")
        .unwrap();
    assert_eq!(
        sim.read(&vf_path(0, "nvidia/vgpu_params")).unwrap(),
        "a=1\n"
    );
}

#[test]
fn a_mig_mode_change_can_succeed_and_stay_pending() {
    let (_dir, sim) = sim_host("a30", SimDriverInterface::Mdev);
    let monitor = SimProcess {
        name: "monitor".into(),
        client_of: Some(gpu()),
        ..SimProcess::default()
    };
    sim.change(|state| state.start_process(monitor))
        .unwrap()
        .unwrap();
    assert!(
        sim.open(gpu())
            .unwrap()
            .set_mig_mode(true)
            .unwrap()
            .unwrap_err()
            .is(NvmlCode::IN_USE)
    );
    assert!(!sim.open(gpu()).unwrap().mig_mode().unwrap().current);
    sim.reboot().unwrap();
    assert!(sim.open(gpu()).unwrap().mig_mode().unwrap().current);
}

#[test]
fn the_script_destroys_instances_and_a_vgpu_takes_the_lowest_numbered_one() {
    let (_dir, sim) = sim_host("a100-80gb", SimDriverInterface::Mdev);
    let make = |start| {
        sim.open(gpu())
            .unwrap()
            .create_gpu_instance(14, SliceRange { start, size: 2 })
    };
    sim.open(gpu())
        .unwrap()
        .set_mig_mode(true)
        .unwrap()
        .unwrap();
    make(0).unwrap();
    sriov_manage(&sim, "-e");
    assert_eq!(create_mdev(&sim, 0, 700, UUID), Some(Errno::EINVAL));
    make(4).and(make(2)).unwrap();
    assert!(make(2).unwrap_err().is(NvmlCode::INSUFFICIENT_RESOURCES) && make(1).is_err());
    assert_eq!(create_mdev(&sim, 0, 700, UUID), None);
    assert_eq!(
        sim.read(&vf_path(0, &format!("{UUID}/nvidia/gpu_instance_id")))
            .unwrap(),
        "4\n"
    );
}
