//! What to call a local user.

use nix::unistd::{Uid, User};

/// A name can take as long as the directory service does, so root's is not looked up.
pub fn user_name(uid: Uid) -> String {
    match uid.is_root() {
        true => "root".to_owned(),
        false => User::from_uid(uid)
            .ok()
            .flatten()
            .map_or_else(|| format!("uid {uid}"), |user| user.name),
    }
}

/// The login uid is the kernel's, and only root can change it.
pub fn login_of(pid: i32) -> Option<Uid> {
    let text = std::fs::read_to_string(format!("/proc/{pid}/loginuid")).ok()?;
    text.trim()
        .parse::<u32>()
        .ok()
        .filter(|login| *login != u32::MAX)
        .map(Uid::from_raw)
}

/// `alice`, or after sudo `alice as root`.
pub fn name_of(uid: Uid, login: Option<Uid>) -> String {
    match login.filter(|login| *login != uid) {
        Some(login) => format!("{} as {}", user_name(login), user_name(uid)),
        None => user_name(uid),
    }
}
