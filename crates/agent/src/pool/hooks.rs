//! A pool's `notify` and `stop`. Their words come from the config alone, and all else goes in variables.

use std::collections::BTreeSet;
use std::sync::{Arc, mpsc};
use std::time::Duration;

use vgpuctl_core::config::PoolConfig;
use vgpuctl_core::model::{Problem, ProblemCode};
use vgpuctl_host::Host;

use super::{HoldEnding, Partition, PoolContext, PoolRequest};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum HookKind {
    Notify,
    Stop,
}

pub struct HookRun {
    request: u64,
    errand: HookKind,
    words: Vec<String>,
    variables: Vec<(&'static str, String)>,
    limit: Duration,
}

/// The request, what was run for it, and why that failed.
pub type HookResult = (u64, HookKind, Option<Problem>);

impl HookRun {
    pub fn new(
        errand: HookKind,
        pool: &PoolConfig,
        request: &PoolRequest,
        ending: &HoldEnding,
        partition: &Partition,
        sight: &PoolContext,
    ) -> Self {
        fn lines(items: impl Iterator<Item = String>) -> String {
            let distinct: BTreeSet<String> = items
                .map(|item| item.replace(vgpuctl_core::model::is_control_character, " "))
                .collect();
            Vec::from_iter(distinct).join("\n")
        }
        let devices = || {
            partition
                .devices
                .iter()
                .filter(|device| !sight.has_left(device.gpu))
        };
        let uses: Vec<_> = devices().map(|device| sight.use_of(device)).collect();
        let guests = || uses.iter().flat_map(|usage| &usage.guests);
        let variables = vec![
            ("VGPUCTL_POOL", pool.name.to_string()),
            ("VGPUCTL_REQUEST", request.id.to_string()),
            (
                "VGPUCTL_OWNER",
                request
                    .owner
                    .name
                    .replace(vgpuctl_core::model::is_control_character, " "),
            ),
            ("VGPUCTL_OWNER_ID", request.owner.id.clone()),
            ("VGPUCTL_REASON", ending.reason.to_string()),
            ("VGPUCTL_STOP_AT", ending.stop_at.to_string()),
            (
                "VGPUCTL_DEVICES",
                lines(devices().map(|device| device.device_ref().to_string())),
            ),
            (
                "VGPUCTL_GUESTS",
                lines(guests().map(|guest| guest.name.clone())),
            ),
            (
                "VGPUCTL_GUEST_UUIDS",
                lines(guests().filter_map(|guest| Some(guest.uuid?.to_string()))),
            ),
        ];
        let words = if errand == HookKind::Stop {
            &pool.stop
        } else {
            &pool.notify
        }
        .clone();
        Self {
            request: request.id,
            errand,
            words,
            variables,
            limit: pool.command_deadline,
        }
    }

    fn failure(&self, cause: &str) -> HookResult {
        let (key, code) = match self.errand {
            HookKind::Notify => ("notify", ProblemCode::NotifyFailed),
            HookKind::Stop => ("stop", ProblemCode::StopFailed),
        };
        let problem = Problem::warning(
            code,
            format!("the pool's `{key}` {cause}"),
            "tell the operator",
        );
        (self.request, self.errand, Some(problem))
    }

    fn run(&self, host: &Host) -> HookResult {
        match vgpuctl_host::why_failed(
            host.programs
                .run_command(&self.words, &self.variables, self.limit),
            self.limit,
        ) {
            None => (self.request, self.errand, None),
            Some(cause) => self.failure(&cause),
        }
    }
}

/// Each runs in a thread of its own, so that a slow one holds up nothing but its own hold.
pub struct HookRunner {
    pub running: BTreeSet<u64>,
    /// Those that have ended, and that the book does not have yet.
    done: Vec<HookResult>,
    results: (mpsc::Sender<HookResult>, mpsc::Receiver<HookResult>),
    wake: Arc<dyn Fn() + Send + Sync>,
}

impl HookRunner {
    pub fn new(wake: Arc<dyn Fn() + Send + Sync>) -> Self {
        Self {
            running: BTreeSet::new(),
            done: Vec::new(),
            results: mpsc::channel(),
            wake,
        }
    }

    pub fn start(&mut self, host: &Host, chore: HookRun) {
        self.running.insert(chore.request);
        if !host.isolated {
            return self.done.push(chore.run(host));
        }
        let (host, sender, wake, chore) = (
            host.clone(),
            self.results.0.clone(),
            self.wake.clone(),
            Arc::new(chore),
        );
        let own = chore.clone();
        let run = move || {
            _ = sender.send(own.run(&host));
            wake();
        };
        if let Err(error) = std::thread::Builder::new()
            .name("pool-command".into())
            .spawn(run)
        {
            self.done
                .push(chore.failure(&format!("cannot be run: {error}")));
        }
    }

    pub fn has_results(&self) -> bool {
        !self.done.is_empty()
    }

    /// They are given again until they are forgotten.
    pub fn collect(&mut self) -> Vec<HookResult> {
        self.done.extend(self.results.1.try_iter());
        self.done
            .iter()
            .for_each(|(request, ..)| _ = self.running.remove(request));
        self.done.clone()
    }

    pub fn forget_collected(&mut self) {
        self.done.clear();
    }
}
