//! `import`.

use serde_json::json;

use super::Context;
use super::args::{ImportVerb, NamedConfig};
use super::output::{Answer, say};
use crate::config::Config;
use crate::host;
use crate::import::{Document, Tool, from_ansible, from_host, from_nvidia_tool};
use crate::model::Problem;
use crate::reconcile::{self, Request};

pub fn import(context: &Context, from: ImportVerb) -> Result<Answer, Problem> {
    let host = &context.host;
    let of_tool = |tool, NamedConfig { file, name }| {
        from_nvidia_tool(tool, &Document::read(&file)?, name, &host.root, &host::discover(host)?)
    };
    let draft = match from {
        ImportVerb::Ansible { file } => from_ansible(&Document::read(&file)?)?,
        ImportVerb::MigParted(config) => of_tool(Tool::MigParted, config)?,
        ImportVerb::VgpuDeviceManager(config) => of_tool(Tool::VgpuDeviceManager, config)?,
        ImportVerb::Host => {
            let report = reconcile::run(host, &Config::default(), &Request::default(), &|_| {});
            let mut draft = from_host(host, report.gpus.iter());
            draft.problems.extend(report.problems);
            draft
        }
    };
    if draft.is_empty() {
        say("there is nothing to put in a config");
    }
    Ok(Answer::new(json!({"config": draft.text()}), draft.text(), draft.problems))
}
