//! Tells the engine when the driver logs an Xid, so that a pool need not wait for the poll to act on it.

use std::io::{self, ErrorKind, SeekFrom};
use std::sync::mpsc::Sender;
use std::time::Duration;

use super::engine::Action;
use crate::host::{KernelLog, Root, xid};

/// Xids come in storms, and one pass reads them all.
const QUIET: Duration = Duration::from_secs(1);

/// If the log cannot be read, the pools say so themselves.
pub fn follow(root: Root, actions: Sender<Action>) -> io::Result<()> {
    std::thread::Builder::new().name("xids".into()).spawn(move || listen(&root, &actions)).map(drop)
}

/// What a pass has read may never arrive here, but that pass has acted on it.
fn listen(root: &Root, actions: &Sender<Action>) -> io::Result<()> {
    let mut log = KernelLog::open(root)?;
    let mut place = SeekFrom::End(0);
    loop {
        let mut has_xid = false;
        let has_gap = log.read(place, &mut |record| has_xid |= xid::parse(record).is_some())?;
        if has_xid || has_gap {
            std::thread::sleep(QUIET);
            actions.send(Action::Pools).map_err(|_| ErrorKind::NotConnected)?;
        }
        place = SeekFrom::Current(0);
        log.wait()?;
    }
}
