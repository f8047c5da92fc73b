//! Gets a token, and Placement's address.

use reqwest::Url;
use reqwest::header::HeaderValue;
use serde::Deserialize;
use serde_json::{Value, json};
use vgpuctl_core::model::{Problem, listed};

use super::credentials::{Credentials, bad};
use super::http::{Http, Service};

#[derive(Deserialize)]
struct Reply {
    token: Token,
}

#[derive(Deserialize)]
struct Token {
    #[serde(default)]
    catalog: Vec<Entry>,
}

#[derive(Deserialize)]
struct Entry {
    r#type: String,
    endpoints: Vec<Endpoint>,
}

#[derive(Deserialize)]
struct Endpoint {
    interface: String,
    region_id: Option<String>,
    url: String,
}

/// A user or a project, by its id, or by its name and domain.
fn entity(
    credentials: &Credentials,
    kind: &str,
    ids: &[&str],
    names: &[&str],
) -> Result<Value, Problem> {
    if let Some(id) = credentials.get(ids) {
        return Ok(json!({"id": id}));
    }
    let by = |field: &str, prefix: &str| {
        Some(json!({field: credentials.get(&[&format!("{prefix}domain_{field}")])?}))
    };
    let own = format!("{kind}_");
    let domain = by("id", &own)
        .or_else(|| by("name", &own))
        .or_else(|| by("id", ""))
        .or_else(|| by("name", ""));
    let domain = domain.unwrap_or_else(
        || json!({"id": credentials.get(&["default_domain"]).unwrap_or("default")}),
    );
    Ok(json!({"name": credentials.require(names)?, "domain": domain}))
}

fn request_body(credentials: &Credentials) -> Result<Value, Problem> {
    let user = || {
        entity(
            credentials,
            "user",
            &["user_id"],
            &["username", "user_name"],
        )
    };
    let implied = credentials
        .get(&["application_credential_secret"])
        .map_or("password", |_| "applicationcredential");
    let kind = credentials.get(&["auth_type"]).unwrap_or(implied);
    let (method, proof) = match kind.trim_start_matches("v3") {
        "password" => {
            let mut user = user()?;
            user["password"] = json!(credentials.require(&["password"])?);
            ("password", json!({"user": user}))
        }
        "token" => ("token", json!({"id": credentials.require(&["token"])?})),
        "applicationcredential" => {
            let secret = credentials.require(&["application_credential_secret"])?;
            let proof = match (
                credentials.get(&["application_credential_id"]),
                credentials.get(&["application_credential_name"]),
            ) {
                (Some(id), _) => json!({"id": id, "secret": secret}),
                (None, Some(name)) => json!({"name": name, "user": user()?, "secret": secret}),
                (None, None) => return Err(credentials.lacks("application_credential_id")),
            };
            ("application_credential", proof)
        }
        _ => {
            let message = format!(
                "the `auth_type` {kind:?} in {} is not supported",
                credentials.origin
            );
            return Err(bad(
                message,
                "use password, v3applicationcredential or token",
            ));
        }
    };
    let mut auth = json!({"identity": {"methods": [method], method: proof}});
    // An application credential brings its own scope.
    if method != "application_credential" {
        auth["scope"] = match credentials.get(&["system_scope"]) {
            Some(_) => json!({"system": {"all": true}}),
            None => {
                json!({"project": entity(credentials, "project", &["project_id", "tenant_id"], &["project_name", "tenant_name"])?})
            }
        };
    }
    Ok(json!({"auth": auth}))
}

/// Whom to ask for a token, where, and with what.
pub(super) fn request(credentials: &Credentials) -> Result<(Service, Url, Value), Problem> {
    let keystone = Service::at("Keystone", credentials.require(&["auth_url"])?)?;
    let has_version = keystone.url.path().trim_end_matches('/').ends_with("/v3");
    let url = keystone.path(&["v3", "auth", "tokens"][usize::from(has_version)..]);
    Ok((keystone, url, request_body(credentials)?))
}

pub fn log_in(http: &Http, credentials: &Credentials) -> Result<(HeaderValue, Service), Problem> {
    let (keystone, url, body) = request(credentials)?;
    let reply = http.call::<Reply>(&keystone, http.client.post(url).json(&body))?;
    let (reply, headers) = reply.ok_or_else(|| keystone.bad_reply("answers 404 Not Found"))?;
    let mut token = headers
        .get("X-Subject-Token")
        .cloned()
        .ok_or_else(|| keystone.bad_reply("gives no token"))?;
    token.set_sensitive(true);
    let url = credentials
        .get(&["placement_endpoint_override"])
        .map_or_else(|| endpoint(&reply.token, credentials), Ok)?;
    Ok((token, Service::at("Placement", url)?))
}

fn endpoint<'a>(token: &'a Token, credentials: &Credentials) -> Result<&'a str, Problem> {
    let interface = credentials
        .get(&["placement_interface", "interface", "endpoint_type"])
        .unwrap_or("public");
    let (interface, region) = (
        interface.trim_end_matches("URL"),
        credentials.get(&["region_name"]),
    );
    let all = || {
        token
            .catalog
            .iter()
            .filter(|entry| entry.r#type == "placement")
            .flat_map(|entry| &entry.endpoints)
    };
    let found = all().find(|own| {
        own.interface == interface && region.is_none_or(|_| own.region_id.as_deref() == region)
    });
    found.map(|endpoint| endpoint.url.as_str()).ok_or_else(|| {
        let message = format!(
            "Keystone lists no {interface} endpoint of Placement in {}",
            region.unwrap_or("any region")
        );
        let others = listed(all().map(|own| {
            format!(
                "{} in {}",
                own.interface,
                own.region_id.as_deref().unwrap_or("no region")
            )
        }));
        let others = if others.is_empty() {
            others
        } else {
            format!("it has {others}; ")
        };
        bad(
            message,
            others + "set `interface` and `region_name`, or `placement_endpoint_override`",
        )
    })
}
