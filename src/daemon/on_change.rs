//! Runs `on_change` beside the engine, so that a slow restart of nova-compute holds up no repair.

use std::io;
use std::sync::mpsc;

use vgpuctl_core::config::NovaSettings;
use vgpuctl_host::Host;
use vgpuctl_nova::file_sync;

use super::journal;

pub struct OnChangeRunner(mpsc::Sender<NovaSettings>);

impl OnChangeRunner {
    pub fn start(host: Host) -> io::Result<Self> {
        let (sender, queue) = mpsc::channel();
        let serve = move || {
            while let Ok(first) = queue.recv() {
                let settings = queue.try_iter().last().unwrap_or(first);
                match file_sync::run_on_change(&host, &settings, &|_| {}) {
                    Ok(true) => tracing::info!("`on_change` has succeeded"),
                    Ok(false) => {}
                    Err(problem) => journal::log(None, &problem),
                }
            }
        };
        super::spawn_thread("on-change", serve)?;
        Ok(Self(sender))
    }

    pub fn run(&self, settings: NovaSettings) {
        _ = self.0.send(settings);
    }
}
