//! Tells the engine when the driver logs an Xid, so that a pool need not wait for the poll to act on it.

use std::fs::File;
use std::io::{self, ErrorKind, Read, Seek, SeekFrom};
use std::sync::mpsc::Sender;
use std::time::Duration;

use super::engine::Action;
use crate::host::xid;

/// Xids come in storms, and one pass reads them all.
const QUIET: Duration = Duration::from_secs(1);

/// If the log cannot be read, the pools say so themselves.
pub fn follow(actions: Sender<Action>) -> io::Result<()> {
    std::thread::Builder::new().name("xids".into()).spawn(move || listen(&actions)).map(drop)
}

fn listen(actions: &Sender<Action>) -> io::Result<()> {
    let (mut log, mut record) = (File::open("/dev/kmsg")?, vec![0; 8192]);
    log.seek(SeekFrom::End(0))?;
    loop {
        let may_be_one = match log.read(&mut record) {
            Ok(0) => return Ok(()),
            Ok(length) => xid::parse(&String::from_utf8_lossy(&record[..length])).is_some(),
            Err(error) if matches!(error.kind(), ErrorKind::BrokenPipe | ErrorKind::Interrupted) => true,
            Err(error) => return Err(error),
        };
        if may_be_one {
            std::thread::sleep(QUIET);
            log.seek(SeekFrom::End(0))?;
            actions.send(Action::Pools).map_err(|_| ErrorKind::NotConnected)?;
        }
    }
}
