//! Exchanges JSON over HTTP, with a time limit, and with errors that say what to do.

use std::error::Error;
use std::io::Read;
use std::path::Path;
use std::time::Duration;

use reqwest::blocking::{Client, RequestBuilder};
use reqwest::header::HeaderMap;
use reqwest::redirect::Policy;
use reqwest::{Certificate, Identity, StatusCode, Url};
use serde::de::DeserializeOwned;
use vgpuctl_core::model::{Problem, ProblemCode};
use vgpuctl_host::files;

use super::credentials::{CloudCredentials, invalid_cloud_config};

/// This limit is enough for the providers of a cloud with tens of thousands of hosts.
const MAX_REPLY_BYTES: u64 = 64 << 20;

pub struct CloudHttpClient {
    pub client: Client,
    timeout: Duration,
    origin: String,
}

/// The name and address of Keystone or Placement.
pub struct OpenStackEndpoint {
    pub name: &'static str,
    pub url: Url,
}

impl OpenStackEndpoint {
    pub fn new(name: &'static str, text: &str) -> Result<Self, Problem> {
        let url = Url::parse(text.trim())
            .ok()
            .filter(|url| matches!(url.scheme(), "http" | "https"));
        let mut url = url.ok_or_else(|| {
            invalid_cloud_config(
                format!("the address of {name} is not a URL"),
                "write one such as https://cloud.example.org:5000",
            )
        })?;
        // These parts of the URL would show in messages.
        _ = url.set_username("");
        _ = url.set_password(None);
        url.set_query(None);
        url.set_fragment(None);
        Ok(Self { name, url })
    }

    pub fn path(&self, parts: &[&str]) -> Url {
        let mut url = self.url.clone();
        if let Ok(mut path) = url.path_segments_mut() {
            path.pop_if_empty().extend(parts);
        }
        url
    }

    pub fn problem(
        &self,
        code: ProblemCode,
        what: impl std::fmt::Display,
        remedy: impl Into<String>,
    ) -> Problem {
        Problem::failed(
            code,
            format!("{} at {} {what}", self.name, self.url),
            remedy,
        )
    }

    pub fn bad_reply(&self, what: impl std::fmt::Display) -> Problem {
        let remedy = format!(
            "check that this is the address of {}, and the logs of any proxy before it",
            self.name
        );
        self.problem(ProblemCode::CloudBadReply, what, remedy)
    }
}

fn read_pem(path: &str) -> Result<Vec<u8>, Problem> {
    files::read(Path::new(path), 16 << 20).map_err(|error| {
        invalid_cloud_config(
            format!("cannot read {path}: {error}"),
            "check `cacert`, `cert` and `key`",
        )
    })
}

/// The innermost error says most, and the outer ones have the URL.
fn root_cause(error: &(dyn Error + 'static)) -> String {
    std::iter::successors(Some(error), |error| (*error).source())
        .last()
        .unwrap_or(error)
        .to_string()
}

impl CloudHttpClient {
    pub fn new(credentials: &CloudCredentials) -> Result<Self, Problem> {
        let seconds = credentials
            .get(&["api_timeout"])
            .map_or(Some(30.0), |text| text.parse().ok());
        let timeout = seconds
            .filter(|seconds| (0.001..=3600.0).contains(seconds))
            .map(Duration::from_secs_f64);
        let timeout = timeout.ok_or_else(|| {
            invalid_cloud_config(
                "`api_timeout` is not a time",
                "give it in seconds, up to 3600",
            )
        })?;
        // A redirect would carry the password or the token to another host.
        let mut builder = Client::builder()
            .user_agent("vgpuctl")
            .redirect(Policy::none())
            .timeout(timeout);
        if let Some(path) = credentials.get(&["cacert"]) {
            let authorities = Certificate::from_pem_bundle(&read_pem(path)?)
                .ok()
                .filter(|all| !all.is_empty());
            let unusable = || {
                invalid_cloud_config(
                    format!("{path} holds no certificate"),
                    "`cacert` takes a PEM file",
                )
            };
            builder = builder.tls_certs_only(authorities.ok_or_else(unusable)?);
        }
        if let Some(path) = credentials.get(&["cert"]) {
            let key = credentials
                .get(&["key"])
                .map(read_pem)
                .transpose()?
                .unwrap_or_default();
            let identity = Identity::from_pem(&[read_pem(path)?, key].join(&b'\n'));
            let unusable = |_| {
                invalid_cloud_config(
                    format!("{path} is not a certificate with its key"),
                    "`cert` and `key` take PEM files",
                )
            };
            builder = builder.identity(identity.map_err(unusable)?);
        }
        let is_insecure =
            credentials.flag("verify") == Some(false) || credentials.flag("insecure") == Some(true);
        let client = builder.tls_danger_accept_invalid_certs(is_insecure).build();
        let unusable = |error| {
            invalid_cloud_config(
                format!("TLS cannot be set up: {}", root_cause(&error)),
                "install ca-certificates, or set `cacert`",
            )
        };
        Ok(Self {
            client: client.map_err(unusable)?,
            timeout,
            origin: credentials.origin.clone(),
        })
    }

    /// Sends the request, and returns the reply's JSON and headers. The result is `None` for a 404.
    pub fn call<T: DeserializeOwned>(
        &self,
        service: &OpenStackEndpoint,
        request: RequestBuilder,
    ) -> Result<Option<(T, HeaderMap)>, Problem> {
        let sent = request
            .header("Accept", "application/json")
            .timeout(self.timeout)
            .send();
        let response = sent.map_err(|error| self.unreachable(service, &error))?;
        let status = response.status();
        let headers = response.headers().clone();
        match status {
            StatusCode::NOT_FOUND => return Ok(None),
            StatusCode::UNAUTHORIZED => {
                let remedy = format!(
                    "check the user, project and secret in {}, and that this user has a role there",
                    self.origin
                );
                return Err(service.problem(
                    ProblemCode::CloudUnauthorized,
                    "does not accept the credentials (401)",
                    remedy,
                ));
            }
            StatusCode::FORBIDDEN => {
                let remedy = format!(
                    "even reading Placement takes the role admin or service; give one to the user in {}",
                    self.origin
                );
                return Err(service.problem(
                    ProblemCode::CloudForbidden,
                    "denies access (403)",
                    remedy,
                ));
            }
            _ if status.is_redirection() => {
                return Err(
                    service.bad_reply(format!("redirects ({status}), which is not followed"))
                );
            }
            _ if !status.is_success() => return Err(service.bad_reply(format!("answers {status}"))),
            _ => {}
        }
        let mut body = Vec::new();
        response
            .take(MAX_REPLY_BYTES)
            .read_to_end(&mut body)
            .map_err(|error| self.unreachable(service, &error))?;
        let value = serde_json::from_slice(&body).map_err(|error| {
            service.bad_reply(if error.is_data() {
                "answers with JSON that is not what was asked for"
            } else if body.len() as u64 == MAX_REPLY_BYTES {
                "answers with more than 64 MiB"
            } else {
                "answers with something that is not JSON"
            })
        })?;
        Ok(Some((value, headers)))
    }

    fn unreachable(&self, service: &OpenStackEndpoint, error: &(dyn Error + 'static)) -> Problem {
        let (what, remedy) = match root_cause(error) {
            cause if cause.contains("timed out") => (
                format!(
                    "gave no answer within {}",
                    humantime::format_duration(self.timeout)
                ),
                "check the service, or raise `api_timeout` (OS_API_TIMEOUT)",
            ),
            cause if cause.contains("certificate") => (
                format!("cannot be trusted: {cause}"),
                "name the authority that signed its certificate in `cacert` (OS_CACERT)",
            ),
            cause => (
                format!("cannot be reached: {cause}"),
                "check the address and `interface` (OS_INTERFACE), and that it runs",
            ),
        };
        service.problem(ProblemCode::CloudUnreachable, what, remedy)
    }
}
