//! Tells the engine when the driver logs an Xid, so that it need not wait for the poll to act on it.

use std::io::{self, ErrorKind, SeekFrom};
use std::sync::mpsc::Sender;
use std::time::Duration;

use vgpuctl_agent::service::EngineAction;
use vgpuctl_core::paths::HostRoot;
use vgpuctl_host::{KernelLog, xid};

/// Xids come in storms, and one pass reads them all.
const QUIET: Duration = Duration::from_secs(1);

/// Follows the kernel's log in a thread. If the log cannot be read, every run reports that itself.
pub fn follow(root: HostRoot, actions: Sender<EngineAction>) -> io::Result<()> {
    super::spawn_thread("xids", move || _ = listen(&root, &actions))
}

/// An Xid that a run or an observation has read may never arrive here, but the engine has then
/// acted on it.
fn listen(root: &HostRoot, actions: &Sender<EngineAction>) -> io::Result<()> {
    let mut log = KernelLog::open(root)?;
    let mut position = SeekFrom::End(0);
    loop {
        let mut xids = Vec::new();
        let has_gap = log.read(position, &mut |record| xids.extend(xid::parse(record)))?;
        if has_gap || !xids.is_empty() {
            // An application's Xid can matter only to a pool that lists it in `fatal_xids`.
            let needs_run = has_gap || xids.iter().any(xid::Xid::concerns_health);
            let action = if needs_run {
                EngineAction::Repair
            } else {
                EngineAction::Pools
            };
            actions.send(action).map_err(|_| ErrorKind::NotConnected)?;
            std::thread::sleep(QUIET);
        }
        position = SeekFrom::Current(0);
        log.wait()?;
    }
}
