//! The one thread that has GPUs changed. Signals and HTTP only queue actions for it.

use std::io;
use std::sync::mpsc;

use tokio::sync::mpsc::UnboundedSender;

use super::api::{ApplyRequest, Message};
use crate::config::{Config, Source};
use crate::host::Host;
use crate::model::Problem;
use crate::reconcile::{self, Intent, Report, Request};

pub enum Action {
    Reload,
    Apply(ApplyRequest, UnboundedSender<Message>),
}

pub struct Engine {
    host: Host,
    source: Source,
}

impl Engine {
    pub fn start(host: Host, source: Source) -> io::Result<mpsc::Sender<Action>> {
        let (sender, actions) = mpsc::channel();
        let engine = Self { host, source };
        std::thread::Builder::new()
            .name("engine".into())
            .spawn(move || actions.iter().for_each(|action| engine.act(action)))?;
        Ok(sender)
    }

    fn act(&self, action: Action) {
        match action {
            Action::Reload => drop(self.apply(&ApplyRequest::default(), None)),
            Action::Apply(request, client) => {
                _ = client.send(Message::Report(self.apply(&request, Some(&client))))
            }
        }
    }

    fn apply(&self, asked: &ApplyRequest, client: Option<&UnboundedSender<Message>>) -> Report {
        if asked.config_files.as_ref().is_some_and(|theirs| *theirs != self.source.identity()) {
            let message = format!("the daemon is running, and its config is {}", self.source);
            return Report::of_problem(Problem::invalid(
                "other-config",
                message,
                "leave out --config, or stop the daemon first",
            ));
        }
        let config = Config::load(&self.source);
        let request = Request {
            intent: Intent::Apply,
            gpus: asked.gpus.clone(),
            ignore_stopped: asked.ignore_stopped_guests,
        };
        let report = reconcile::run(&self.host, &config, &request, &|event| {
            tracing::info!("{event}");
            client.into_iter().for_each(|client| _ = client.send(Message::Event(event.clone())));
        });
        for problem in report.all_problems() {
            let place = problem.places.first().map(|place| format!("{place}: ")).unwrap_or_default();
            match problem.is_error() {
                true => tracing::error!("{place}{} ({})", problem.message, problem.remedy),
                false => tracing::warn!("{place}{} ({})", problem.message, problem.remedy),
            }
        }
        if config.is_absent() {
            tracing::info!("no config in {}", self.source);
        }
        tracing::info!("{}", report.summary());
        report
    }
}
