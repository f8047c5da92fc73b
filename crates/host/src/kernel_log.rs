//! Reads the kernel's log. The unit may not open `/dev/kmsg`, so systemd gives it as standard
//! input.

use std::fs::File;
use std::io::{self, ErrorKind, Read, Seek, SeekFrom};
use std::os::fd::AsFd;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::sync::{Mutex, PoisonError};

use nix::errno::Errno;
use nix::fcntl::{FcntlArg, OFlag, fcntl};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::stat::makedev;
use vgpuctl_core::paths::HostRoot;

use crate::files;

const KMSG: u64 = makedev(1, 11);
const MAX_RECORD_BYTES: usize = 8192;
/// This limit is more than the largest buffer holds. A kernel that logs without end must not keep a
/// reader.
const MAX_RECORDS: usize = 1 << 20;

/// All copies of standard input have one offset.
static OFFSET_LOCK: Mutex<()> = Mutex::new(());

pub struct KernelLog(File);

impl KernelLog {
    pub fn open(root: &HostRoot) -> io::Result<Self> {
        let is_log = |input: &File| {
            input.metadata().is_ok_and(|metadata| {
                metadata.file_type().is_char_device() && metadata.rdev() == KMSG
            })
        };
        let stdin = io::stdin().as_fd().try_clone_to_owned().map(File::from);
        if let Ok(input) = stdin
            && is_log(&input)
        {
            fcntl(&input, FcntlArg::F_SETFL(OFlag::O_NONBLOCK))?;
            return Ok(Self(input));
        }
        files::open(&root.path("/dev/kmsg")).map(Self)
    }

    /// Shows `visit` the records from `position` to the end. `Start(0)` is the oldest, and
    /// `Current(0)` the first that nobody has read. The result says whether some were overwritten
    /// before they were read.
    pub fn read(&mut self, position: SeekFrom, visit: &mut dyn FnMut(&str)) -> io::Result<bool> {
        let _guard = OFFSET_LOCK.lock().unwrap_or_else(PoisonError::into_inner);
        // The device refuses SEEK_CUR.
        if position != SeekFrom::Current(0) {
            self.0.seek(position)?;
        }
        let mut record = vec![0; MAX_RECORD_BYTES];
        let mut has_gap = false;
        for _ in 0..MAX_RECORDS {
            match self.0.read(&mut record) {
                Ok(0) => break,
                Ok(length) => {
                    for line in String::from_utf8_lossy(&record[..length]).lines() {
                        visit(line);
                    }
                }
                Err(error) if error.kind() == ErrorKind::WouldBlock => break,
                Err(error) if error.kind() == ErrorKind::BrokenPipe => has_gap = true,
                Err(error) => return Err(error),
            }
        }
        Ok(has_gap)
    }

    /// Returns when there may be a record that nobody has read.
    pub fn wait(&self) -> io::Result<()> {
        // Anything else, such as a container's /dev/null, is always ready.
        if self.0.metadata()?.rdev() != KMSG {
            return Err(ErrorKind::Unsupported.into());
        }
        match poll(
            &mut [PollFd::new(self.0.as_fd(), PollFlags::POLLIN)],
            PollTimeout::NONE,
        ) {
            Ok(_) | Err(Errno::EINTR) => Ok(()),
            Err(error) => Err(error.into()),
        }
    }
}
