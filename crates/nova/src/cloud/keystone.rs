//! Gets a token, and Placement's address.

use reqwest::Url;
use reqwest::header::HeaderValue;
use serde::Deserialize;
use serde_json::{Value, json};
use vgpuctl_core::model::{Problem, comma_separated};

use super::credentials::{CloudCredentials, invalid_cloud_config};
use super::http::{CloudHttpClient, OpenStackEndpoint};

#[derive(Deserialize)]
struct KeystoneTokenReply {
    token: KeystoneToken,
}

#[derive(Deserialize)]
struct KeystoneToken {
    #[serde(default)]
    catalog: Vec<KeystoneCatalogEntry>,
}

#[derive(Deserialize)]
struct KeystoneCatalogEntry {
    r#type: String,
    endpoints: Vec<KeystoneEndpoint>,
}

#[derive(Deserialize)]
struct KeystoneEndpoint {
    interface: String,
    region_id: Option<String>,
    url: String,
}

/// Identifies a user or a project, by its id, or by its name and domain.
fn identify(
    credentials: &CloudCredentials,
    entity: &str,
    ids: &[&str],
    names: &[&str],
) -> Result<Value, Problem> {
    if let Some(id) = credentials.get(ids) {
        return Ok(json!({"id": id}));
    }
    let domain_by = |field: &str, prefix: &str| {
        Some(json!({field: credentials.get(&[&format!("{prefix}domain_{field}")])?}))
    };
    let entity_prefix = format!("{entity}_");
    let domain = domain_by("id", &entity_prefix)
        .or_else(|| domain_by("name", &entity_prefix))
        .or_else(|| domain_by("id", ""))
        .or_else(|| domain_by("name", ""));
    let domain = domain.unwrap_or_else(
        || json!({"id": credentials.get(&["default_domain"]).unwrap_or("default")}),
    );
    Ok(json!({"name": credentials.require(names)?, "domain": domain}))
}

fn request_body(credentials: &CloudCredentials) -> Result<Value, Problem> {
    let user = || {
        identify(
            credentials,
            "user",
            &["user_id"],
            &["username", "user_name"],
        )
    };
    let implied = credentials
        .get(&["application_credential_secret"])
        .map_or("password", |_| "applicationcredential");
    let auth_type = credentials.get(&["auth_type"]).unwrap_or(implied);
    let (method, proof) = match auth_type.trim_start_matches("v3") {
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
                "the `auth_type` {auth_type:?} in {} is not supported",
                credentials.origin
            );
            return Err(invalid_cloud_config(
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
                json!({"project": identify(credentials, "project", &["project_id", "tenant_id"], &["project_name", "tenant_name"])?})
            }
        };
    }
    Ok(json!({"auth": auth}))
}

/// Returns Keystone, and the URL and body of the request for a token.
pub(super) fn request(
    credentials: &CloudCredentials,
) -> Result<(OpenStackEndpoint, Url, Value), Problem> {
    let keystone = OpenStackEndpoint::new("Keystone", credentials.require(&["auth_url"])?)?;
    let has_version = keystone.url.path().trim_end_matches('/').ends_with("/v3");
    let url = keystone.path(&["v3", "auth", "tokens"][usize::from(has_version)..]);
    Ok((keystone, url, request_body(credentials)?))
}

pub fn log_in(
    http: &CloudHttpClient,
    credentials: &CloudCredentials,
) -> Result<(HeaderValue, OpenStackEndpoint), Problem> {
    let (keystone, url, body) = request(credentials)?;
    let reply = http.call::<KeystoneTokenReply>(&keystone, http.client.post(url).json(&body))?;
    let (reply, headers) = reply.ok_or_else(|| keystone.bad_reply("answers 404 Not Found"))?;
    let mut token = headers
        .get("X-Subject-Token")
        .cloned()
        .ok_or_else(|| keystone.bad_reply("gives no token"))?;
    token.set_sensitive(true);
    let url = match credentials.get(&["placement_endpoint_override"]) {
        Some(url) => url,
        None => placement_url(&reply.token, credentials)?,
    };
    Ok((token, OpenStackEndpoint::new("Placement", url)?))
}

fn placement_url<'a>(
    token: &'a KeystoneToken,
    credentials: &CloudCredentials,
) -> Result<&'a str, Problem> {
    let interface = credentials
        .get(&["placement_interface", "interface", "endpoint_type"])
        .unwrap_or("public");
    let interface = interface.trim_end_matches("URL");
    let region = credentials.get(&["region_name"]);
    let endpoints = token
        .catalog
        .iter()
        .filter(|entry| entry.r#type == "placement")
        .flat_map(|entry| &entry.endpoints);
    let mut others = Vec::new();
    for endpoint in endpoints {
        let its_region = endpoint.region_id.as_deref();
        if endpoint.interface == interface && (region.is_none() || its_region == region) {
            return Ok(&endpoint.url);
        }
        let its_region = its_region.unwrap_or("no region");
        others.push(format!("{} in {its_region}", endpoint.interface));
    }
    let message = format!(
        "Keystone lists no {interface} endpoint of Placement in {}",
        region.unwrap_or("any region")
    );
    let mut remedy =
        "set `interface` and `region_name`, or `placement_endpoint_override`".to_owned();
    if !others.is_empty() {
        remedy = format!("it has {}; {remedy}", comma_separated(others));
    }
    Err(invalid_cloud_config(message, remedy))
}
