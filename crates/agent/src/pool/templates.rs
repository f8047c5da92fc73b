//! Templates: saved requests, with the fields of EGS's GPR templates. Every user of a pool sees them all.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use vgpuctl_core::model::{Name, Problem, ProblemCode};

use super::state::note;
use super::{Owner, PoolState, RequestTerms, User};
use crate::pool::admission::{bad_value, check_size, check_terms, check_text};

const MAX_OF_A_USER: usize = 256;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Template {
    pub name: Name,
    pub owner: Owner,
    /// It stands for the pool of that name, if there is one.
    pub cluster: String,
    /// Kept, and of no effect: there is one host to choose from.
    pub instance_type: String,
    pub nodes: u32,
    pub size: u32,
    pub shape: String,
    /// 0 is a whole GPU.
    pub memory_gb: u32,
    pub terms: RequestTerms,
    /// Otherwise the idle timeout is only kept.
    pub enforces_idle_timeout: bool,
}

impl Template {
    fn check(&self) -> Result<(), Problem> {
        [
            ("clusterName", &self.cluster),
            ("instanceType", &self.instance_type),
            ("gpuShape", &self.shape),
        ]
        .into_iter()
        .try_for_each(|(key, text)| check_text(key, text))?;
        check_size(self.size)?;
        check_terms(&self.terms)?;
        if self.nodes == 0 {
            Err(bad_value("`numberOfGPUNodes` is 0", "write 1"))
        } else {
            Ok(())
        }
    }

    pub fn idle_timeout(&self) -> Option<Duration> {
        self.terms
            .idle_timeout
            .filter(|_| self.enforces_idle_timeout)
    }
}

pub fn find<'a>(book: &'a PoolState, name: &Name) -> Result<&'a Template, Problem> {
    let absent = || {
        Problem::invalid(
            ProblemCode::NotFound,
            format!("there is no template {name}"),
            "`vgpuctl template list` shows them",
        )
    };
    book.templates.get(name).ok_or_else(absent)
}

fn own<'a>(book: &'a PoolState, user: &User, name: &Name) -> Result<&'a Template, Problem> {
    let refusal = || {
        Problem::failed(
            ProblemCode::Forbidden,
            format!("template {name} is another user's"),
            "save yours under another name",
        )
    };
    Some(find(book, name)?)
        .filter(|template| user.may_see(&template.owner))
        .ok_or_else(refusal)
}

fn log(book: &mut PoolState, owner: &Owner, user: &User, name: &Name, change: &str) {
    book.notes.push(note(
        owner,
        Some(&user.owner),
        "template",
        format!("template {name}: {change}"),
    ));
}

/// No pool need fit it yet.
pub fn create(book: &mut PoolState, user: &User, template: Template) -> Result<(), Problem> {
    template.check()?;
    let name = template.name.clone();
    if book.templates.contains_key(&name) {
        return Err(Problem::invalid(
            ProblemCode::NameTaken,
            format!("template {name} already exists"),
            "update it, or choose another name",
        ));
    }
    if book
        .templates
        .values()
        .filter(|other| other.owner.id == user.owner.id)
        .count()
        >= MAX_OF_A_USER
    {
        return Err(Problem::failed(
            ProblemCode::TooMany,
            format!("you have {MAX_OF_A_USER} templates"),
            "delete some",
        ));
    }
    log(book, &user.owner, user, &name, "create");
    book.templates.insert(name, template);
    Ok(())
}

/// Requests that were made from it stay as they are.
pub fn update(book: &mut PoolState, user: &User, template: Template) -> Result<(), Problem> {
    template.check()?;
    let owner = own(book, user, &template.name)?.owner.clone();
    log(book, &owner, user, &template.name, "update");
    book.templates
        .insert(template.name.clone(), Template { owner, ..template });
    Ok(())
}

pub fn delete(book: &mut PoolState, user: &User, name: &Name) -> Result<(), Problem> {
    let owner = own(book, user, name)?.owner.clone();
    log(book, &owner, user, name, "delete");
    book.templates.remove(name);
    Ok(())
}
