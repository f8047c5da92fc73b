//! The `console` verb.

use serde_json::json;
use vgpuctl_api::client::{self, require_daemon};
use vgpuctl_api::fleet::Caller;
use vgpuctl_core::model::Problem;

use super::VerbContext;
use super::output::{VerbOutput, escape_controls, print_note};
use crate::console::LoopbackConsole;

/// Serves until the process is ended.
pub fn console(context: &VerbContext, port: u16) -> Result<VerbOutput, Vec<Problem>> {
    let root = &context.host.root;
    let caller: Caller = require_daemon(client::get(root, "/v1/caller"))?;
    let console = LoopbackConsole::bind(root, port)?;
    let link = console.link();
    print_note(&format!(
        "The console acts as {}. This link works once, and Ctrl-C ends the console.",
        escape_controls(&caller.name)
    ));
    VerbOutput::success(json!({"link": link}), format!("{link}\n")).print(context.json);
    console.serve()?;
    Ok(VerbOutput::done())
}
