//! Man pages and shell completions, for packages.

use std::path::Path;

use clap::CommandFactory;
use clap_complete::Shell;

use super::args::Cli;
use crate::host::files;
use crate::model::Problem;

/// Fills a directory that is laid out like `/usr/share`.
pub fn generate(share: &Path) -> Result<(), Problem> {
    // The completion generators do not leave out hidden verbs themselves.
    let all = Cli::command();
    let verbs = all.get_subcommands().filter(|verb| !verb.is_hide_set()).cloned();
    let mut command = clap::Command::new("vgpuctl")
        .version(env!("CARGO_PKG_VERSION"))
        .args(all.get_arguments().cloned())
        .subcommands(verbs);
    let mut write = || {
        for (shell, dir, name) in [
            (Shell::Bash, "bash-completion/completions", "vgpuctl"),
            (Shell::Zsh, "zsh/vendor-completions", "_vgpuctl"),
            (Shell::Fish, "fish/vendor_completions.d", "vgpuctl.fish"),
        ] {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut command, "vgpuctl", &mut script);
            files::replace(&share.join(dir).join(name), &script)?;
        }
        files::make_dir(&share.join("man/man1"))?;
        clap_mangen::generate_to(all.clone(), share.join("man/man1"))
    };
    write().map_err(|error| files::cannot_write(share, &error))
}
