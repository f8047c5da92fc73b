//! Names local users for the history.

use nix::unistd::{Uid, User};

/// Returns the user's name. A lookup can take as long as the directory service does, so root's name
/// is not looked up.
pub fn user_name(uid: Uid) -> String {
    if uid.is_root() {
        return "root".to_owned();
    }
    match User::from_uid(uid) {
        Ok(Some(user)) => user.name,
        _ => format!("uid {uid}"),
    }
}

/// Returns a process's login uid, which the kernel keeps and only root can change.
pub fn login_of(pid: i32) -> Option<Uid> {
    let text = std::fs::read_to_string(format!("/proc/{pid}/loginuid")).ok()?;
    text.trim()
        .parse::<u32>()
        .ok()
        .filter(|login| *login != u32::MAX)
        .map(Uid::from_raw)
}

/// Returns a name such as `alice`, or `alice as root` after sudo.
pub fn name_of(uid: Uid, login: Option<Uid>) -> String {
    match login.filter(|login| *login != uid) {
        Some(login) => format!("{} as {}", user_name(login), user_name(uid)),
        None => user_name(uid),
    }
}
