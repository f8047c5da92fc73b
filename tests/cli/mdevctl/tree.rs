//! A host of plain files for `MDEVCTL_ENV_ROOT`. It answers `create` and `remove` between two commands.

use std::collections::BTreeMap;
use std::fs;
use std::io::Write;
use std::os::unix::fs::symlink;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Stdio;

use crate::harness::{BINARY, Host, Ran, checkout, finish};

pub const UUIDS: [&str; 4] = [
    "0b5e7c1a-0000-4000-8000-000000000001",
    "7d20aa31-0000-4000-8000-000000000002",
    "a94f03be-0000-4000-8000-000000000003",
    "f1c6d8e2-0000-4000-8000-000000000004",
];
pub const PARENTS: [&str; 3] = ["0000:17:00.4", "0000:af:00.0", "matrix"];
/// With how many are available, the name and the description.
pub const TYPES: [(&str, u32, &str, &str); 3] = [
    (
        "nvidia-700",
        1,
        "GRID A100D-2-20C",
        "num_heads=1\nframebuffer=20480M",
    ),
    ("nvidia-1000", 4, "", ""),
    ("nvidia-699", 0, "GRID A100D-1-10C", ""),
];
pub const ATTRIBUTES: [&str; 2] = ["nvidia/vgpu_params", "assign_adapter"];
pub const SCRIPT_DIRS: [&str; 2] = ["usr/lib/mdevctl/scripts.d", "etc/mdevctl.d/scripts.d"];
const BUS: &str = "sys/bus/mdev/devices";

pub struct Tree {
    pub host: Host,
    program: String,
}

fn type_dir(parent: &str, kind: &str) -> String {
    format!("sys/devices/{parent}/mdev_supported_types/{kind}")
}

impl Tree {
    pub fn ours() -> Self {
        Self::new(BINARY)
    }

    pub fn new(program: &str) -> Self {
        let tree = Self {
            host: Host::bare("--root"),
            program: program.to_owned(),
        };
        for parent in PARENTS {
            tree.link(
                &format!("../../devices/{parent}"),
                &format!("sys/class/mdev_bus/{parent}"),
            );
            for (kind, available, name, description) in TYPES {
                let available = available.to_string();
                let files = [
                    ("available_instances", available.as_str()),
                    ("device_api", "vfio-pci"),
                    ("name", name),
                    ("description", description),
                ];
                for (file, text) in files.into_iter().filter(|(_, text)| !text.is_empty()) {
                    tree.host.write(
                        &format!("{}/{file}", type_dir(parent, kind)),
                        format!("{text}\n"),
                    );
                }
                tree.host
                    .write(&format!("{}/create", type_dir(parent, kind)), "");
            }
        }
        // Attributes are written straight after `create`, so each device waits with its files, and no type.
        for uuid in UUIDS {
            tree.place(uuid, "unborn");
        }
        tree
    }

    fn link(&self, target: &str, at: &str) {
        let at = self.host.path(at);
        fs::create_dir_all(at.parent().unwrap()).unwrap();
        _ = fs::remove_file(&at);
        symlink(target, at).unwrap();
    }

    fn place(&self, uuid: &str, parent: &str) {
        if let Ok(old) = self.host.path(&format!("{BUS}/{uuid}")).canonicalize() {
            fs::remove_dir_all(old).unwrap();
        }
        for file in ATTRIBUTES.into_iter().chain(["remove"]) {
            self.host
                .write(&format!("sys/devices/{parent}/{uuid}/{file}"), "");
        }
        self.link(
            &format!("../../../devices/{parent}/{uuid}"),
            &format!("{BUS}/{uuid}"),
        );
    }

    pub fn start(&self, uuid: &str, parent: &str, kind: &str) {
        self.place(uuid, parent);
        self.link(
            &format!("../mdev_supported_types/{kind}"),
            &format!("sys/devices/{parent}/{uuid}/mdev_type"),
        );
    }

    /// What a file holds, which is then emptied.
    pub fn take(&self, relative: &str) -> String {
        let text = fs::read_to_string(self.host.path(relative)).unwrap_or_default();
        if !text.is_empty() {
            self.host.write(relative, "");
        }
        text
    }

    /// Does what was written to sysfs, and gives those writes by file. Without `create`, none is created.
    pub fn react(&self, create: bool) -> BTreeMap<String, String> {
        let creates = || {
            PARENTS
                .into_iter()
                .flat_map(|parent| TYPES.map(|(kind, ..)| (parent, kind)))
        };
        let of_device = |uuid| {
            ATTRIBUTES
                .into_iter()
                .chain(["remove"])
                .map(move |f| format!("{BUS}/{uuid}/{f}"))
        };
        let files = creates().map(|(parent, kind)| format!("{}/create", type_dir(parent, kind)));
        let mut writes: BTreeMap<_, _> = files
            .chain(UUIDS.into_iter().flat_map(of_device))
            .map(|file| (file.clone(), self.take(&file)))
            .collect();
        writes.retain(|_, text| !text.is_empty());
        for (parent, kind) in creates().filter(|_| create) {
            let asked = writes.get(&format!("{}/create", type_dir(parent, kind)));
            if let Some(uuid) = asked.filter(|uuid| UUIDS.contains(&uuid.as_str())) {
                self.start(uuid, parent, kind);
            }
        }
        for uuid in UUIDS
            .into_iter()
            .filter(|uuid| writes.contains_key(&format!("{BUS}/{uuid}/remove")))
        {
            self.place(uuid, "unborn");
        }
        writes
    }

    /// `path` is where it is installed, and `manners` sets the variables of `script.sh`.
    pub fn add_script(&self, path: &str, manners: &str) {
        self.link(
            checkout()
                .join("tests/cli/mdevctl/script.sh")
                .to_str()
                .unwrap(),
            path,
        );
        self.host.write(
            &format!("manners/{}", Path::new(path).file_name().unwrap().display()),
            manners,
        );
    }

    /// The first word is the name that the program is called by.
    pub fn call(&self, words: &[&str], input: &str) -> Ran {
        let mut command = self.host.program(&self.program);
        command
            .arg0(words[0])
            .args(&words[1..])
            .stdin(Stdio::piped());
        command
            .env_clear()
            .env("MDEVCTL_ENV_ROOT", self.host.path(""));
        let mut child = command.spawn().unwrap();
        // It may have ended without reading.
        _ = child.stdin.take().unwrap().write_all(input.as_bytes());
        finish(child, words.join(" "))
    }

    pub fn run(&self, line: &str) -> Ran {
        self.call(&line.split(' ').collect::<Vec<_>>(), "")
    }
}
