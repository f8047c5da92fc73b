//! Renders a share as a file of the Container Device Interface. This module is pure.

use serde_json::{Value, json};
use vgpuctl_core::model::{ObjectName, ShareMount, SharePriority, derived_uuid};
use vgpuctl_host::cuda::{CudaDriverFiles, DeviceNode, LIB64, MULTIARCH};
use vgpuctl_host::mps;

use super::Share;
use crate::pool::Partition;

/// A boot empties this directory.
pub const DIR: &str = "/run/cdi";
/// Podman 5.5.0 to 5.5.2 read only this directory. A runtime that reads both prefers the other.
pub const STATIC_DIR: &str = "/etc/cdi";
pub const FILE_PREFIX: &str = "vgpuctl.io-share_";
pub const CAP_MEMORY_HOOK_VERB: &str = "__cap-memory";
/// The loader's hook is a verb of `vgpuctl share`.
pub const LOADER_HOOK_VERB: &str = "__update-loader-cache";
const KIND: &str = "vgpuctl.io/share";
/// This is the first version in which a device's name may begin with a digit. Runtimes refuse a
/// later one than their own.
const VERSION: &str = "0.5.0";
const MPS_PIPE_DIR: &str = "/run/vgpuctl-mps";

/// No share's name has a colon, so a marked device is nobody else's.
fn unqualified_name(partition: &Partition) -> String {
    if partition
        .share
        .as_ref()
        .is_some_and(|share| share.has_marked_device)
    {
        format!(
            "{}:{:08x}",
            partition.name,
            derived_uuid(&partition.owner.id).as_fields().0
        )
    } else {
        partition.name.to_string()
    }
}

pub fn device_name(partition: &Partition) -> String {
    format!("{KIND}={}", unqualified_name(partition))
}

pub fn path(dir: &str, share: &ObjectName) -> String {
    format!("{dir}/{FILE_PREFIX}{share}.json")
}

/// Gives a share's environment variables. A runtime gives them to a container's first process, but
/// not to those of `exec`.
pub fn environment(
    name: &ObjectName,
    share: &Share,
    is_mps: bool,
    percent: Option<u32>,
) -> Vec<String> {
    // Triton otherwise needs an `ldconfig` in the image to find libcuda.
    let mut variables = vec![
        format!("VGPUCTL_SHARE={name}"),
        format!("TRITON_LIBCUDA_PATH={LIB64}"),
    ];
    if is_mps {
        variables.extend([
            format!("CUDA_MPS_PIPE_DIRECTORY={MPS_PIPE_DIR}"),
            format!("CUDA_MPS_PINNED_DEVICE_MEM_LIMIT=0={}M", share.memory_mib),
            // A priority of 0 is normal, and 1 is below that.
            format!(
                "CUDA_MPS_CLIENT_PRIORITY={}",
                u8::from(share.priority == SharePriority::Low)
            ),
        ]);
        variables
            .extend(percent.map(|percent| format!("CUDA_MPS_ACTIVE_THREAD_PERCENTAGE={percent}")));
    }
    variables
}

/// Everything that goes into one share's CDI file.
pub struct ShareCdiFileInput<'a> {
    pub partition: &'a Partition,
    pub share: &'a Share,
    pub mount: ShareMount,
    /// This is the path of the share's pass, a mount source without which no container starts.
    pub pass: &'a str,
    pub nodes: &'a [DeviceNode],
    pub driver_files: &'a CudaDriverFiles,
    /// This is a file of the driver's that goes with the share's MIG instance.
    pub capability: Option<&'a str>,
    /// This is NVML's UUID of the card, if the share is under MPS.
    pub mps: Option<&'a ObjectName>,
    /// This is the path of vgpuctl, which the hooks run.
    pub program: &'a str,
    /// A cgroup can cap the memory.
    pub caps_memory: bool,
}

fn bind_mount(from: &str, to: &str, access: &str) -> Value {
    json!({"hostPath": from, "containerPath": to, "type": "bind", "options": [access, "nosuid", "nodev", "bind"]})
}

impl ShareCdiFileInput<'_> {
    pub fn to_json(&self) -> Value {
        let Self {
            share,
            mount,
            driver_files,
            ..
        } = self;
        // This variable keeps NVIDIA's runtime from adding the GPUs that an image asks for.
        let mut variables = vec!["NVIDIA_VISIBLE_DEVICES=void".to_owned()];
        variables.extend(environment(
            &self.partition.name,
            share,
            self.mps.is_some(),
            mount.percent,
        ));
        let mut mounts = vec![bind_mount(
            self.pass,
            &format!("{}{mount}", ShareMount::DIR),
            "ro",
        )];
        // The loader searches one of these directories with no cache, whichever distribution the
        // image is of.
        for dir in [MULTIARCH, LIB64] {
            mounts.extend(
                driver_files
                    .libraries
                    .iter()
                    .map(|(path, name)| bind_mount(path, &format!("{dir}/{name}"), "ro")),
            );
        }
        mounts.extend(
            driver_files
                .programs
                .iter()
                .map(|path| bind_mount(path, path, "ro")),
        );
        // A reload of the driver can turn MIG mode off, and the same nodes then lead to the whole
        // GPU.
        mounts.extend(
            self.capability
                .map(|path| bind_mount(path, "/run/vgpuctl-mig.up", "ro")),
        );
        if let Some(dir) = self.mps.map(mps::dir) {
            mounts.extend([
                bind_mount(&format!("{dir}/pipe"), MPS_PIPE_DIR, "rw"),
                // Docker adds `size=` to a mount at "/dev/shm", which runc refuses for a bind. The
                // slash hides it.
                bind_mount(&format!("{dir}/shm"), "/dev/shm/", "rw"),
                // The unit keeps this file only while MPS runs, so no container starts without MPS,
                // whatever the daemon knows.
                bind_mount(&format!("{dir}/up"), &format!("{MPS_PIPE_DIR}.up"), "ro"),
            ]);
        }
        let nodes: Vec<Value> = self
            .nodes
            .iter()
            .map(|node| json!({"path": node.path}))
            .collect();
        let edits = json!({"env": variables, "deviceNodes": nodes, "mounts": mounts, "hooks": self.hooks()});
        json!({"cdiVersion": VERSION, "kind": KIND, "devices": [{"name": unqualified_name(self.partition), "containerEdits": edits}]})
    }

    fn hooks(&self) -> Vec<Value> {
        let mut hooks = Vec::new();
        if self.caps_memory {
            let arguments = [
                "vgpuctl",
                CAP_MEMORY_HOOK_VERB,
                &self.mount.gpu.to_string(),
                &self.share.memory_mib.to_string(),
            ];
            hooks.push(
                json!({"hookName": "createRuntime", "path": self.program, "args": arguments}),
            );
        }
        let mut arguments = vec![
            "vgpuctl",
            "share",
            LOADER_HOOK_VERB,
            &self.driver_files.version,
        ];
        arguments.extend(
            self.driver_files
                .libraries
                .iter()
                .map(|(_, name)| name.as_str()),
        );
        hooks.push(json!({"hookName": "createContainer", "path": self.program, "args": arguments}));
        hooks
    }
}
