//! A host of plain files for `MDEVCTL_ENV_ROOT`. A test plays the kernel's part between two
//! commands, by acting on what was written to `create` and `remove`.

use std::collections::BTreeMap;
use std::fs;
use std::io::Write;
use std::os::unix::fs::symlink;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Stdio;

use crate::harness::{BINARY, CommandOutput, TestHost, repository_root, wait_for_output};

pub const UUIDS: [&str; 4] = [
    "0b5e7c1a-0000-4000-8000-000000000001",
    "7d20aa31-0000-4000-8000-000000000002",
    "a94f03be-0000-4000-8000-000000000003",
    "f1c6d8e2-0000-4000-8000-000000000004",
];
pub const PARENTS: [&str; 3] = ["0000:17:00.4", "0000:af:00.0", "matrix"];
const TYPES: [MdevTypeFixture; 3] = [
    MdevTypeFixture {
        id: "nvidia-700",
        available_instances: 1,
        name: "GRID A100D-2-20C",
        description: "num_heads=1\nframebuffer=20480M",
    },
    MdevTypeFixture {
        id: "nvidia-1000",
        available_instances: 4,
        name: "",
        description: "",
    },
    MdevTypeFixture {
        id: "nvidia-699",
        available_instances: 0,
        name: "GRID A100D-1-10C",
        description: "",
    },
];
pub const ATTRIBUTES: [&str; 2] = ["nvidia/vgpu_params", "assign_adapter"];
pub const SCRIPT_DIRS: [&str; 2] = ["usr/lib/mdevctl/scripts.d", "etc/mdevctl.d/scripts.d"];
const MDEV_BUS_DIR: &str = "sys/bus/mdev/devices";

/// This directory holds the files of each device that has not been created.
const NO_PARENT: &str = "unborn";

/// An mdev type that every parent offers. An empty text means that its sysfs file is absent.
struct MdevTypeFixture {
    id: &'static str,
    available_instances: u32,
    name: &'static str,
    description: &'static str,
}

/// A host of plain files, and the mdevctl program that runs on it.
pub struct MdevctlTestHost {
    pub host: TestHost,
    program: String,
}

fn type_dir(parent: &str, type_id: &str) -> String {
    format!("sys/devices/{parent}/mdev_supported_types/{type_id}")
}

/// Lists the files of a device that mdevctl may write to.
fn writable_device_files() -> impl Iterator<Item = &'static str> {
    ATTRIBUTES.into_iter().chain(["remove"])
}

impl MdevctlTestHost {
    pub fn with_stand_in() -> Self {
        Self::new(BINARY)
    }

    pub fn new(program: &str) -> Self {
        let test_host = Self {
            host: TestHost::empty("--root"),
            program: program.to_owned(),
        };
        for parent in PARENTS {
            test_host.link(
                &format!("../../devices/{parent}"),
                &format!("sys/class/mdev_bus/{parent}"),
            );
            for mdev_type in &TYPES {
                test_host.add_type(parent, mdev_type);
            }
        }
        // Attributes are written straight after `create`, so each device waits with its files, and
        // no type.
        for uuid in UUIDS {
            test_host.reset_device_files(uuid, NO_PARENT);
        }
        test_host
    }

    fn add_type(&self, parent: &str, mdev_type: &MdevTypeFixture) {
        let dir = type_dir(parent, mdev_type.id);
        let available = mdev_type.available_instances.to_string();
        for (file, text) in [
            ("available_instances", available.as_str()),
            ("device_api", "vfio-pci"),
            ("name", mdev_type.name),
            ("description", mdev_type.description),
        ] {
            if !text.is_empty() {
                self.host
                    .write(&format!("{dir}/{file}"), format!("{text}\n"));
            }
        }
        self.host.write(&format!("{dir}/create"), "");
    }

    fn link(&self, target: &str, link_path: &str) {
        let link_path = self.host.path(link_path);
        fs::create_dir_all(link_path.parent().unwrap()).unwrap();
        _ = fs::remove_file(&link_path);
        symlink(target, link_path).unwrap();
    }

    /// Gives a device empty files under a parent, and deletes those that it had before.
    fn reset_device_files(&self, uuid: &str, parent: &str) {
        if let Ok(old) = self
            .host
            .path(&format!("{MDEV_BUS_DIR}/{uuid}"))
            .canonicalize()
        {
            fs::remove_dir_all(old).unwrap();
        }
        for file in writable_device_files() {
            self.host
                .write(&format!("sys/devices/{parent}/{uuid}/{file}"), "");
        }
        self.link(
            &format!("../../../devices/{parent}/{uuid}"),
            &format!("{MDEV_BUS_DIR}/{uuid}"),
        );
    }

    pub fn add_mdev(&self, uuid: &str, parent: &str, type_id: &str) {
        self.reset_device_files(uuid, parent);
        self.link(
            &format!("../mdev_supported_types/{type_id}"),
            &format!("sys/devices/{parent}/{uuid}/mdev_type"),
        );
    }

    /// Reads a file and empties it.
    pub fn take_text(&self, relative: &str) -> String {
        let text = fs::read_to_string(self.host.path(relative)).unwrap_or_default();
        if !text.is_empty() {
            self.host.write(relative, "");
        }
        text
    }

    /// Does what was written to sysfs, and gives those writes by file. No device is created unless
    /// `create_devices` is set.
    pub fn apply_sysfs_writes(&self, create_devices: bool) -> BTreeMap<String, String> {
        let mut writes = BTreeMap::new();
        for parent in PARENTS {
            for mdev_type in &TYPES {
                let file = format!("{}/create", type_dir(parent, mdev_type.id));
                let text = self.take_text(&file);
                writes.insert(file, text);
            }
        }
        for uuid in UUIDS {
            for name in writable_device_files() {
                let file = format!("{MDEV_BUS_DIR}/{uuid}/{name}");
                let text = self.take_text(&file);
                writes.insert(file, text);
            }
        }
        writes.retain(|_, text| !text.is_empty());

        if create_devices {
            self.create_requested_devices(&writes);
        }
        for uuid in UUIDS {
            if writes.contains_key(&format!("{MDEV_BUS_DIR}/{uuid}/remove")) {
                self.reset_device_files(uuid, NO_PARENT);
            }
        }
        writes
    }

    fn create_requested_devices(&self, writes: &BTreeMap<String, String>) {
        for parent in PARENTS {
            for mdev_type in &TYPES {
                let file = format!("{}/create", type_dir(parent, mdev_type.id));
                if let Some(uuid) = writes.get(&file)
                    && UUIDS.contains(&uuid.as_str())
                {
                    self.add_mdev(uuid, parent, mdev_type.id);
                }
            }
        }
    }

    /// Installs `script.sh` at `path`, as a callout or a notifier. `settings` sets its variables.
    pub fn add_script(&self, path: &str, settings: &str) {
        let script = repository_root().join("tests/cli/mdevctl/script.sh");
        self.link(script.to_str().unwrap(), path);
        let name = Path::new(path).file_name().unwrap().display();
        self.host.write(&format!("manners/{name}"), settings);
    }

    /// Runs the program. The first word is the name that the program is called by.
    pub fn run_with_input(&self, words: &[&str], input: &str) -> CommandOutput {
        let mut command = self.host.program(&self.program);
        command
            .arg0(words[0])
            .args(&words[1..])
            .stdin(Stdio::piped());
        command
            .env_clear()
            .env("MDEVCTL_ENV_ROOT", self.host.path(""));
        let mut child = command.spawn().unwrap();
        // The program may have ended without reading its input.
        _ = child.stdin.take().unwrap().write_all(input.as_bytes());
        wait_for_output(child, words.join(" "))
    }

    pub fn run(&self, line: &str) -> CommandOutput {
        self.run_with_input(&line.split(' ').collect::<Vec<_>>(), "")
    }
}
