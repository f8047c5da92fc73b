//! The unix socket. Anyone may connect, and the kernel says who did.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::sync::Arc;

use nix::unistd::{Gid, Uid};
use tokio::net::UnixListener;
use vgpuctl_agent::history;
use vgpuctl_api::client::socket_path;
use vgpuctl_core::config::Role;
use vgpuctl_core::model::Problem;
use vgpuctl_core::paths::{self, Root};
use vgpuctl_host::files;

use super::access::Peer;
use super::connection::{BusyResponder, ConnectionQuota, accepted, converse};
use super::lookups::Lookups;
use super::{HttpApi, ListenerKind};

pub fn bind(root: &Root) -> Result<UnixListener, Problem> {
    let bind = || {
        let (_dir, path) = socket_path(root)?;
        files::remove(&root.run_path(paths::SOCKET))?;
        let listener = UnixListener::bind(&path)?;
        fs::set_permissions(&path, Permissions::from_mode(0o666)).map(|()| listener)
    };
    bind().map_err(|error| files::cannot_write(&root.run_path(paths::SOCKET), &error))
}

pub async fn serve(listener: UnixListener, api: Arc<HttpApi>) {
    // No other user can keep root's `apply` out.
    let (router, of_owner, of_others) = (
        api.router(ListenerKind::Socket),
        ConnectionQuota::new(),
        ConnectionQuota::new(),
    );
    let refusals = BusyResponder::new();
    let lookups = Lookups::new();
    loop {
        let Some((stream, _)) = accepted(listener.accept().await).await else {
            continue;
        };
        let Ok(who) = stream.peer_cred() else {
            continue;
        };
        let (uid, gid) = (Uid::from_raw(who.uid()), Gid::from_raw(who.gid()));
        let unnamed = Peer::by_number(uid, gid);
        let quota = if matches!(unnamed, Peer::Local { is_owner: true, .. }) {
            &of_owner
        } else {
            &of_others
        };
        let Some(seat) = quota.seat(uid) else {
            refusals.refuse(std::future::ready(Ok(stream)));
            tokio::task::yield_now().await;
            continue;
        };
        let (api, router) = (api.clone(), router.clone());
        let lookups = lookups.clone();
        tokio::spawn(async move {
            let peer = lookups
                .peer((uid, gid, who.pid().and_then(history::login_of)))
                .await;
            let is_administrator = api.policy().local_role(&peer) == Some(Role::Administrator);
            converse(stream, router, peer, is_administrator).await;
            drop(seat);
        });
    }
}
