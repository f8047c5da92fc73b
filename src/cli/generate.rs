//! Man pages and shell completions, for packages.

use std::path::Path;

use clap_complete::Shell;
use vgpuctl_core::model::Problem;
use vgpuctl_host::files;

/// Fills a directory that is laid out like `/usr/share`.
pub fn generate(share: &Path) -> Result<(), Problem> {
    // The completion generators do not leave out hidden verbs themselves.
    let all = super::help::documented_command();
    let verbs = all
        .get_subcommands()
        .filter(|verb| !verb.is_hide_set())
        .cloned();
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
    write().map_err(files::write_problem(share))
}

/// Does the same for the package that provides `mdevctl`, with all its verbs on one page.
pub fn for_mdevctl(share: &Path) -> Result<(), Problem> {
    let write = |mut command: clap::Command| {
        let name = command.get_name().to_owned();
        let mut script = Vec::new();
        let mut page = Vec::new();
        let man = clap_mangen::Man::new(command.clone()).section("8");
        man.render_title(&mut page)?;
        man.render_name_section(&mut page)?;
        man.render_synopsis_section(&mut page)?;
        man.render_options_section(&mut page)?;
        for verb in command.get_subcommands().filter(|verb| !verb.is_hide_set()) {
            let man = clap_mangen::Man::new(verb.clone());
            let mut text = Vec::new();
            man.render_description_section(&mut text)?;
            man.render_options_section(&mut text)?;
            let heading = format!(".SH {}", verb.get_name().to_uppercase());
            let text = String::from_utf8_lossy(&text).replace(".SH DESCRIPTION", &heading);
            page.extend(text.replace(".SH OPTIONS", ".PP").bytes());
        }
        if command.get_after_help().is_some() {
            man.render_extra_section(&mut page)?;
        }
        files::replace(&share.join(format!("man/man8/{name}.8")), &page)?;
        clap_complete::generate(Shell::Bash, &mut command, &name, &mut script);
        files::replace(
            &share.join("bash-completion/completions").join(name),
            &script,
        )
    };
    vgpuctl_mdevctl::commands()
        .into_iter()
        .try_for_each(write)
        .map_err(files::write_problem(share))
}
