//! Tells the engine when a guest starts or stops. No uevent says so, but QEMU opens and closes a file in
//! `/dev/vfio`.

use std::io;
use std::sync::mpsc::Sender;
use std::time::Duration;

use nix::sys::inotify::{AddWatchFlags, InitFlags, Inotify};
use vgpuctl_agent::service::EngineAction;

/// The second directory is for iommufd, and exists only while it has a device.
const DIRS: [&str; 2] = ["/dev/vfio", "/dev/vfio/devices"];
/// After this delay libvirt has written its status file, and many guests cost one observation.
const DELAY: Duration = Duration::from_secs(1);
const RETRY: Duration = Duration::from_secs(60);

pub fn follow(actions: Sender<EngineAction>) -> io::Result<()> {
    let follow = move || {
        if let Err(error) = listen(&actions) {
            tracing::warn!(
                "cannot watch /dev/vfio, so the API may learn of a guest only at `[daemon] poll`: {error}"
            );
        }
    };
    super::spawn_thread("guests", follow)
}

fn listen(actions: &Sender<EngineAction>) -> nix::Result<()> {
    let inotify = Inotify::init(InitFlags::IN_CLOEXEC)?;
    let guest_events = AddWatchFlags::IN_OPEN | AddWatchFlags::IN_CLOSE_WRITE;
    loop {
        let watched =
            DIRS.map(|dir| inotify.add_watch(dir, guest_events | AddWatchFlags::IN_CREATE));
        if watched[0].is_err() {
            std::thread::sleep(RETRY);
            continue;
        }
        let events = match inotify.read_events() {
            Err(nix::errno::Errno::EINTR) => continue,
            other => other?,
        };
        if events.iter().any(|event| {
            event.mask.intersects(guest_events) && !event.mask.contains(AddWatchFlags::IN_ISDIR)
        }) {
            std::thread::sleep(DELAY);
            if actions.send(EngineAction::Observe).is_err() {
                return Ok(());
            }
        }
    }
}
