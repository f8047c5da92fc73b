//! Finds out who is calling, and whether they may.
//!
//! `Service::authorize` decides by the caller's role. Who may use a pool is decided in the agent's
//! `pool/access.rs`.

use std::ffi::CString;
use std::os::unix::fs::PermissionsExt;
use std::sync::Arc;
use std::time::Duration;

use axum::extract::{Request, State};
use axum::http::{HeaderMap, Method, StatusCode, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use nix::errno::Errno;
use nix::unistd::{Gid, Group, Uid, User};
use subtle::ConstantTimeEq;
use tokio_rustls::TlsAcceptor;
use vgpuctl_agent::history;
use vgpuctl_agent::pool::{self, ResourceOwner};
use vgpuctl_agent::service::{RequiredApiAccess, ServiceError};
use vgpuctl_core::config::{ApiRole, ApiSettings, LocalAccount};
use vgpuctl_core::model::{Problem, ProblemCode};
use vgpuctl_core::paths::HostRoot;
use vgpuctl_host::files;

use super::{HttpError, HttpServerState, pools};
use crate::compat::vipu;

/// A read has this long until its response begins. A change is waited for once it has begun, so that no answer denies
/// one that was made.
const READ_TIMEOUT: Duration = Duration::from_secs(15);
const TOKEN_BYTES: std::ops::RangeInclusive<usize> = 16..=1024;

/// The other end of a connection.
#[derive(Clone)]
pub enum ConnectionPeer {
    Local {
        uid: Uid,
        /// This is the user's name as the history records it.
        name: String,
        /// The user is root, or the daemon's own user.
        is_owner: bool,
        /// The user and its groups are each listed by number, and by name if that was found.
        accounts: Vec<LocalAccount>,
        /// The user database has answered.
        is_looked_up: bool,
    },
    /// A TCP peer has the names in its certificate, which the client CA has signed.
    Remote(Vec<String>),
    /// Another host of the cluster vouches for this caller, who has these rights here.
    Forwarded(pool::AuthenticatedUser, Option<ApiRole>),
}

impl ConnectionPeer {
    /// Describes a local caller from the socket's credentials alone.
    pub fn by_number(uid: Uid, gid: Gid) -> Self {
        Self::Local {
            uid,
            name: if uid.is_root() {
                history::user_name(uid)
            } else {
                format!("uid {uid}")
            },
            is_owner: uid.is_root() || uid == nix::unistd::geteuid(),
            accounts: vec![
                LocalAccount::User(uid.to_string()),
                LocalAccount::Group(gid.to_string()),
            ],
            is_looked_up: false,
        }
    }

    /// A caller who is known by number alone may have rights that do not show.
    pub fn is_fully_known(&self) -> bool {
        !matches!(
            self,
            Self::Local {
                is_owner: false,
                is_looked_up: false,
                ..
            }
        )
    }

    /// Describes a local caller with the help of the user database, which can be slow.
    pub fn by_name(uid: Uid, gid: Gid, login: Option<Uid>) -> Self {
        let mut peer = Self::by_number(uid, gid);
        let Self::Local {
            name,
            accounts,
            is_looked_up,
            ..
        } = &mut peer
        else {
            return peer;
        };
        *name = history::name_of(uid, login);
        *is_looked_up = true;
        if uid.is_root() {
            accounts.push(LocalAccount::User(history::user_name(uid)));
            return peer;
        }
        let user = User::from_uid(uid);
        // Some modules answer so for a user that they do not have.
        *is_looked_up = matches!(user, Ok(_) | Err(Errno::ENOENT | Errno::ESRCH));
        let user = user.ok().flatten();
        let groups_of = |user: &User| {
            nix::unistd::getgrouplist(&CString::new(&*user.name).ok()?, user.gid).ok()
        };
        let mut gids = user.as_ref().and_then(groups_of).unwrap_or_default();
        gids.push(gid);
        for gid in gids {
            accounts.push(LocalAccount::Group(gid.to_string()));
            if let Ok(Some(group)) = Group::from_gid(gid) {
                accounts.push(LocalAccount::Group(group.name));
            }
        }
        accounts.extend(user.map(|user| LocalAccount::User(user.name)));
        peer
    }
}

/// The `[api]` settings, with their token and certificate files read.
pub struct AccessPolicy {
    pub settings: ApiSettings,
    /// Each token comes with the index of its client in the settings.
    tokens: Vec<(usize, String)>,
    pub tls: Option<TlsAcceptor>,
}

/// Until there is a good config, only the owner is let in.
impl Default for AccessPolicy {
    fn default() -> Self {
        let mut settings = ApiSettings::default();
        settings.readers = Some(Vec::new());
        Self {
            settings,
            tokens: Vec::new(),
            tls: None,
        }
    }
}

impl AccessPolicy {
    /// Reads the clients' tokens. A client whose token cannot be read is not let in.
    pub fn new(
        root: &HostRoot,
        settings: ApiSettings,
        tls: Option<TlsAcceptor>,
        problems: &mut Vec<Problem>,
    ) -> Self {
        let mut tokens: Vec<(usize, String)> = Vec::new();
        for (index, client) in settings.clients.iter().enumerate() {
            let Some(path) = &client.token_file else {
                continue;
            };
            problems.extend(exposed_secret_warning(root, path));
            let token = match read_token(root, path) {
                Ok(token) if tokens.iter().any(|(_, other)| *other == token) => {
                    Err("another client has the same token".to_owned())
                }
                result => result,
            };
            match token {
                Ok(token) => tokens.push((index, token)),
                Err(cause) => problems.push(Problem::failed(
                    ProblemCode::ApiFailed,
                    format!(
                        "the client {:?} is not let in: {path}: {cause}",
                        client.name
                    ),
                    "write a token there, as `openssl rand -hex 32` makes, and reload",
                )),
            }
        }
        Self {
            settings,
            tokens,
            tls,
        }
    }

    pub fn local_role(&self, peer: &ConnectionPeer) -> Option<ApiRole> {
        let ConnectionPeer::Local {
            is_owner, accounts, ..
        } = peer
        else {
            return None;
        };
        let is_among =
            |listed: &Vec<LocalAccount>| listed.iter().any(|account| accounts.contains(account));
        if *is_owner || is_among(&self.settings.administrators) {
            return Some(ApiRole::Administrator);
        }
        self.settings
            .readers
            .as_ref()
            .is_none_or(is_among)
            .then_some(ApiRole::Reader)
    }

    /// Finds the caller and its role. A token, if there is one, decides alone.
    pub fn identify_caller(
        &self,
        peer: &ConnectionPeer,
        headers: &HeaderMap,
    ) -> Result<(pool::AuthenticatedUser, Option<ApiRole>), HttpError> {
        let user = |owner, accounts, role| {
            (
                pool::AuthenticatedUser {
                    owner,
                    accounts,
                    is_administrator: role == Some(ApiRole::Administrator),
                },
                role,
            )
        };
        let clients = &self.settings.clients;
        let client = match (peer, headers.get(header::AUTHORIZATION)) {
            (
                ConnectionPeer::Local {
                    uid,
                    name,
                    accounts,
                    ..
                },
                _,
            ) => {
                return Ok(user(
                    ResourceOwner::local(uid.as_raw(), name),
                    accounts.clone(),
                    self.local_role(peer),
                ));
            }
            (ConnectionPeer::Forwarded(caller, role), _) => return Ok((caller.clone(), *role)),
            (_, Some(value)) => {
                let words = value.to_str().ok().and_then(|text| text.split_once(' '));
                let given = match words {
                    Some((scheme, token)) if scheme.eq_ignore_ascii_case("bearer") => token,
                    _ => "",
                };
                let is_given = |token: &str| token.as_bytes().ct_eq(given.trim().as_bytes()).into();
                self.tokens
                    .iter()
                    .find(|(_, token)| is_given(token))
                    .and_then(|(index, _)| clients.get(*index))
            }
            (ConnectionPeer::Remote(names), None) => {
                let named = clients
                    .iter()
                    .filter(|client| client.token_file.is_none() && names.contains(&client.name));
                named.min_by_key(|client| client.role)
            }
        };
        client
            .map(|client| {
                user(
                    ResourceOwner::client(&client.name),
                    Vec::new(),
                    Some(client.role),
                )
            })
            .ok_or_else(|| {
                let remedy = "send the token or the certificate of a client in `[api]`";
                HttpError::invalid(
                    StatusCode::UNAUTHORIZED,
                    ProblemCode::Unauthorized,
                    "the request is from no known client",
                    remedy,
                )
            })
    }
}

fn read_token(root: &HostRoot, path: &str) -> Result<String, String> {
    let bytes = files::read(&root.path(path), 4096).map_err(|error| error.to_string())?;
    let token = String::from_utf8_lossy(&bytes).trim().to_owned();
    let is_valid =
        TOKEN_BYTES.contains(&token.len()) && token.bytes().all(|byte| byte.is_ascii_graphic());
    if !is_valid {
        return Err("it is not one word of 16 to 1024 ASCII characters".to_owned());
    }
    Ok(token)
}

/// Warns if every user may read a file that holds a secret.
pub fn exposed_secret_warning(root: &HostRoot, path: &str) -> Option<Problem> {
    let is_world_readable = root
        .path(path)
        .metadata()
        .is_ok_and(|metadata| metadata.permissions().mode() & 0o004 != 0);
    is_world_readable.then(|| {
        Problem::warning(
            ProblemCode::SecretExposed,
            format!("every user may read {path}"),
            "give it mode 600",
        )
    })
}

/// Authorizes every request. It goes by the method, or by the name of a gRPC call, so that no new route can be
/// left open. The one exception is that a pool's users get to the pools' routes, which then go by what is theirs.
pub async fn authorize(
    State(api): State<Arc<HttpServerState>>,
    request: Request,
    next: Next,
) -> Response {
    let Some(peer) = request.extensions().get::<Arc<ConnectionPeer>>().cloned() else {
        return HttpError::from(ServiceError::forbidden("the caller is unknown".into()))
            .into_response();
    };
    let response = admit(&api, &peer, request, next).await.into_response();
    if response.status() == StatusCode::FORBIDDEN && !peer.is_fully_known() {
        return HttpError::from(ServiceError::busy(
            "the user database has not said who is calling",
        ))
        .into_response();
    }
    response
}

async fn admit(
    api: &HttpServerState,
    peer: &ConnectionPeer,
    mut request: Request,
    next: Next,
) -> Result<Response, HttpError> {
    let (user, role) = api.policy().identify_caller(peer, request.headers())?;
    let path = request.uri().path();
    let needed = vipu::grpc::required_access(path).unwrap_or(RequiredApiAccess {
        is_read: [Method::GET, Method::HEAD].contains(request.method()),
        is_of_pools: pools::ROUTES.iter().any(|route| path.starts_with(route)),
    });
    api.service.authorize(&user, role, needed).await?;
    request.extensions_mut().insert(user);
    request.extensions_mut().insert(role);
    if !needed.is_read {
        return Ok(next.run(request).await);
    }
    tokio::time::timeout(READ_TIMEOUT, next.run(request))
        .await
        .map_err(|_| ServiceError::too_slow().into())
}

#[cfg(test)]
mod tests {
    use vgpuctl_core::config::Config;

    use super::*;

    fn role(api: &str, peer: &ConnectionPeer) -> Option<ApiRole> {
        let settings = Config::from_text(format!("[api]\n{api}")).settings.api;
        AccessPolicy {
            settings,
            ..AccessPolicy::default()
        }
        .local_role(peer)
    }

    #[test]
    fn a_local_user_s_role_goes_by_name_number_or_group() {
        let user = User::from_name("daemon").unwrap().unwrap();
        let peer = ConnectionPeer::by_name(user.uid, Gid::from_raw(4242), None);
        for (api, expected) in [
            ("", Some(ApiRole::Reader)),
            ("readers = []", None),
            ("readers = ['nobody', '@nogroup', '4242']", None),
            ("readers = '@4242'", Some(ApiRole::Reader)),
            (
                "readers = []\nadministrators = 'daemon'",
                Some(ApiRole::Administrator),
            ),
            ("administrators = '@daemon'", Some(ApiRole::Administrator)),
            (
                &format!("administrators = {}", user.uid),
                Some(ApiRole::Administrator),
            ),
        ] {
            assert_eq!(role(api, &peer), expected, "{api}");
        }
        let root = ConnectionPeer::by_number(Uid::from_raw(0), Gid::from_raw(0));
        assert_eq!(role("readers = []", &root), Some(ApiRole::Administrator));
        assert_eq!(AccessPolicy::default().local_role(&peer), None);
    }
}
