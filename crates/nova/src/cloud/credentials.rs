//! Finds a cloud's settings where the `openstack` command does: in `clouds.yaml`, or in `OS_*` variables.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use serde::Deserialize;
use vgpuctl_core::config::{decode, yaml};
use vgpuctl_core::model::{Problem, ProblemCode, comma_separated};
use vgpuctl_core::paths::HostRoot;
use vgpuctl_host::files;

const MAX_FILE_BYTES: u64 = 1 << 20;

/// The settings for logging in to one cloud, by the names that they have in `clouds.yaml`. Those
/// under `auth` are among them.
pub struct CloudCredentials {
    /// The place that the settings came from, as messages name it.
    pub origin: String,
    pub(super) values: BTreeMap<String, String>,
}

#[derive(Default, Deserialize)]
struct CloudsYaml {
    #[serde(default)]
    clouds: Option<BTreeMap<String, CloudsYamlEntry>>,
}

/// One cloud of a `clouds.yaml`. Every value is read as text, so that a password such as 0123 stays
/// as it was typed.
#[derive(Deserialize)]
pub(super) struct CloudsYamlEntry {
    auth: Option<BTreeMap<String, Option<String>>>,
    auth_type: Option<String>,
    region_name: Option<String>,
    #[serde(alias = "endpoint_type")]
    interface: Option<String>,
    placement_interface: Option<String>,
    placement_endpoint_override: Option<String>,
    cacert: Option<String>,
    cert: Option<String>,
    key: Option<String>,
    verify: Option<String>,
    insecure: Option<String>,
    api_timeout: Option<String>,
}

impl CloudsYamlEntry {
    pub(super) fn values(self) -> impl Iterator<Item = (String, String)> {
        let settings = [
            ("auth_type", self.auth_type),
            ("region_name", self.region_name),
            ("interface", self.interface),
            ("placement_interface", self.placement_interface),
            (
                "placement_endpoint_override",
                self.placement_endpoint_override,
            ),
            ("cacert", self.cacert),
            ("cert", self.cert),
            ("key", self.key),
            ("verify", self.verify),
            ("insecure", self.insecure),
            ("api_timeout", self.api_timeout),
        ];
        let all = settings
            .map(|(key, value)| (key.to_owned(), value))
            .into_iter()
            .chain(self.auth.unwrap_or_default());
        all.filter_map(|(key, value)| Some((key.replace('-', "_"), value?)))
    }
}

pub(super) fn invalid_cloud_config(
    message: impl Into<String>,
    remedy: impl Into<String>,
) -> Problem {
    Problem::invalid(ProblemCode::CloudConfig, message, remedy)
}

fn env_var(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

/// Returns the file that the variable `override_name` names, or else the first `<stem>.yaml` on the
/// usual path.
fn locate(root: &HostRoot, stem: &str, override_name: &str) -> Option<PathBuf> {
    let home = env_var("HOME").map(|home| Path::new(&home).join(".config"));
    let user_dirs = env_var("XDG_CONFIG_HOME")
        .map(PathBuf::from)
        .into_iter()
        .chain(home)
        .map(|dir| dir.join("openstack"));
    let dirs = [PathBuf::new()]
        .into_iter()
        .chain(user_dirs)
        .chain([root.path("/etc/xdg/openstack"), root.path("/etc/openstack")]);
    let mut paths = dirs
        .flat_map(|dir| ["yaml", "yml", "json"].map(|ending| dir.join(format!("{stem}.{ending}"))));
    env_var(override_name)
        .map(PathBuf::from)
        .or_else(|| paths.find(|path| path.exists()))
}

pub(super) fn load(path: Option<&Path>) -> Result<BTreeMap<String, CloudsYamlEntry>, Problem> {
    let Some(path) = path else {
        return Ok(BTreeMap::new());
    };
    let bytes = files::read(path, MAX_FILE_BYTES);
    let bytes = bytes.map_err(|error| {
        invalid_cloud_config(
            format!("cannot read {}: {error}", path.display()),
            "check the path, and who may read it",
        )
    })?;
    let file =
        serde_saphyr::from_str_with_options::<Option<CloudsYaml>>(&decode(&bytes), yaml::options());
    let file = file.map_err(|error| {
        let line = yaml::line_suffix(&error);
        if yaml::is_beyond_limits(&error) {
            let message = format!("{}{line}: {}", path.display(), yaml::BEYOND_LIMITS);
            return invalid_cloud_config(
                message,
                "copy this cloud to a file of its own, and name that in OS_CLIENT_CONFIG_FILE",
            );
        }
        let remedy = "check the indentation, and put a password in quotes";
        invalid_cloud_config(
            format!(
                "{}{line}: this is not YAML in the form of a clouds.yaml",
                path.display()
            ),
            remedy,
        )
    })?;
    Ok(file.unwrap_or_default().clouds.unwrap_or_default())
}

impl CloudCredentials {
    /// Finds the settings of the named cloud. The result is `None` if no cloud is named and there
    /// is none to choose.
    pub fn find(root: &HostRoot, name: Option<String>) -> Result<Option<Self>, Problem> {
        let name = name.or_else(|| env_var("OS_CLOUD"));
        let is_named = name.is_some();
        let environment = std::env::vars_os().filter_map(|(key, value)| {
            Some((
                key.to_str()?.strip_prefix("OS_")?.to_ascii_lowercase(),
                value.into_string().ok()?,
            ))
        });
        let mut values: BTreeMap<String, String> =
            environment.filter(|(_, value)| !value.is_empty()).collect();
        if !is_named
            && ["auth_url", "username", "application_credential_id"]
                .iter()
                .any(|key| values.contains_key(*key))
        {
            return Ok(Some(Self {
                origin: "the OS_* variables".into(),
                values,
            }));
        }
        let path = locate(root, "clouds", "OS_CLIENT_CONFIG_FILE");
        let mut clouds = load(path.as_deref())?;
        let file_name = path.map(|path| path.display().to_string());
        let names = comma_separated(clouds.keys());
        let Some(name) = name.or_else(|| clouds.keys().next().cloned()) else {
            return Ok(None);
        };
        if !is_named && clouds.len() > 1 {
            let message = format!("{} has several clouds", file_name.unwrap_or_default());
            return Err(invalid_cloud_config(
                message,
                format!("choose one of {names} with --os-cloud"),
            ));
        }
        let not_found = |remedy: String| {
            invalid_cloud_config(format!("no clouds.yaml has the cloud {name:?}"), remedy)
        };
        let Some(file_name) = file_name else {
            return Err(not_found(
                "write one, or name it in OS_CLIENT_CONFIG_FILE".into(),
            ));
        };
        let Some(cloud) = clouds.remove(&name) else {
            return Err(not_found(format!("{file_name} has: {names}")));
        };
        // Variables for another cloud must not mix in. These few say nothing of which cloud is meant.
        values.retain(|key, _| ["password", "cacert", "api_timeout"].contains(&key.as_str()));
        let secure =
            load(locate(root, "secure", "OS_CLIENT_SECURE_FILE").as_deref())?.remove(&name);
        values.extend(cloud.values());
        if let Some(secure) = secure {
            values.extend(secure.values());
        }
        if let Some(region) = env_var("OS_REGION_NAME") {
            values.insert("region_name".to_owned(), region);
        }
        Ok(Some(Self {
            origin: format!("the cloud {name:?} in {file_name}"),
            values,
        }))
    }

    /// Returns the value of the first of `keys` that is set.
    pub(super) fn get(&self, keys: &[&str]) -> Option<&str> {
        keys.iter()
            .find_map(|key| self.values.get(*key).filter(|value| !value.is_empty()))
            .map(String::as_str)
    }

    pub(super) fn require(&self, keys: &[&str]) -> Result<&str, Problem> {
        self.get(keys)
            .ok_or_else(|| self.lacks(keys.first().unwrap_or(&"")))
    }

    pub(super) fn lacks(&self, key: &str) -> Problem {
        invalid_cloud_config(
            format!("`{key}` is missing from {}", self.origin),
            format!("set it under `auth`, or as OS_{}", key.to_uppercase()),
        )
    }

    pub(super) fn flag(&self, key: &str) -> Option<bool> {
        self.get(&[key])
            .map(|text| !["false", "no", "off", "0"].contains(&text.to_lowercase().as_str()))
    }
}
