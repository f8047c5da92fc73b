//! Templates: saved requests, with the fields of EGS's GPR templates. Every user of a pool sees
//! them all.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use vgpuctl_core::model::{ObjectName, Problem, ProblemCode};

use super::state::history_entry;
use super::{AuthenticatedUser, PoolState, RequestSchedulingOptions, ResourceOwner};
use crate::pool::admission::{bad_value, check_scheduling, check_size, check_text};

const MAX_TEMPLATES_PER_USER: usize = 256;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct RequestTemplate {
    pub name: ObjectName,
    pub owner: ResourceOwner,
    /// The cluster stands for the pool of that name, if there is one.
    pub cluster: String,
    /// The instance type is stored but has no effect, since there is one host to choose from.
    pub instance_type: String,
    pub nodes: u32,
    pub size: u32,
    pub shape: String,
    /// A value of 0 asks for a whole GPU.
    pub memory_gb: u32,
    #[serde(rename = "terms")]
    pub scheduling: RequestSchedulingOptions,
    /// If this is false, the idle timeout is stored but has no effect.
    pub enforces_idle_timeout: bool,
}

impl RequestTemplate {
    fn check(&self) -> Result<(), Problem> {
        check_text("clusterName", &self.cluster)?;
        check_text("instanceType", &self.instance_type)?;
        check_text("gpuShape", &self.shape)?;
        check_size(self.size)?;
        check_scheduling(&self.scheduling)?;
        if self.nodes == 0 {
            Err(bad_value("`numberOfGPUNodes` is 0", "write 1"))
        } else {
            Ok(())
        }
    }

    pub fn idle_timeout(&self) -> Option<Duration> {
        if self.enforces_idle_timeout {
            self.scheduling.idle_timeout
        } else {
            None
        }
    }
}

pub fn find<'a>(state: &'a PoolState, name: &ObjectName) -> Result<&'a RequestTemplate, Problem> {
    let absent = || {
        Problem::invalid(
            ProblemCode::NotFound,
            format!("there is no template {name}"),
            "`vgpuctl template list` shows them",
        )
    };
    state.templates.get(name).ok_or_else(absent)
}

/// Gives the owner of a template that the user may change.
fn owner_if_permitted(
    state: &PoolState,
    user: &AuthenticatedUser,
    name: &ObjectName,
) -> Result<ResourceOwner, Problem> {
    let owner = &find(state, name)?.owner;
    if !user.may_see(owner) {
        return Err(Problem::failed(
            ProblemCode::Forbidden,
            format!("template {name} is another user's"),
            "save yours under another name",
        ));
    }
    Ok(owner.clone())
}

fn add_history(
    state: &mut PoolState,
    owner: &ResourceOwner,
    user: &AuthenticatedUser,
    name: &ObjectName,
    change: &str,
) {
    state.history.push(history_entry(
        owner,
        Some(&user.owner),
        "template",
        format!("template {name}: {change}"),
    ));
}

/// Saves a new template. No pool need fit it yet.
pub fn create(
    state: &mut PoolState,
    user: &AuthenticatedUser,
    template: RequestTemplate,
) -> Result<(), Problem> {
    template.check()?;
    let name = template.name.clone();
    if state.templates.contains_key(&name) {
        return Err(Problem::invalid(
            ProblemCode::NameTaken,
            format!("template {name} already exists"),
            "update it, or choose another name",
        ));
    }
    if state
        .templates
        .values()
        .filter(|other| other.owner.id == user.owner.id)
        .count()
        >= MAX_TEMPLATES_PER_USER
    {
        return Err(Problem::failed(
            ProblemCode::TooMany,
            format!("you have {MAX_TEMPLATES_PER_USER} templates"),
            "delete some",
        ));
    }
    add_history(state, &user.owner, user, &name, "create");
    state.templates.insert(name, template);
    Ok(())
}

/// Replaces a template. Requests that were made from it stay as they are.
pub fn update(
    state: &mut PoolState,
    user: &AuthenticatedUser,
    template: RequestTemplate,
) -> Result<(), Problem> {
    template.check()?;
    let owner = owner_if_permitted(state, user, &template.name)?;
    add_history(state, &owner, user, &template.name, "update");
    state
        .templates
        .insert(template.name.clone(), RequestTemplate { owner, ..template });
    Ok(())
}

pub fn delete(
    state: &mut PoolState,
    user: &AuthenticatedUser,
    name: &ObjectName,
) -> Result<(), Problem> {
    let owner = owner_if_permitted(state, user, name)?;
    add_history(state, &owner, user, name, "delete");
    state.templates.remove(name);
    Ok(())
}
