//! Checks the users and groups that the config names against the host's user database.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::mpsc;
use std::time::Duration;

use nix::unistd::{Group, User};
use vgpuctl_core::config::{Config, LocalAccount};
use vgpuctl_core::model::{Problem, ProblemCode};

/// A directory server that does not answer must not hold up a verb.
const LOOKUP_TIMEOUT: Duration = Duration::from_secs(5);
/// A lookup that hangs keeps its thread, so a daemon that is reloaded often must not start one each
/// time.
const MAX_LOOKUPS: usize = 4;

static RUNNING_LOOKUPS: AtomicUsize = AtomicUsize::new(0);

/// Returns a warning for each account that the user database, within the timeout, says does not
/// exist.
pub fn unknown_accounts(config: &Config) -> Vec<Problem> {
    let (sender, receiver) = mpsc::channel();
    report_unknown_accounts(config, move |warnings| _ = sender.send(warnings));
    receiver
        .recv_timeout(LOOKUP_TIMEOUT)
        .unwrap_or_else(|_| vec![unchecked_warning()])
}

/// Returns at once, and gives `report` those warnings when the user database has answered.
pub fn report_unknown_accounts(
    config: &Config,
    report: impl FnOnce(Vec<Problem>) + Send + 'static,
) {
    let named = named_accounts(config);
    if named.is_empty() {
        report(Vec::new());
        return;
    }
    if RUNNING_LOOKUPS.load(Ordering::Relaxed) >= MAX_LOOKUPS {
        report(vec![unchecked_warning()]);
        return;
    }
    let look_up = move || {
        RUNNING_LOOKUPS.fetch_add(1, Ordering::Relaxed);
        let unknown = named.into_iter().filter(|(account, _)| is_unknown(account));
        let warnings = unknown.map(|(_, warning)| warning).collect();
        RUNNING_LOOKUPS.fetch_sub(1, Ordering::Relaxed);
        report(warnings);
    };
    // If the thread cannot start, `report` is dropped, which ends a wait for it.
    _ = std::thread::Builder::new()
        .name("accounts".into())
        .spawn(look_up);
}

/// Gives each account with the warning that is due if it does not exist.
fn named_accounts(config: &Config) -> Vec<(LocalAccount, Problem)> {
    let mut named = Vec::new();
    for pool in &config.pools {
        let table = format!("the pool {}", pool.name);
        let with_guests = pool
            .guests
            .iter()
            .flat_map(|assignment| &assignment.accounts);
        for account in pool
            .accounts
            .iter()
            .chain(&pool.evictors)
            .chain(with_guests)
        {
            named.push((
                account.clone(),
                unknown_warning(account, &table).at(&pool.location),
            ));
        }
    }
    let api = &config.settings.api;
    let readers = api.readers.iter().flatten();
    for account in api.administrators.iter().chain(readers) {
        named.push((account.clone(), unknown_warning(account, "[api]")));
    }
    named
}

fn unchecked_warning() -> Problem {
    let message =
        "the config's users and groups were not checked: the user database did not answer";
    Problem::warning(
        ProblemCode::UnknownAccount,
        message,
        "check that `getent group` works",
    )
}

/// A number needs no entry, and a lookup that fails says nothing either way.
fn is_unknown(account: &LocalAccount) -> bool {
    match account {
        LocalAccount::User(name) | LocalAccount::Group(name) if name.parse::<u32>().is_ok() => {
            false
        }
        LocalAccount::User(name) => matches!(User::from_name(name), Ok(None)),
        LocalAccount::Group(name) => matches!(Group::from_name(name), Ok(None)),
    }
}

fn unknown_warning(account: &LocalAccount, table: &str) -> Problem {
    let (noun, database, name) = match account {
        LocalAccount::User(name) => ("user", "passwd", name),
        LocalAccount::Group(name) => ("group", "group", name),
    };
    let message =
        format!("{table} names the {noun} `{name}`, which does not exist and so lets nobody in");
    let remedy = format!("correct the name or create the {noun}; `getent {database}` lists them");
    Problem::warning(ProblemCode::UnknownAccount, message, remedy)
}
