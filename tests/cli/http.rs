//! A daemon's API, as its clients reach it.

use std::os::unix::fs::PermissionsExt;
use std::time::{Duration, Instant};

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use reqwest::Method;
use reqwest::blocking::{Client, ClientBuilder};
use serde_json::{Value, json};

use crate::harness::{DEADLINE, Host, items};
use crate::running::Daemon;

pub const READER_TOKEN: &str = "reader-0123456789abcdef";
pub const ADMIN_TOKEN: &str = "admin-0123456789abcdef";
/// Both listeners, two clients with tokens, and two with certificates.
pub const OVER_TCP: &str = r#"
[api]
listen = "127.0.0.1:0"
metrics_listen = "127.0.0.1:0"
certificate_file = "/tls/server.pem"
key_file = "/tls/server.key"
client_ca_file = "/tls/ca.pem"
refresh = 1
clients = [
  { name = "dashboard", role = "reader", token_file = "/tls/dashboard.token" },
  { name = "ci", role = "administrator", token_file = "/tls/ci.token" },
  { name = "prometheus", role = "reader" },
  { name = "deploy.example.org", role = "administrator" },
]
"#;

pub struct Api {
    client: Client,
    pub base: String,
    token: Option<String>,
}

#[derive(Debug)]
pub struct Reply {
    pub status: u16,
    pub headers: reqwest::header::HeaderMap,
    pub text: String,
}

impl Reply {
    #[track_caller]
    pub fn is(self, status: u16) -> Value {
        assert_eq!(self.status, status, "{}", self.text);
        serde_json::from_str(&self.text).unwrap()
    }

    /// Requires the one shape of an error, and gives its message.
    #[track_caller]
    pub fn refuses(self, status: u16, code: &str) -> String {
        let error = self.is(status)["error"].take();
        assert_eq!(
            (&error["code"], &items(&error["details"])[0]["code"]),
            (&json!(code), &json!(code)),
            "{error}"
        );
        assert!(
            error["remedy"]
                .as_str()
                .is_some_and(|remedy| !remedy.is_empty()),
            "{error}"
        );
        error["message"].as_str().unwrap().to_owned()
    }
}

fn builder() -> ClientBuilder {
    Client::builder().no_proxy().timeout(DEADLINE)
}

impl Api {
    pub fn on_socket(host: &Host) -> Self {
        let client = builder()
            .tls_certs_only([])
            .unix_socket(host.path("run/vgpuctl/api.sock"))
            .build()
            .unwrap();
        Self {
            client,
            base: "http://localhost".into(),
            token: None,
        }
    }

    pub fn with_token(self, token: &str) -> Self {
        Self {
            token: Some(token.to_owned()),
            ..self
        }
    }

    pub fn send_keyed(&self, method: Method, route: &str, body: &Value, key: &str) -> Reply {
        let request = self.client.request(method, format!("{}{route}", self.base));
        self.reply_to(
            request
                .header("Idempotency-Key", key)
                .body(body.to_string()),
        )
        .unwrap()
    }

    pub fn try_send(&self, method: Method, route: &str, body: &str) -> reqwest::Result<Reply> {
        self.reply_to(
            self.client
                .request(method, format!("{}{route}", self.base))
                .body(body.to_owned()),
        )
    }

    fn reply_to(&self, request: reqwest::blocking::RequestBuilder) -> reqwest::Result<Reply> {
        let response = self
            .token
            .iter()
            .fold(request, |request, token| request.bearer_auth(token))
            .send()?;
        Ok(Reply {
            status: response.status().as_u16(),
            headers: response.headers().clone(),
            text: response.text()?,
        })
    }

    pub fn send(&self, method: Method, route: &str, body: &str) -> Reply {
        self.try_send(method, route, body).unwrap()
    }

    pub fn get(&self, route: &str) -> Reply {
        self.send(Method::GET, route, "")
    }

    pub fn put_job(&self, job_type: &str, properties: Value) -> Reply {
        self.send(
            Method::PUT,
            &format!("/v1/jobs/{job_type}"),
            &json!({"properties": properties}).to_string(),
        )
    }

    /// The job's properties, once it has ended.
    #[track_caller]
    pub fn outcome(&self, job: &Value) -> Value {
        eventually(|| {
            let properties = self.get(job["id"].as_str().unwrap()).is(200)["properties"].take();
            if properties["status"] == "InProgress" {
                Err(properties)
            } else {
                Ok(properties)
            }
        })
    }

    #[track_caller]
    pub fn run_job(&self, job_type: &str, properties: Value) -> Value {
        self.outcome(&self.put_job(job_type, properties).is(201))
    }
}

/// Tries until it succeeds, and at the deadline shows the last failure.
#[track_caller]
pub fn eventually<T, E: std::fmt::Display>(mut attempt: impl FnMut() -> Result<T, E>) -> T {
    let due = Instant::now() + DEADLINE;
    loop {
        match attempt() {
            Ok(found) => return found,
            Err(last) => assert!(Instant::now() < due, "it stayed at {last}"),
        }
        std::thread::sleep(Duration::from_millis(20));
    }
}

pub struct Authority(CertifiedIssuer<'static, KeyPair>);

impl Authority {
    pub fn new() -> Self {
        let mut params = CertificateParams::default();
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        params.key_usages = vec![rcgen::KeyUsagePurpose::KeyCertSign];
        params
            .distinguished_name
            .push(DnType::CommonName, "a test authority");
        Self(CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap())
    }

    /// The certificate and the key.
    pub fn issue(
        &self,
        common_name: &str,
        other_names: &[&str],
        last_year: i32,
    ) -> (String, String) {
        let mut params = CertificateParams::new(
            other_names
                .iter()
                .map(|name| name.to_string())
                .collect::<Vec<_>>(),
        )
        .unwrap();
        params
            .distinguished_name
            .push(DnType::CommonName, common_name);
        (
            params.not_after,
            params.use_authority_key_identifier_extension,
        ) = (rcgen::date_time_ymd(last_year, 1, 1), true);
        let key = KeyPair::generate().unwrap();
        (
            params.signed_by(&key, &self.0).unwrap().pem(),
            key.serialize_pem(),
        )
    }

    /// Writes the files that `OVER_TCP` names.
    pub fn equip(&self, host: &Host) {
        let (certificate, key) = self.issue("gpu01", &["127.0.0.1"], 4000);
        for (name, text) in [
            ("server.pem", certificate),
            ("server.key", key),
            ("ca.pem", self.0.pem()),
            ("dashboard.token", format!("{READER_TOKEN}\n")),
            ("ci.token", ADMIN_TOKEN.to_owned()),
        ] {
            host.write(&format!("tls/{name}"), text);
            std::fs::set_permissions(
                host.path(&format!("tls/{name}")),
                PermissionsExt::from_mode(0o600),
            )
            .unwrap();
        }
    }

    /// A client that trusts this authority, and shows that certificate.
    pub fn client(&self, base: &str, own: Option<(String, String)>) -> Api {
        let builder = builder()
            .tls_certs_only([reqwest::Certificate::from_pem(self.0.pem().as_bytes()).unwrap()]);
        let identity = own.map(|(certificate, key)| {
            reqwest::Identity::from_pem((certificate + &key).as_bytes()).unwrap()
        });
        let client = identity
            .into_iter()
            .fold(builder, ClientBuilder::identity)
            .build()
            .unwrap();
        Api {
            client,
            base: base.to_owned(),
            token: None,
        }
    }
}

/// A daemon with `OVER_TCP`, after its first run.
pub struct Served {
    _daemon: Daemon,
    pub authority: Authority,
    pub api_url: String,
    pub metrics_url: String,
}

impl Served {
    pub fn start(host: &Host, definitions: &str) -> Self {
        let authority = Authority::new();
        authority.equip(host);
        host.configure(&format!("{definitions}{OVER_TCP}"));
        let daemon = Daemon::start(host, "", "simulated host");
        let url = |what| {
            daemon
                .logs(what)
                .split_whitespace()
                .last()
                .unwrap()
                .to_owned()
        };
        let (api_url, metrics_url) = (url("serving the API on"), url("serving metrics on"));
        daemon.logs(" GPU");
        Self {
            _daemon: daemon,
            authority,
            api_url,
            metrics_url,
        }
    }

    pub fn stranger(&self) -> Api {
        self.authority.client(&self.api_url, None)
    }
}
