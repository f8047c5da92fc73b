//! The unix socket. Anyone may connect, and the kernel says who did.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::sync::Arc;

use nix::unistd::{Gid, Uid};
use tokio::net::UnixListener;
use vgpuctl_agent::history;
use vgpuctl_api::client::socket_path;
use vgpuctl_core::config::ApiRole;
use vgpuctl_core::model::Problem;
use vgpuctl_core::paths::{self, HostRoot};
use vgpuctl_host::files;

use super::access::ConnectionPeer;
use super::connection::{ConnectionQuota, RefusalResponder, back_off_on_error, serve_connection};
use super::lookups::UserDatabaseLookups;
use super::{HttpServerState, ListenerKind};

pub fn bind(root: &HostRoot) -> Result<UnixListener, Problem> {
    let bind = || {
        let (_dir, path) = socket_path(root)?;
        files::remove(&root.run_path(paths::SOCKET))?;
        let listener = UnixListener::bind(&path)?;
        fs::set_permissions(&path, Permissions::from_mode(0o666)).map(|()| listener)
    };
    bind().map_err(files::write_problem(&root.run_path(paths::SOCKET)))
}

pub async fn serve(listener: UnixListener, api: Arc<HttpServerState>) {
    // The owner has a quota of its own, so that no other user can keep root's `apply` out.
    let owner_quota = ConnectionQuota::new();
    let others_quota = ConnectionQuota::new();
    let router = api.router(ListenerKind::Socket);
    let busy_responder = RefusalResponder::new();
    let lookups = UserDatabaseLookups::new();
    loop {
        let Some((stream, _)) = back_off_on_error(listener.accept().await).await else {
            continue;
        };
        let Ok(credentials) = stream.peer_cred() else {
            continue;
        };
        let uid = Uid::from_raw(credentials.uid());
        let gid = Gid::from_raw(credentials.gid());
        let unnamed = ConnectionPeer::by_number(uid, gid);
        let quota = if matches!(unnamed, ConnectionPeer::Local { is_owner: true, .. }) {
            &owner_quota
        } else {
            &others_quota
        };
        let Some(permit) = quota.acquire(uid) else {
            busy_responder.refuse(std::future::ready(Ok(stream)));
            tokio::task::yield_now().await;
            continue;
        };
        let api = api.clone();
        let router = router.clone();
        let lookups = lookups.clone();
        tokio::spawn(async move {
            let peer = lookups
                .peer((uid, gid, credentials.pid().and_then(history::login_of)))
                .await;
            let is_administrator = api.policy().local_role(&peer) == Some(ApiRole::Administrator);
            serve_connection(stream, router, peer, is_administrator).await;
            drop(permit);
        });
    }
}
