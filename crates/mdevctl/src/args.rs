//! mdevctl's command line. Which options exclude or need one another is part of it: it decides
//! between exit status 1 and 2.

use std::path::PathBuf;

use clap::{ArgGroup, Args, Parser, Subcommand};
use uuid::Uuid;

/// The stand-in behaves as this release does, which is what a caller that asks wants to know.
const VERSION: &str = "1.4.0";
const DETAILS: &str = "This is vgpuctl's stand-in for mdevctl. Unlike the original, it never stops a device that \
                       a process has open, and it warns of a change that vgpuctl will undo.\n\n\
                       Definitions are kept in /etc/mdevctl.d. MDEVCTL_ENV_ROOT names a directory to use in \
                       the place of /, and MDEVCTL_LOG may be error, warn or debug.\n\n\
                       Exit status: 0 done, 1 failed or refused, 2 bad usage.";

/// Define, start, stop and list mediated devices, as mdevctl does
#[derive(Parser)]
#[command(name = "mdevctl", version = VERSION, after_help = DETAILS)]
pub struct MdevctlArgs {
    #[command(subcommand)]
    pub(super) verb: MdevctlVerb,
}

/// Print the running or the defined mdevs, as `mdevctl list` does
#[derive(Parser)]
#[command(name = "lsmdev", version = VERSION)]
pub struct LsmdevArgs {
    #[command(flatten)]
    pub list: ListArgs,
}

#[derive(Subcommand)]
pub enum MdevctlVerb {
    /// Write a definition, without starting its mdev
    Define(DefineArgs),
    /// Delete a definition, without stopping its mdev
    Undefine {
        /// The mdev
        #[arg(short, long)]
        uuid: Uuid,
        /// Only under this parent [default: under every one]
        #[arg(short, long)]
        parent: Option<String>,
        #[command(flatten)]
        force: ForceFlag,
    },
    /// Edit a definition or, through a callout, a running mdev
    Modify(ModifyArgs),
    /// Create an mdev, from its definition or from a parent and a type
    Start(StartArgs),
    /// Remove an mdev, unless a process has it open
    Stop {
        /// The mdev
        #[arg(short, long)]
        uuid: Uuid,
        #[command(flatten)]
        force: ForceFlag,
    },
    /// Print the running or the defined mdevs
    List(ListArgs),
    /// Print the types that each parent offers
    Types {
        /// Only this parent's
        #[arg(short, long)]
        parent: Option<String>,
        /// Print JSON
        #[arg(long)]
        dumpjson: bool,
    },
    /// For udev: create the mdevs that are defined as `auto` on a parent
    #[command(hide = true)]
    StartParentMdevs { parent: String },
}

#[derive(Args)]
pub struct ForceFlag {
    /// Go ahead though a callout objects
    #[arg(short, long)]
    pub force: bool,
}

#[derive(Args)]
pub struct DefineArgs {
    /// The mdev; a running one supplies its parent and type [default: a new UUID, which is printed]
    #[arg(short, long, required_unless_present = "parent")]
    pub uuid: Option<Uuid>,
    /// Have udev start it when its parent appears
    #[arg(short, long)]
    pub auto: bool,
    /// The device that it is cut from, such as 0000:17:00.4
    #[arg(short, long, required_unless_present = "uuid")]
    pub parent: Option<String>,
    /// Such as nvidia-700
    #[arg(id = "type", short, long)]
    pub kind: Option<String>,
    /// Take the type, start mode and attributes from this file
    #[arg(long, conflicts_with_all = ["type", "auto"])]
    pub jsonfile: Option<PathBuf>,
    #[command(flatten)]
    pub force: ForceFlag,
}

#[derive(Args)]
#[command(group = ArgGroup::new("edit").required(true).args(["auto", "manual", "addattr", "delattr", "jsonfile"]))]
pub struct ModifyArgs {
    /// The mdev
    #[arg(short, long)]
    pub uuid: Uuid,
    /// Its parent, if it is defined under several or --jsonfile is given
    #[arg(short, long)]
    pub parent: Option<String>,
    /// Also give it this type
    #[arg(id = "type", short, long)]
    pub kind: Option<String>,
    /// Add an attribute: a file in the mdev's sysfs directory, written after each start
    #[arg(long, requires = "value", value_name = "attr_name")]
    pub addattr: Option<String>,
    /// Drop an attribute
    #[arg(long)]
    pub delattr: bool,
    /// Where to add or drop, from 0 [default: at the end]
    #[arg(short, long)]
    pub index: Option<u32>,
    /// What to write to the added attribute
    #[arg(
        long,
        requires = "addattr",
        conflicts_with = "delattr",
        value_name = "attr_value"
    )]
    pub value: Option<String>,
    /// Have udev start it when its parent appears
    #[arg(short, long, conflicts_with_all = ["index", "value"])]
    pub auto: bool,
    /// Leave starting it to `start`
    #[arg(short, long, conflicts_with_all = ["index", "value"])]
    pub manual: bool,
    /// Have a callout apply --jsonfile to the running mdev
    #[arg(short, long, requires = "jsonfile", conflicts_with_all = ["type", "index", "value"])]
    pub live: bool,
    /// With --live, write the definition as well
    #[arg(short, long)]
    pub defined: bool,
    /// Replace the whole definition with this file's
    #[arg(long, conflicts_with_all = ["type", "index", "value"])]
    pub jsonfile: Option<PathBuf>,
    #[command(flatten)]
    pub force: ForceFlag,
}

#[derive(Args)]
pub struct StartArgs {
    /// The mdev [default: a new UUID, which is printed]
    #[arg(short, long, required_unless_present = "parent")]
    pub uuid: Option<Uuid>,
    /// Its parent, unless it has exactly one definition
    #[arg(short, long, required_unless_present = "uuid")]
    pub parent: Option<String>,
    /// Its type, if it has no definition
    #[arg(id = "type", short, long)]
    pub kind: Option<String>,
    /// Take the type and attributes from this file
    #[arg(long, conflicts_with = "type")]
    pub jsonfile: Option<PathBuf>,
    #[command(flatten)]
    pub force: ForceFlag,
}

#[derive(Args)]
pub struct ListArgs {
    /// The definitions instead of the running mdevs
    #[arg(short, long)]
    pub defined: bool,
    /// Print JSON; with --uuid and one match, in the form that --jsonfile takes
    #[arg(long)]
    pub dumpjson: bool,
    /// With their attributes
    #[arg(short, long)]
    pub verbose: bool,
    /// Only this mdev
    #[arg(short, long)]
    pub uuid: Option<Uuid>,
    /// Only this parent's
    #[arg(short, long)]
    pub parent: Option<String>,
}
