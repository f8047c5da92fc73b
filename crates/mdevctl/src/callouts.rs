//! The exchange with the callouts about one device: who is asked what, when, and what an answer means.

use serde_json::Value;

use crate::device::Device;
use crate::messages::{Failure, Outcome, fail, warn};
use crate::scripts::{Action, Call, Callout, Capabilities, Event, Reply, Scripts, State, word};

pub struct Exchange<'a> {
    scripts: &'a Scripts<'a>,
    device: &'a Device,
    /// The callout that has taken the device. Until one has, each question goes round them all.
    chosen: Option<Callout>,
    state: State,
}

fn failure_of(reply: &Reply) -> Failure {
    let status = reply
        .status
        .map_or_else(|| "unknown".to_owned(), |status| status.to_string());
    Failure::new(format!(
        "Script '{:?}' failed with status '{status}'",
        reply.path
    ))
}

fn check_support(Callout { path, supports }: &Callout, event: Event, action: Action) -> Outcome {
    if !supports.actions.contains(&action) {
        return fail(format!(
            "Script {path:?} does not support action '{action:?}'"
        ));
    }
    if !supports.events.contains(&event) {
        return fail(format!(
            "Script {path:?} does not support event '{event:?}'"
        ));
    }
    Ok(())
}

impl<'a> Exchange<'a> {
    pub fn new(scripts: &'a Scripts<'a>, device: &'a Device) -> Self {
        Self {
            scripts,
            device,
            chosen: scripts.declared(device),
            state: State::None,
        }
    }

    /// `None` if the device is no callout's.
    fn ask(&mut self, event: Event, action: Action, input: &str) -> Outcome<Option<Reply>> {
        let call = Call {
            device: self.device,
            event,
            action,
            state: self.state,
            input,
        };
        let reply = match &self.chosen {
            Some(callout) => {
                check_support(callout, event, action)?;
                Some(
                    self.scripts
                        .run(&callout.path, &call)
                        .map_err(Failure::new)?,
                )
            }
            None => self.scripts.volunteers(&call).next(),
        };
        let Some(reply) = reply else { return Ok(None) };
        reply.relay_stderr();
        if reply.status.is_some_and(|status| status != 0) {
            return Err(failure_of(&reply));
        }
        // One that declared nothing is taken to know whatever it is asked. That is never `live`.
        self.chosen.get_or_insert_with(|| Callout {
            path: reply.path.clone(),
            supports: Capabilities::all(),
        });
        Ok(Some(reply))
    }

    /// Acts, unless the callout objects. The notifiers hear of it either way.
    pub fn around(
        mut self,
        action: Action,
        force: bool,
        act: impl FnOnce(&mut Self) -> Outcome,
    ) -> Outcome {
        let input = self.device.to_json().to_string();
        let outcome = match self.ask(Event::Pre, action, &input) {
            Err(veto) if !force => Err(veto),
            answer => {
                if let Err(Failure { message, .. }) = answer {
                    let action = word(action);
                    warn(format!(
                        "Forcing operation '{action}' despite callout failure. Error was: {message}"
                    ));
                }
                let outcome = act(&mut self);
                self.state = if outcome.is_ok() {
                    State::Success
                } else {
                    State::Failure
                };
                _ = self.ask(Event::Post, action, &input);
                outcome
            }
        };
        self.scripts.notify(self.device, action, self.state);
        outcome
    }

    /// The attributes of the running device, which only a callout can know. Null if none does.
    pub fn attributes(&mut self) -> Outcome<Value> {
        self.chosen = self.scripts.declared(self.device);
        match self.ask(Event::Get, Action::Attributes, "")? {
            Some(reply) if reply.status.is_none() => Err(failure_of(&reply)),
            Some(reply) if !matches!(reply.stdout.as_str(), "" | "[{}]") => {
                reply.json().map_err(|error| {
                    Failure::caused("Invalid JSON received from callout script", error)
                })
            }
            _ => Ok(Value::Null),
        }
    }

    /// Has the callout bring the running device to this description.
    pub fn modify_live(mut self) -> Outcome {
        let Some(callout) = &self.chosen else {
            return fail(
                "Live modification is not supported for this device type. Changing the device configuration \
                 requires stopping and restarting the device.",
            );
        };
        check_support(callout, Event::Live, Action::Modify)?;
        let outcome = self.ask(
            Event::Live,
            Action::Modify,
            &self.device.to_json().to_string(),
        );
        self.scripts.notify(self.device, Action::Modify, self.state);
        outcome.map(drop)
    }
}
