//! Checks the users and groups that the config names against the host's user database.

use std::sync::mpsc;
use std::time::Duration;

use nix::unistd::{Group, User};

use crate::config::{Account, Config};
use crate::model::Problem;

/// A directory server that does not answer must not hold up a verb.
const LOOKUP_TIMEOUT: Duration = Duration::from_secs(5);

/// Returns a warning for each account that the user database, within the timeout, says does not exist.
pub fn unknown_accounts(config: &Config) -> Vec<Problem> {
    let mut named: Vec<(Account, Problem)> = Vec::new();
    for pool in &config.pools {
        let table = format!("the pool {}", pool.name);
        named.extend(pool.accounts.iter().map(|own| (own.clone(), warning(own, &table).at(&pool.place))));
    }
    let api = &config.settings.api;
    for account in api.administrators.iter().chain(api.readers.iter().flatten()) {
        named.push((account.clone(), warning(account, "[api]")));
    }
    if named.is_empty() {
        return Vec::new();
    }
    let (sender, receiver) = mpsc::channel();
    let look_up = move || {
        let unknown = named.into_iter().filter(|(account, _)| is_unknown(account));
        _ = sender.send(unknown.map(|(_, warning)| warning).collect());
    };
    // If the thread cannot start, the sender is dropped and the wait ends at once.
    _ = std::thread::Builder::new().spawn(look_up);
    receiver.recv_timeout(LOOKUP_TIMEOUT).unwrap_or_else(|_| {
        let message = "the config's users and groups were not checked: the user database did not answer";
        vec![Problem::warning("unknown-account", message, "check that `getent group` works")]
    })
}

/// A number needs no entry, and a lookup that fails says nothing either way.
fn is_unknown(account: &Account) -> bool {
    match account {
        Account::User(name) | Account::Group(name) if name.parse::<u32>().is_ok() => false,
        Account::User(name) => matches!(User::from_name(name), Ok(None)),
        Account::Group(name) => matches!(Group::from_name(name), Ok(None)),
    }
}

fn warning(account: &Account, table: &str) -> Problem {
    let (kind, database, name) = match account {
        Account::User(name) => ("user", "passwd", name),
        Account::Group(name) => ("group", "group", name),
    };
    let message = format!("{table} names the {kind} `{name}`, which does not exist and so lets nobody in");
    let remedy = format!("correct the name or create the {kind}; `getent {database}` lists them");
    Problem::warning("unknown-account", message, remedy)
}
