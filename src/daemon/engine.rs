//! The one thread that has GPUs changed. Signals, udev and HTTP only queue actions for it.

use std::collections::VecDeque;
use std::io;
use std::sync::Arc;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use tokio::sync::mpsc::UnboundedSender;
use uuid::Uuid;

use super::api::{ApplyRequest, Message};
use super::journal::Journal;
use super::on_change::OnChange;
use super::service::Service;
use crate::config::{Config, Source};
use crate::host::Host;
use crate::model::Problem;
use crate::nova::follow;
use crate::reconcile::{Event, Intent, Progress, Report, Request, Vigil};

pub type Client = UnboundedSender<Message>;

pub enum Action {
    /// Reads the config again.
    Apply(ApplyRequest, Option<Client>),
    /// Something has happened to a GPU, or may have. If all of it is that mdevs were removed, these are they.
    Repair(Vec<Uuid>),
    /// A pause has begun or ended.
    Recheck(Client),
    /// Answered, by dropping the sender, once no run is in progress. None is begun afterwards.
    Stop(tokio::sync::oneshot::Sender<()>),
}

pub struct Engine {
    host: Host,
    source: Source,
    service: Arc<Service>,
    vigil: Vigil,
    journal: Journal,
    on_change: OnChange,
    /// When to run again if nothing happens, on the host's clock.
    due: Duration,
}

impl Engine {
    pub fn new(host: Host, source: Source, config: Config, service: Arc<Service>) -> io::Result<Self> {
        let (vigil, on_change) = (Vigil::new(host.clone(), config), OnChange::start(host.clone())?);
        Ok(Self { host, source, service, vigil, on_change, journal: Journal::default(), due: Duration::ZERO })
    }

    pub fn start(self, actions: mpsc::Receiver<Action>) -> io::Result<()> {
        std::thread::Builder::new().name("engine".into()).spawn(move || self.serve(&actions)).map(drop)
    }

    fn serve(mut self, actions: &mpsc::Receiver<Action>) {
        self.repair(true, None);
        let mut queue = VecDeque::new();
        loop {
            queue.extend(actions.try_iter());
            // A stop goes before whatever else is waiting.
            let stop = queue.iter().position(|action| matches!(action, Action::Stop(_)));
            match queue.remove(stop.unwrap_or(0)) {
                Some(Action::Stop(stopped)) => return drop(stopped),
                Some(action) => self.act(action),
                None => match self.time_left().map(|left| actions.recv_timeout(left)) {
                    None => self.repair(false, None),
                    Some(Ok(action)) => queue.push_back(action),
                    Some(Err(RecvTimeoutError::Timeout)) => {}
                    Some(Err(RecvTimeoutError::Disconnected)) => return,
                },
            }
        }
    }

    pub(super) fn act(&mut self, action: Action) {
        match action {
            Action::Apply(request, client) => self.apply(&request, client.as_ref()),
            Action::Recheck(client) => self.repair(true, Some(&client)),
            Action::Repair(removed) => self.mend(&removed),
            Action::Stop(_) => {}
        }
    }

    fn mend(&mut self, removed: &[Uuid]) {
        // If a run is due already, more has happened than that.
        if !removed.is_empty() && self.time_left().is_some() {
            self.service.expect_progress(self.vigil.config().settings.host.deadline());
            self.vigil.mend(removed, &|event| {
                Journal::event(&event);
                self.service.progress(&event);
            });
        }
        self.due = Duration::ZERO;
    }

    pub(super) fn repair(&mut self, afresh: bool, client: Option<&Client>) {
        self.run(afresh, client, |vigil, progress| vigil.repair(afresh, progress));
    }

    /// `None` if a run is due.
    pub(super) fn time_left(&self) -> Option<Duration> {
        self.due.checked_sub(self.host.kernel.now()).filter(|left| !left.is_zero())
    }

    fn apply(&mut self, asked: &ApplyRequest, client: Option<&Client>) {
        if asked.config_files.as_ref().is_some_and(|theirs| *theirs != self.source.identity()) {
            let message = format!("the daemon is running, and its config is {}", self.source);
            let problem =
                Problem::invalid("other-config", message, "leave out --config, or stop the daemon first");
            return tell(client, Message::Report(Report::of_problem(problem)));
        }
        let config = Config::load(&self.source);
        let (gpus, ignore_stopped) = (asked.gpus.clone(), asked.ignore_stopped_guests);
        let request = Request { intent: Intent::Apply, gpus, ignore_stopped, unasked: None };
        self.service.expect_progress(config.settings.host.deadline());
        self.run(true, client, |vigil, progress| vigil.apply(config, &request, progress));
        // The other GPUs have not been looked at, and the status line is about them all.
        if !request.gpus.is_empty() {
            self.due = Duration::ZERO;
        }
    }

    /// Someone is `listening` if the run is no matter of routine, and then all of it is logged.
    fn run(
        &mut self,
        listening: bool,
        client: Option<&Client>,
        run: impl FnOnce(&mut Vigil, Progress<'_>) -> Report,
    ) {
        let (service, began) = (&*self.service, self.host.kernel.now());
        service.expect_progress(self.vigil.config().settings.host.deadline());
        let progress = |event: Event| {
            Journal::event(&event);
            service.progress(&event);
            tell(client, Message::Event(event));
        };
        let mut report = run(&mut self.vigil, &progress);
        let config = self.vigil.config();
        follow::update(&self.host, config, &mut report, &progress);
        let mut status = report.summary();
        if config.is_absent() {
            status += &format!("; no config in {}", self.source);
        }
        self.journal.report(&report, &status, listening);
        service.idle(&status);
        let poll = self.host.kernel.now() + config.settings.poll();
        self.due = self.vigil.next_due(began).map_or(poll, |due| due.min(poll));
        // One that failed is not run again at every poll.
        let may_run = !report.paused
            && (listening || !report.files.is_empty() || follow::has_unseen_vfs(&self.host, &report));
        tell(client, Message::Report(report));
        service.ready();
        // Only now: a unit that it restarts is ordered after ours, and waits for the start or the reload to end.
        if let Some(settings) = follow::due(&self.host, config).filter(|_| may_run) {
            self.on_change.run(settings.clone());
        }
    }
}

/// A client that has gone away does not stop the run.
fn tell(client: Option<&Client>, message: Message) {
    if let Some(client) = client {
        _ = client.send(message);
    }
}
