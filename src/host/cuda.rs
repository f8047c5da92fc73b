//! What CUDA needs of the host in a container: the driver's libraries, and a GPU's device nodes.

use super::{Host, driver_version, last_line};
use crate::model::Problem;

pub const MODPROBE: &str = "/usr/bin/nvidia-modprobe";
const MIG_MINORS: &str = "/proc/driver/nvidia-caps/mig-minors";
const CAPABILITIES: &str = "/proc/driver/nvidia/capabilities";
const PROGRAMS: [&str; 2] = ["/usr/bin/nvidia-smi", "/usr/bin/nvidia-debugdump"];
/// Where Debian and its heirs keep libraries.
pub const MULTIARCH: &str =
    if cfg!(target_arch = "aarch64") { "/usr/lib/aarch64-linux-gnu" } else { "/usr/lib/x86_64-linux-gnu" };

/// Each file, with the names that it is loaded by. `*` is the driver's version. Only the first is required.
const LIBRARIES: [(&str, &[&str]); 14] = [
    ("libcuda.so.*", &["libcuda.so.1", "libcuda.so"]),
    ("libnvidia-ml.so.*", &["libnvidia-ml.so.1"]),
    ("libnvidia-ptxjitcompiler.so.*", &["libnvidia-ptxjitcompiler.so.1"]),
    ("libnvidia-nvvm.so.*", &["libnvidia-nvvm.so.4"]),
    ("libnvidia-nvvm70.so.4", &["libnvidia-nvvm70.so.4"]),
    ("libnvidia-gpucomp.so.*", &["libnvidia-gpucomp.so.*"]),
    ("libnvidia-tileiras.so.*", &["libnvidia-tileiras.so.*"]),
    ("libnvidia-pkcs11.so.*", &["libnvidia-pkcs11.so.*"]),
    ("libnvidia-pkcs11-openssl3.so.*", &["libnvidia-pkcs11-openssl3.so.*"]),
    ("libcudadebugger.so.*", &["libcudadebugger.so.1"]),
    ("libnvidia-opencl.so.*", &["libnvidia-opencl.so.1"]),
    ("libnvcuvid.so.*", &["libnvcuvid.so.1"]),
    ("libnvidia-encode.so.*", &["libnvidia-encode.so.1"]),
    ("libnvidia-opticalflow.so.*", &["libnvidia-opticalflow.so.1"]),
];

/// The part of the driver that is not in the kernel.
#[derive(Clone, Debug, PartialEq)]
pub struct Userland {
    /// Each path on the host, with a name that it is loaded by.
    pub libraries: Vec<(String, String)>,
    pub programs: Vec<&'static str>,
    pub has_mps: bool,
}

/// Only the files of the version that is loaded count, since no others work with it.
pub fn userland(host: &Host) -> Result<Userland, Problem> {
    let version = driver_version(host).unwrap_or_default();
    let dirs = [MULTIARCH, &format!("{MULTIARCH}/nvidia/current"), "/usr/lib64", "/usr/lib"];
    let mut libraries = Vec::new();
    for (file, names) in LIBRARIES {
        let file = file.replace('*', &version);
        match dirs.iter().map(|dir| format!("{dir}/{file}")).find(|path| host.programs.is_installed(path)) {
            Some(path) => {
                libraries.extend(names.iter().map(|name| (path.clone(), name.replace('*', &version))))
            }
            None if libraries.is_empty() => {
                let message = format!(
                    "this host cannot run CUDA: it has no {file}, the library of the driver that is loaded"
                );
                return Err(Problem::invalid(
                    "no-cuda",
                    message,
                    "install the driver's compute libraries, or reboot after an upgrade",
                ));
            }
            None => {}
        }
    }
    let programs = PROGRAMS.into_iter().filter(|path| host.programs.is_installed(path)).collect();
    Ok(Userland { libraries, programs, has_mps: host.programs.is_installed(super::mps::CONTROL) })
}

/// For `/dev/nvidia<minor>`, or for the compute instance on it that has these two ids. The driver makes no node
/// itself, so those that are missing are made here.
pub fn device_nodes(host: &Host, minor: u32, instance: Option<(u32, u32)>) -> Result<Vec<String>, Problem> {
    let mut nodes = vec![
        ("/dev/nvidiactl".to_owned(), "-c 255".to_owned()),
        ("/dev/nvidia-uvm".to_owned(), "-u -c 0".to_owned()),
        ("/dev/nvidia-uvm-tools".to_owned(), "-u -c 0".to_owned()),
        (format!("/dev/nvidia{minor}"), format!("-c {minor}")),
    ];
    if let Some((gpu_instance, compute)) = instance {
        let minors = host.kernel.read(MIG_MINORS).unwrap_or_default();
        for part in [format!("gi{gpu_instance}/access"), format!("gi{gpu_instance}/ci{compute}/access")] {
            let name = format!("gpu{minor}/{part} ");
            let number: Option<u32> =
                minors.lines().find_map(|line| line.strip_prefix(&name)?.trim().parse().ok());
            let number =
                number.ok_or_else(|| no_node(format!("{MIG_MINORS} does not list {}", name.trim_end())))?;
            let file = format!("{CAPABILITIES}/gpu{minor}/mig/{part}");
            nodes.push((format!("/dev/nvidia-caps/nvidia-cap{number}"), format!("-f {file}")));
        }
    }
    for (node, arguments) in nodes.iter().filter(|(node, _)| !host.kernel.exists(node)) {
        let ran = host.run(MODPROBE, &arguments.split(' ').collect::<Vec<_>>());
        if !host.kernel.exists(node) {
            let said =
                ran.map_or_else(|error| error.to_string(), |output| last_line(&output.text).to_owned());
            return Err(no_node(format!(
                "there is no {node}, and `{MODPROBE} {arguments}` made none: {said}"
            )));
        }
    }
    Ok(nodes.into_iter().map(|(node, _)| node).collect())
}

/// Unlike a node, it is there only as long as the compute instance is.
pub fn capability_file(minor: u32, (gpu_instance, compute): (u32, u32)) -> String {
    format!("{CAPABILITIES}/gpu{minor}/mig/gi{gpu_instance}/ci{compute}/access")
}

fn no_node(message: String) -> Problem {
    Problem::failed(
        "no-device-node",
        message,
        "check that nvidia-modprobe and the nvidia-uvm module are installed",
    )
}
