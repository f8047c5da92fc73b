//! Reads `[api]`.

use std::net::SocketAddr;
use std::time::Duration;

use super::reader::{CheckedTable, ConfigReader, TomlItem};
use super::values::{read_duration, read_path};
use crate::model::{ConfigLocation, Problem, ProblemCode};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum ApiRole {
    Reader,
    Administrator,
}

/// A local account, by name or number.
#[derive(Clone, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum LocalAccount {
    User(String),
    Group(String),
}

/// A client that may connect to the API over TCP.
#[derive(Clone, Debug, PartialEq)]
pub struct ApiClient {
    pub name: String,
    pub role: ApiRole,
    /// A client without a token is known by a certificate for its name.
    pub token_file: Option<String>,
    location: ConfigLocation,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct ApiSettings {
    pub administrators: Vec<LocalAccount>,
    /// Every local user may read if this is `None`.
    pub readers: Option<Vec<LocalAccount>>,
    pub listen: Option<SocketAddr>,
    pub metrics_listen: Option<SocketAddr>,
    pub certificate_file: Option<String>,
    pub key_file: Option<String>,
    pub client_ca_file: Option<String>,
    pub clients: Vec<ApiClient>,
    refresh: Option<Duration>,
    /// The config last asked for a listener here.
    listener_location: ConfigLocation,
}

impl ApiSettings {
    pub(super) const KEYS: &[&str] = &[
        "administrators",
        "readers",
        "listen",
        "metrics_listen",
        "certificate_file",
        "key_file",
        "client_ca_file",
        "clients",
        "refresh",
    ];

    /// Gives how often the daemon observes the GPUs while somebody reads from it.
    pub fn refresh(&self) -> Duration {
        self.refresh.unwrap_or(Duration::from_secs(10))
    }

    pub(super) fn read<'a>(&mut self, reader: &mut ConfigReader<'a>, keys: &CheckedTable<'a>) {
        if let Some(item) = keys.get("administrators") {
            self.administrators.extend(read_accounts(reader, item));
        }
        if let Some(item) = keys.get("readers") {
            self.readers
                .get_or_insert_default()
                .extend(read_accounts(reader, item));
        }
        for (key, address) in [
            ("listen", &mut self.listen),
            ("metrics_listen", &mut self.metrics_listen),
        ] {
            let Some(item) = keys.get(key) else { continue };
            let parse = |text: &str| {
                text.parse()
                    .map_err(|_| format!("{text:?} is not an IP address and a port"))
            };
            *address = reader.parsed(
                item,
                "write it as \"127.0.0.1:9443\" or \"[::]:9443\"",
                parse,
            );
            self.listener_location = reader.location(item.span());
        }
        for (key, path) in [
            ("certificate_file", &mut self.certificate_file),
            ("key_file", &mut self.key_file),
            ("client_ca_file", &mut self.client_ca_file),
        ] {
            if let Some(item) = keys.get(key) {
                *path = read_path(reader, item, "/etc/vgpuctl/tls/a.pem");
            }
        }
        if let Some(item) = keys.get("refresh") {
            self.refresh = read_duration(reader, item, 1..=300);
        }
        for item in keys.list(reader, "clients") {
            let Some(client) = read_client(reader, item) else {
                continue;
            };
            if self.clients.iter().any(|other| other.name == client.name) {
                let message = format!("there is already a client {:?}", client.name);
                reader.note(
                    item,
                    ProblemCode::Conflict,
                    message,
                    "give each a name of its own",
                );
            }
            self.clients.push(client);
        }
    }

    /// Gives the problems that can be found only once every file has been read.
    pub(super) fn cross_file_problems(&self) -> Vec<Problem> {
        let mut problems = Vec::new();
        if self.listen.is_none() && self.metrics_listen.is_none() {
            return problems;
        }
        if self.certificate_file.is_none() || self.key_file.is_none() {
            let message = "`[api]` listens on TCP, and has no certificate or key";
            let remedy = "TCP is always TLS; give `certificate_file` and `key_file`";
            problems.push(
                Problem::invalid(ProblemCode::MissingKey, message, remedy)
                    .at(&self.listener_location),
            );
        }
        for client in &self.clients {
            if client.token_file.is_some() || self.client_ca_file.is_some() {
                continue;
            }
            let message = format!("the client {:?} has no way to prove who it is", client.name);
            let remedy = "give it a `token_file`, or `[api]` a `client_ca_file`";
            problems.push(
                Problem::invalid(ProblemCode::MissingKey, message, remedy).at(&client.location),
            );
        }
        if self.listen == self.metrics_listen
            && self.listen.is_some_and(|address| address.port() != 0)
        {
            let message = "`listen` and `metrics_listen` are the same";
            problems.push(
                Problem::invalid(
                    ProblemCode::Conflict,
                    message,
                    "`listen` serves the metrics too; remove one",
                )
                .at(&self.listener_location),
            );
        }
        problems
    }
}

impl std::str::FromStr for LocalAccount {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.strip_prefix(['@', '%']) {
            Some("") => Err("a group has a name".to_owned()),
            Some(group) => Ok(Self::Group(group.to_owned())),
            None if text.contains([',', ':', '*']) => {
                Err(format!("{text:?} is not the name of one user"))
            }
            None => Ok(Self::User(text.to_owned())),
        }
    }
}

pub(super) fn read_accounts<'a>(
    reader: &mut ConfigReader<'a>,
    item: TomlItem<'a>,
) -> Vec<LocalAccount> {
    let items = reader.list(item).into_iter();
    items
        .filter_map(|item| {
            reader.parsed_text(
                item,
                "write a list such as [\"alice\", \"@gpu-admins\"]",
                str::parse,
            )
        })
        .collect()
}

fn read_client<'a>(reader: &mut ConfigReader<'a>, item: TomlItem<'a>) -> Option<ApiClient> {
    let keys = reader.table(item, &["name", "role", "token_file"])?;
    let mut required = |key| {
        if keys.get_or_mistyped(key).is_none() {
            reader.note(
                item,
                ProblemCode::MissingKey,
                format!("this client has no `{key}`"),
                "give it `name` and `role`",
            );
        }
        keys.get_or_mistyped(key)
    };
    let name = required("name");
    let role = required("role");
    let parse_role = |text: &str| match &*text.to_ascii_lowercase() {
        "reader" => Ok(ApiRole::Reader),
        "administrator" => Ok(ApiRole::Administrator),
        _ => Err(format!("{text:?} is not a role")),
    };
    let name = name.and_then(|item| reader.text(item));
    let role = role
        .and_then(|item| reader.parsed(item, "write \"reader\" or \"administrator\"", parse_role));
    let token_file = keys
        .get_or_mistyped("token_file")
        .and_then(|item| read_path(reader, item, "/etc/vgpuctl/token"));
    Some(ApiClient {
        name: name?,
        role: role?,
        token_file,
        location: reader.location(item.span()),
    })
}
