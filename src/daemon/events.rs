//! Tells the engine when something has happened to a GPU, so that a repair need not wait for the poll.

use std::io;
use std::os::fd::AsFd;
use std::sync::mpsc::Sender;
use std::time::{Duration, Instant};

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use udev::{MonitorBuilder, MonitorSocket};
use vgpuctl_agent::service::EngineAction;
use vgpuctl_host::KernelAccess;
use vgpuctl_sim::SimHost;

/// Events must have ceased for this long before a repair. A driver takes its time to come or go,
/// and one that is caught halfway looks like a fault.
const QUIET_AFTER_MDEV: Duration = Duration::from_millis(100);
const QUIET_AFTER_DRIVER: Duration = Duration::from_secs(1);
const LONGEST_WAIT: Duration = Duration::from_secs(10);
const SIM_TICK: Duration = Duration::from_millis(100);

pub enum GpuEventSource {
    Udev,
    Simulated(SimHost),
    /// There is no source under `--root`, where udev would speak of another host.
    None,
}

impl GpuEventSource {
    /// Returns once it is listening, so that no event can slip in before the first run.
    pub fn forward(self, actions: Sender<EngineAction>) -> io::Result<()> {
        let (sender, listening) = std::sync::mpsc::channel::<()>();
        let listen = move || match self {
            Self::Udev => {
                let sockets = open_sockets();
                drop(sender);
                if let Err(error) = sockets.and_then(|sockets| follow_udev(&sockets, &actions)) {
                    tracing::warn!(
                        "cannot listen to udev, so repairs wait for `[daemon] poll`: {error}"
                    );
                }
            }
            Self::Simulated(sim) => {
                let seen = sim.external_change_count();
                drop(sender);
                follow_simulator(&sim, seen, &actions);
            }
            Self::None => {}
        };
        super::spawn_thread("events", listen)?;
        _ = listening.recv();
        Ok(())
    }
}

/// The kernel tells at once of what goes. Only udev can tell that its rules have set up what has come.
fn open_sockets() -> io::Result<[MonitorSocket; 2]> {
    Ok([
        MonitorBuilder::new_kernel()?
            .match_subsystem("mdev")?
            .match_subsystem("pci")?
            .listen()?,
        MonitorBuilder::new()?
            .match_subsystem("pci")?
            .match_subsystem("module")?
            .listen()?,
    ])
}

/// Returns how long events must cease after this one, or `None` if it concerns no GPU.
fn quiet_after(subsystem: &str, name: &str, pci_class: Option<&str>) -> Option<Duration> {
    let is_gpu = |class: &str| u32::from_str_radix(class, 16).is_ok_and(vgpuctl_host::is_gpu_class);
    match subsystem {
        "mdev" => Some(QUIET_AFTER_MDEV),
        "pci" => pci_class.is_none_or(is_gpu).then_some(QUIET_AFTER_DRIVER),
        _ => name.starts_with("nvidia").then_some(QUIET_AFTER_DRIVER),
    }
}

/// A burst of udev events that has not been passed on to the engine yet.
struct UdevEventBurst {
    began: Instant,
    due: Instant,
}

fn quiet_after_event(event: &udev::Event) -> Option<Duration> {
    let class = event
        .property_value("PCI_CLASS")
        .and_then(|class| class.to_str());
    quiet_after(
        event.subsystem()?.to_str()?,
        event.sysname().to_str()?,
        class,
    )
}

fn follow_udev(sockets: &[MonitorSocket; 2], actions: &Sender<EngineAction>) -> io::Result<()> {
    let mut burst: Option<UdevEventBurst> = None;
    loop {
        if burst.take_if(|burst| burst.due <= Instant::now()).is_some()
            && actions.send(EngineAction::Repair).is_err()
        {
            return Ok(());
        }
        let left = burst
            .as_ref()
            .map(|burst| burst.due.saturating_duration_since(Instant::now()));
        let timeout =
            left.and_then(|left| PollTimeout::try_from(left + Duration::from_millis(1)).ok());
        let mut watched = sockets
            .each_ref()
            .map(|socket| PollFd::new(socket.as_fd(), PollFlags::POLLIN));
        match poll(&mut watched, timeout.unwrap_or(PollTimeout::NONE)) {
            Ok(_) | Err(Errno::EINTR) => {}
            Err(errno) => return Err(errno.into()),
        }
        let events = sockets.iter().flat_map(MonitorSocket::iter);
        let mut quiet = events.filter_map(|event| quiet_after_event(&event)).max();
        // A socket has overflowed, and what was lost may have mattered.
        if watched
            .iter()
            .filter_map(PollFd::revents)
            .any(|flags| flags.contains(PollFlags::POLLERR))
        {
            quiet = Some(QUIET_AFTER_DRIVER);
        }
        if let Some(quiet) = quiet {
            let now = Instant::now();
            let burst = burst.get_or_insert(UdevEventBurst {
                began: now,
                due: now,
            });
            burst.due = burst.due.max(now + quiet).min(burst.began + LONGEST_WAIT);
        }
    }
}

/// Forwards the simulator's changes. It also keeps simulated time in step with real time, since
/// simulated time passes only while somebody waits.
fn follow_simulator(sim: &SimHost, mut seen: u64, actions: &Sender<EngineAction>) {
    let mut last = Instant::now();
    loop {
        std::thread::sleep(SIM_TICK);
        let now = Instant::now();
        sim.pause(now - std::mem::replace(&mut last, now));
        let changes = sim.external_change_count();
        if std::mem::replace(&mut seen, changes) != changes
            && actions.send(EngineAction::Repair).is_err()
        {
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
