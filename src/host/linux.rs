//! The real side of the kernel and program seams.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::process::{Command, Stdio};
use std::time::Duration;

use nix::time::{ClockId, clock_gettime};

use super::{Kernel, Output, Programs, Root};

/// A sysfs attribute is one page; a long QEMU command line is a few.
const MAX_READ_BYTES: u64 = 256 << 10;

pub struct Linux {
    root: Root,
}

impl Linux {
    pub fn new(root: Root) -> Self {
        Self { root }
    }
}

impl Kernel for Linux {
    fn read(&self, path: &str) -> io::Result<String> {
        let mut bytes = Vec::with_capacity(4096);
        File::open(self.root.path(path))?.take(MAX_READ_BYTES).read_to_end(&mut bytes)?;
        Ok(String::from_utf8_lossy(&bytes).into_owned())
    }

    fn write(&self, path: &str, text: &str) -> io::Result<()> {
        // Not `write_all`: a second call would hand the attribute the tail as a value of its own.
        File::options()
            .write(true)
            .truncate(true)
            .open(self.root.path(path))?
            .write(text.as_bytes())
            .map(drop)
    }

    fn list(&self, path: &str) -> io::Result<Vec<String>> {
        fs::read_dir(self.root.path(path))?
            .map(|entry| Ok(entry?.file_name().to_string_lossy().into_owned()))
            .collect()
    }

    fn read_link(&self, path: &str) -> io::Result<String> {
        Ok(fs::read_link(self.root.path(path))?.to_string_lossy().into_owned())
    }

    fn exists(&self, path: &str) -> bool {
        self.root.path(path).exists()
    }

    fn open_group(&self, path: &str) -> io::Result<Box<dyn Send>> {
        Ok(Box::new(File::options().read(true).write(true).open(self.root.path(path))?))
    }

    fn now(&self) -> Duration {
        clock_gettime(ClockId::CLOCK_MONOTONIC).map(Duration::from).unwrap_or_default()
    }

    fn pause(&self, duration: Duration) {
        std::thread::sleep(duration);
    }
}

impl Programs for Linux {
    fn is_installed(&self, path: &str) -> bool {
        self.root.path(path).exists()
    }

    fn run(&self, path: &str, arguments: &[&str]) -> io::Result<Output> {
        // Messages are matched on, so they must not be translated. Only the daemon speaks to systemd.
        let output = Command::new(self.root.path(path))
            .args(arguments)
            .env("LC_ALL", "C")
            .env_remove("NOTIFY_SOCKET")
            .stdin(Stdio::null())
            .output()?;
        let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
        Ok(Output { success: output.status.success(), text })
    }
}
