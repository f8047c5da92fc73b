//! The driver's device nodes. They are files, so they keep their numbers when a reload changes the driver's.

use crate::state::SimState;

const NVIDIA_MAJOR: u32 = 195;
/// The kernel hands out majors from here downwards.
const HIGHEST_MAJOR: u32 = 511;

/// Returns the major that a node must have after so many reloads of the driver.
fn major_of(path: &str, reloads: u32) -> u32 {
    let caps = HIGHEST_MAJOR - 2 * (reloads % 50);
    if path.starts_with("/dev/nvidia-caps/") {
        caps
    } else if path.starts_with("/dev/nvidia-uvm") {
        caps - 1
    } else {
        NVIDIA_MAJOR
    }
}

fn minor_of(path: &str) -> u32 {
    match path {
        "/dev/nvidiactl" => 255,
        "/dev/nvidia-uvm-tools" => 1,
        _ => path
            .trim_start_matches(|c: char| !c.is_ascii_digit())
            .parse()
            .unwrap_or(0),
    }
}

impl SimState {
    /// Returns the major and the minor, if there is such a node.
    pub(super) fn node_numbers(&self, path: &str) -> Option<(u32, u32)> {
        if !self.nodes.contains(path) {
            return None;
        }
        let made_after = self.node_reloads.get(path).copied().unwrap_or(0);
        Some((major_of(path, made_after), minor_of(path)))
    }

    /// Says whether opening the node reaches the driver.
    pub(super) fn is_node_current(&self, path: &str) -> bool {
        let has_module = !(self.uvm_unloaded && path.starts_with("/dev/nvidia-uvm"));
        has_module
            && self
                .node_numbers(path)
                .is_some_and(|(major, _)| major == major_of(path, self.reloads))
    }

    /// Returns the text of `/proc/devices`.
    pub(super) fn proc_devices(&self) -> String {
        let mut text = "Character devices:\n  1 mem\n".to_owned();
        if self.is_driver_loaded() {
            text += &format!("{NVIDIA_MAJOR} nvidia\n");
            if !self.uvm_unloaded {
                text += &format!("{} nvidia-uvm\n", major_of("/dev/nvidia-uvm", self.reloads));
            }
            text += "300 nvidia-caps-imex-channels\n";
            text += &format!(
                "{} nvidia-caps\n",
                major_of("/dev/nvidia-caps/", self.reloads)
            );
        }
        text + "\nBlock devices:\n259 blkext\n"
    }

    /// Makes nodes, in place of any that have other numbers. The result is false if the arguments
    /// are not understood.
    pub(super) fn nvidia_modprobe(&mut self, arguments: &[&str]) -> bool {
        let made = match *arguments {
            ["-u", "-c", "0"] => {
                self.uvm_unloaded = false;
                vec!["nvidia-uvm".to_owned(), "nvidia-uvm-tools".to_owned()]
            }
            ["-c", "255"] => vec!["nvidiactl".to_owned()],
            ["-c", minor] => vec![format!("nvidia{minor}")],
            ["-f", file] => {
                let name = file
                    .strip_prefix("/proc/driver/nvidia/capabilities/")
                    .map(|name| name.replacen("/mig", "", 1));
                let minors = self
                    .mig_minors()
                    .filter(|(listed, _)| Some(listed) == name.as_ref());
                minors
                    .map(|(_, minor)| format!("nvidia-caps/nvidia-cap{minor}"))
                    .collect()
            }
            _ => Vec::new(),
        };
        for name in &made {
            self.nodes.insert(format!("/dev/{name}"));
            self.node_reloads
                .insert(format!("/dev/{name}"), self.reloads);
        }
        !made.is_empty()
    }
}
