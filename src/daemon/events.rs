//! Tells the engine when something has happened to a GPU, so that a repair need not wait for the poll.

use std::io;
use std::os::fd::AsFd;
use std::sync::mpsc::Sender;
use std::time::{Duration, Instant};

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

use super::engine::Action;
use crate::host::Kernel;
use crate::sim::Sim;

/// How long events must have ceased before a repair. A driver takes its time to come or go, and one
/// that is caught halfway looks like a fault.
const QUIET_AFTER_MDEV: Duration = Duration::from_millis(100);
const QUIET_AFTER_DRIVER: Duration = Duration::from_secs(1);
const LONGEST_WAIT: Duration = Duration::from_secs(10);
const SIM_TICK: Duration = Duration::from_millis(100);

pub enum Events {
    Udev,
    Simulated(Sim),
    /// Under `--root`, udev would speak of another host.
    None,
}

impl Events {
    /// Returns once it is listening, so that no event can slip in before the first run.
    pub fn forward(self, actions: Sender<Action>) -> io::Result<()> {
        let (sender, listening) = std::sync::mpsc::channel::<()>();
        let listen = move || match self {
            Self::Udev => {
                let socket = open_udev();
                drop(sender);
                if let Err(error) = socket.and_then(|socket| follow_udev(&socket, &actions)) {
                    tracing::warn!("cannot listen to udev, so repairs wait for `[daemon] poll`: {error}");
                }
            }
            Self::Simulated(sim) => {
                let seen = sim.outside_changes();
                drop(sender);
                follow_simulator(&sim, seen, &actions);
            }
            Self::None => {}
        };
        std::thread::Builder::new().name("events".into()).spawn(listen)?;
        _ = listening.recv();
        Ok(())
    }
}

fn open_udev() -> io::Result<udev::MonitorSocket> {
    udev::MonitorBuilder::new()?
        .match_subsystem("mdev")?
        .match_subsystem("pci")?
        .match_subsystem("module")?
        .listen()
}

/// The quiet that an event calls for, if it concerns a GPU.
fn quiet_after(subsystem: &str, name: &str, pci_class: Option<&str>) -> Option<Duration> {
    let is_gpu = |class: &str| u32::from_str_radix(class, 16).is_ok_and(crate::host::is_gpu_class);
    match subsystem {
        "mdev" => Some(QUIET_AFTER_MDEV),
        "pci" => pci_class.is_none_or(is_gpu).then_some(QUIET_AFTER_DRIVER),
        _ => name.starts_with("nvidia").then_some(QUIET_AFTER_DRIVER),
    }
}

fn follow_udev(socket: &udev::MonitorSocket, actions: &Sender<Action>) -> io::Result<()> {
    // When the first event that has not been passed on came, and when to pass it on.
    let mut burst: Option<(Instant, Instant)> = None;
    loop {
        let left = burst.map(|(_, due)| due.saturating_duration_since(Instant::now()));
        if left.is_some_and(|left| left.is_zero()) {
            burst = None;
            if actions.send(Action::Repair).is_err() {
                return Ok(());
            }
            continue;
        }
        let timeout = left.and_then(|left| PollTimeout::try_from(left + Duration::from_millis(1)).ok());
        let mut watched = [PollFd::new(socket.as_fd(), PollFlags::POLLIN)];
        match poll(&mut watched, timeout.unwrap_or(PollTimeout::NONE)) {
            Ok(_) | Err(Errno::EINTR) => {}
            Err(errno) => return Err(errno.into()),
        }
        // The socket has overflowed, and what was lost may have mattered.
        let overflowed = watched[0].revents().is_some_and(|flags| flags.contains(PollFlags::POLLERR));
        let quiets = socket.iter().filter_map(|event| {
            let class = event.property_value("PCI_CLASS").and_then(|class| class.to_str());
            quiet_after(event.subsystem()?.to_str()?, event.sysname().to_str()?, class)
        });
        if let Some(quiet) = quiets.chain(overflowed.then_some(QUIET_AFTER_DRIVER)).max() {
            let now = Instant::now();
            let (first, due) = burst.unwrap_or((now, now));
            burst = Some((first, due.max(now + quiet).min(first + LONGEST_WAIT)));
        }
    }
}

/// Also keeps simulated time in step with real time, for it passes only while somebody waits.
fn follow_simulator(sim: &Sim, mut seen: u64, actions: &Sender<Action>) {
    let mut last = Instant::now();
    loop {
        std::thread::sleep(SIM_TICK);
        let now = Instant::now();
        sim.pause(now - std::mem::replace(&mut last, now));
        let changes = sim.outside_changes();
        if std::mem::replace(&mut seen, changes) != changes && actions.send(Action::Repair).is_err() {
            return;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::quiet_after;

    #[test]
    fn only_events_of_gpus_and_their_driver_count() {
        assert!(quiet_after("pci", "0000:17:00.0", Some("30200")).is_some());
        assert!(quiet_after("module", "nvidia_vgpu_vfio", None).is_some());
        assert!(quiet_after("pci", "0000:18:00.2", Some("20000")).is_none());
        assert!(quiet_after("module", "nfs", None).is_none());
    }
}
