//! Runs a pool's `start`, `notify` and `stop` hooks. Their command lines come from the config alone, and all
//! else goes in environment variables.

use std::collections::BTreeSet;
use std::sync::{Arc, mpsc};
use std::time::Duration;

use vgpuctl_core::config::PoolConfig;
use vgpuctl_core::model::{Problem, ProblemCode, is_control_character};
use vgpuctl_host::{Host, hostdev_xml};

use super::{Partition, PoolHostContext, PoolRequest};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum PoolHookKind {
    Start,
    NotifyStarted,
    NotifyExpiring,
    NotifyEnding,
    Stop,
}

impl PoolHookKind {
    /// Gives the value of `VGPUCTL_EVENT`.
    fn event(self) -> &'static str {
        match self {
            Self::Start => "start",
            Self::NotifyStarted => "started",
            Self::NotifyExpiring => "expiring",
            Self::NotifyEnding => "ending",
            Self::Stop => "stop",
        }
    }
}

/// One run of a hook for one request, ready to start.
pub struct PoolHookInvocation {
    request: u64,
    kind: PoolHookKind,
    command: Vec<String>,
    variables: Vec<(&'static str, String)>,
    timeout: Duration,
}

#[derive(Clone)]
pub struct PoolHookResult {
    pub request: u64,
    pub kind: PoolHookKind,
    pub failure: Option<Problem>,
}

impl PoolHookInvocation {
    pub fn new(
        kind: PoolHookKind,
        pool: &PoolConfig,
        request: &PoolRequest,
        partition: &Partition,
        context: &PoolHostContext,
    ) -> Self {
        fn lines(items: impl Iterator<Item = String>) -> String {
            let distinct: BTreeSet<String> = items
                .map(|item| item.replace(is_control_character, " "))
                .collect();
            Vec::from_iter(distinct).join("\n")
        }
        let devices = || {
            partition
                .devices
                .iter()
                .filter(|device| !context.has_left_pools(device.gpu))
        };
        let uses: Vec<_> = devices().map(|device| context.use_of(device)).collect();
        let guests = || uses.iter().flat_map(|usage| &usage.guests);
        let ending = request.ending.as_ref();
        let expires = request.expires().unwrap_or_default();
        let stop_at = ending.map_or(expires + pool.grace, |ending| ending.stop_at);
        let guest = request.scheduling.guest.as_ref().filter(|named| {
            // A guest that has never got the devices may be running for another purpose.
            let has_started = !request.progress.awaits_start && !request.progress.has_start_failed;
            let may_be_named = kind != PoolHookKind::Stop
                || has_started
                || guests().any(|guest| guest.name == named.as_str());
            may_be_named && request.check_guest_is_assigned(pool).is_ok()
        });
        let hostdevs =
            devices().map(|device| hostdev_xml(device.device_ref(), device.is_plain_vf()));
        let variables = vec![
            ("VGPUCTL_EVENT", kind.event().to_owned()),
            ("VGPUCTL_POOL", pool.name.to_string()),
            ("VGPUCTL_REQUEST", request.id.to_string()),
            (
                "VGPUCTL_OWNER",
                request.owner.name.replace(is_control_character, " "),
            ),
            ("VGPUCTL_OWNER_ID", request.owner.id.clone()),
            (
                "VGPUCTL_GUEST",
                guest.map(ToString::to_string).unwrap_or_default(),
            ),
            (
                "VGPUCTL_REASON",
                ending
                    .map(|ending| ending.reason.to_string())
                    .unwrap_or_default(),
            ),
            ("VGPUCTL_EXPIRES", expires.to_string()),
            ("VGPUCTL_STOP_AT", stop_at.to_string()),
            ("VGPUCTL_HOSTDEVS", lines(hostdevs)),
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
        let command = match kind {
            PoolHookKind::Start => pool.start.clone(),
            PoolHookKind::NotifyStarted
            | PoolHookKind::NotifyExpiring
            | PoolHookKind::NotifyEnding => pool.notify.clone(),
            PoolHookKind::Stop => pool.stop.clone(),
        };
        Self {
            request: request.id,
            kind,
            command,
            variables,
            timeout: pool.command_deadline,
        }
    }

    /// Makes the result of this run, which has failed if there is a `cause`.
    fn result(&self, cause: Option<String>) -> PoolHookResult {
        let (key, code) = match self.kind {
            PoolHookKind::Start => ("start", ProblemCode::StartFailed),
            PoolHookKind::NotifyStarted
            | PoolHookKind::NotifyExpiring
            | PoolHookKind::NotifyEnding => ("notify", ProblemCode::NotifyFailed),
            PoolHookKind::Stop => ("stop", ProblemCode::StopFailed),
        };
        let failure = cause.map(|cause| {
            Problem::warning(
                code,
                format!("the pool's `{key}` {cause}"),
                "tell the operator",
            )
        });
        PoolHookResult {
            request: self.request,
            kind: self.kind,
            failure,
        }
    }

    fn run(&self, host: &Host) -> PoolHookResult {
        let output = host
            .programs
            .run_command(&self.command, &self.variables, self.timeout);
        self.result(vgpuctl_host::why_failed(output, self.timeout))
    }
}

/// Runs each hook in a thread of its own, so that a slow one holds up nothing but its own hold.
pub struct PoolHookRunner {
    pub running: BTreeSet<u64>,
    /// These hooks have ended, and the pools' state does not have their results yet.
    finished: Vec<PoolHookResult>,
    sender: mpsc::Sender<PoolHookResult>,
    receiver: mpsc::Receiver<PoolHookResult>,
    wake: Arc<dyn Fn() + Send + Sync>,
}

impl PoolHookRunner {
    pub fn new(wake: Arc<dyn Fn() + Send + Sync>) -> Self {
        let (sender, receiver) = mpsc::channel();
        Self {
            running: BTreeSet::new(),
            finished: Vec::new(),
            sender,
            receiver,
            wake,
        }
    }

    pub fn start(&mut self, host: &Host, hook: PoolHookInvocation) {
        self.running.insert(hook.request);
        if !host.uses_worker_processes {
            self.finished.push(hook.run(host));
            return;
        }
        let host = host.clone();
        let sender = self.sender.clone();
        let wake = self.wake.clone();
        let hook = Arc::new(hook);
        let hook_in_thread = hook.clone();
        let run = move || {
            _ = sender.send(hook_in_thread.run(&host));
            wake();
        };
        if let Err(error) = std::thread::Builder::new()
            .name("pool-command".into())
            .spawn(run)
        {
            self.finished
                .push(hook.result(Some(format!("cannot be run: {error}"))));
        }
    }

    pub fn has_results(&self) -> bool {
        !self.finished.is_empty()
    }

    /// Gives the results of the hooks that have ended. It gives them again until `forget_collected`
    /// is called.
    pub fn collect(&mut self) -> Vec<PoolHookResult> {
        self.finished.extend(self.receiver.try_iter());
        for result in &self.finished {
            self.running.remove(&result.request);
        }
        self.finished.clone()
    }

    pub fn forget_collected(&mut self) {
        self.finished.clear();
    }
}
