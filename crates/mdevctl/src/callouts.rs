//! The exchange with the callouts about one device: who is asked what, when, and what an answer
//! means.

use serde_json::Value;

use crate::device::Mdev;
use crate::messages::{MdevctlError, MdevctlResult, fail, warn};
use crate::scripts::{
    CalloutAction, CalloutActionOutcome, CalloutCapabilities, CalloutEvent, CalloutInvocation,
    CalloutOutput, CalloutRunner, CalloutScript, protocol_word,
};

/// The calls to the callouts for one action on one mdev.
pub struct CalloutSession<'a> {
    scripts: &'a CalloutRunner<'a>,
    device: &'a Mdev,
    /// This callout has taken the device. Until one has, each question goes to all of them.
    chosen: Option<CalloutScript>,
    state: CalloutActionOutcome,
}

fn script_error(reply: &CalloutOutput) -> MdevctlError {
    let status = reply
        .status
        .map_or_else(|| "unknown".to_owned(), |status| status.to_string());
    MdevctlError::new(format!(
        "Script '{:?}' failed with status '{status}'",
        reply.path
    ))
}

fn check_support(
    CalloutScript { path, supports }: &CalloutScript,
    event: CalloutEvent,
    action: CalloutAction,
) -> MdevctlResult {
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

impl<'a> CalloutSession<'a> {
    pub fn new(scripts: &'a CalloutRunner<'a>, device: &'a Mdev) -> Self {
        Self {
            scripts,
            device,
            chosen: scripts.declared_callout(device),
            state: CalloutActionOutcome::None,
        }
    }

    /// Sends an event to the device's callout. The result is `None` if no callout takes the device.
    fn ask(
        &mut self,
        event: CalloutEvent,
        action: CalloutAction,
        input: &str,
    ) -> MdevctlResult<Option<CalloutOutput>> {
        let call = CalloutInvocation {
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
                        .map_err(MdevctlError::new)?,
                )
            }
            None => self.scripts.accepting_callouts(&call).next(),
        };
        let Some(reply) = reply else { return Ok(None) };
        reply.relay_stderr();
        if reply.status.is_some_and(|status| status != 0) {
            return Err(script_error(&reply));
        }
        // A callout that declared nothing is taken to know whatever it is asked. That is never
        // `live`.
        self.chosen.get_or_insert_with(|| CalloutScript {
            path: reply.path.clone(),
            supports: CalloutCapabilities::all(),
        });
        Ok(Some(reply))
    }

    /// Runs `act` between the `pre` and `post` events, unless the callout objects. The notifiers
    /// are told either way.
    pub fn run_with_callouts(
        mut self,
        action: CalloutAction,
        force: bool,
        act: impl FnOnce(&mut Self) -> MdevctlResult,
    ) -> MdevctlResult {
        let input = self.device.to_json().to_string();
        let outcome = match self.ask(CalloutEvent::Pre, action, &input) {
            Err(veto) if !force => Err(veto),
            answer => {
                if let Err(MdevctlError { message, .. }) = answer {
                    let action = protocol_word(action);
                    warn(format!(
                        "Forcing operation '{action}' despite callout failure. Error was: {message}"
                    ));
                }
                let outcome = act(&mut self);
                self.state = if outcome.is_ok() {
                    CalloutActionOutcome::Success
                } else {
                    CalloutActionOutcome::Failure
                };
                _ = self.ask(CalloutEvent::Post, action, &input);
                outcome
            }
        };
        self.scripts.notify(self.device, action, self.state);
        outcome
    }

    /// Returns the attributes of the running device, which only a callout can know. The result is
    /// null if none does.
    pub fn attributes(&mut self) -> MdevctlResult<Value> {
        self.chosen = self.scripts.declared_callout(self.device);
        match self.ask(CalloutEvent::Get, CalloutAction::Attributes, "")? {
            Some(reply) if reply.status.is_none() => Err(script_error(&reply)),
            Some(reply) if !matches!(reply.stdout.as_str(), "" | "[{}]") => {
                reply.json().map_err(|error| {
                    MdevctlError::caused("Invalid JSON received from callout script", error)
                })
            }
            _ => Ok(Value::Null),
        }
    }

    /// Has the callout bring the running device to this description.
    pub fn modify_live(mut self) -> MdevctlResult {
        let Some(callout) = &self.chosen else {
            return fail(
                "Live modification is not supported for this device type. Changing the device configuration \
                 requires stopping and restarting the device.",
            );
        };
        check_support(callout, CalloutEvent::Live, CalloutAction::Modify)?;
        let outcome = self.ask(
            CalloutEvent::Live,
            CalloutAction::Modify,
            &self.device.to_json().to_string(),
        );
        self.scripts
            .notify(self.device, CalloutAction::Modify, self.state);
        outcome.map(drop)
    }
}
