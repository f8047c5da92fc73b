//! The routes of partitions: the seven calls of Graphcore's V-IPU, of which `/v1/devices` is one.

use std::sync::Arc;

use axum::extract::State;
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::{Extension, Json};
use serde::Deserialize;
use serde_json::Value;
use utoipa::{IntoParams, ToSchema};
use vgpuctl_agent::pool::admission::check_text;
use vgpuctl_agent::pool::partitions::{PartitionDevices, PartitionSpec};
use vgpuctl_agent::pool::{DeviceSpec, User};
use vgpuctl_agent::service::{Completion, PartitionOutcome};
use vgpuctl_core::model::{Name, Problem, ProblemCode};

use crate::compat::vipu::partition::{
    PartitionConfig, PartitionList, PartitionResource, PartitionStatus, StatusReply,
};
use crate::daemon::http::HttpApi;
use crate::daemon::http::error::{HttpError, PathParameter as InPath, Query, RawBody, Whole};
use crate::daemon::http::idempotency::{KeyHeader, KeyedBody};
use crate::daemon::http::values::{
    PoolFilter, RemovalQuery, bad_value, name, optional_name, refuse,
};

/// V-IPU's requirements that no GPU could meet, each with what to do instead.
const MEANINGLESS: [(&str, &str); 8] = [
    (
        "ipulink_routing_type",
        "leave it out: GPUs have no IPU links to route",
    ),
    (
        "num_ipulink_segments",
        "leave it out: GPUs have no IPU links",
    ),
    ("gw_routing_type", "leave it out: GPUs have no gateways"),
    ("sync_type", "leave it out: GPUs have no sync groups"),
    (
        "reconfigurable",
        "leave it out: GPUs have no fabric to reconfigure",
    ),
    ("num_replicas", "leave it out; `groups` divides the devices"),
    ("cluster_id", "name a `pool`"),
    ("ipus", "name GPUs or VFs in `devices`"),
];

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct NewPartition {
    #[schema(inline)]
    requirements: Requirements,
    #[serde(default)]
    disable_auto_reset: bool,
    /// A device that is put in quarantine is replaced elsewhere, once no guest names it.
    #[serde(default)]
    relocatable: bool,
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct Requirements {
    #[schema(example = "render")]
    id: String,
    /// Or `allocation_id`. By default, the first of the caller's that has room.
    #[serde(alias = "allocation_id")]
    pool: Option<String>,
    /// How many devices, by default 1.
    size: Option<Whole>,
    /// With neither this nor `memory_gb`, each device is the largest vGPU.
    #[serde(rename = "type")]
    #[schema(example = "A100D-1-10C")]
    type_name: Option<String>,
    /// At least so much for each device.
    memory_gb: Option<Whole>,
    /// Words of the card's name.
    model: Option<String>,
    /// A GPU or a VF for each device, with `=TYPE` after it unless that is `type`.
    devices: Option<Vec<String>>,
    /// Or `num_gcds`. How many equal groups the devices make, by default 1.
    #[serde(alias = "num_gcds")]
    groups: Option<Whole>,
}

impl Requirements {
    fn devices(self) -> Result<PartitionDevices, HttpError> {
        let texts = self.devices.iter().flatten().map(|text| ("devices", text));
        let texts = texts
            .chain(self.type_name.iter().map(|text| ("type", text)))
            .chain(self.model.iter().map(|text| ("model", text)));
        texts
            .into_iter()
            .try_for_each(|(key, text)| check_text(key, text))
            .map_err(refuse)?;
        let (size, memory_gb) = (
            self.size.map(|size| size.0),
            self.memory_gb.map(|own| own.0).filter(|own| *own > 0),
        );
        let Some(named) = self.devices.filter(|all| !all.is_empty()) else {
            return Ok(PartitionDevices::Like(DeviceSpec {
                size: size.unwrap_or(1),
                type_name: self.type_name,
                model: self.model,
                memory_gb,
            }));
        };
        if size.is_some_and(|size| size as usize != named.len())
            || memory_gb.is_some()
            || self.model.is_some()
        {
            return Err(bad_value(
                "`devices` says how many devices, and which",
                "leave out `size`, `memory_gb` and `model`",
            ));
        }
        let parse = |text: &String| {
            let (address, own) = text
                .split_once('=')
                .map_or((&**text, self.type_name.as_deref()), |(at, own)| {
                    (at, Some(own))
                });
            let remedy = "write one such as 0000:17:00.0=A100D-2-20C";
            let own =
                own.ok_or_else(|| bad_value(format!("the device {text:?} has no type"), remedy))?;
            Ok((
                address
                    .parse()
                    .map_err(|cause: String| bad_value(cause, remedy))?,
                own.to_owned(),
            ))
        };
        named
            .iter()
            .map(parse)
            .collect::<Result<_, _>>()
            .map(PartitionDevices::Named)
    }
}

fn refuse_meaningless(body: &RawBody) -> Result<(), HttpError> {
    let value: Value = body.parse()?;
    let given = MEANINGLESS
        .iter()
        .filter(|(key, _)| value.get(key).or(value["requirements"].get(key)).is_some());
    let problems: Vec<Problem> = given
        .map(|(key, remedy)| {
            Problem::invalid(
                ProblemCode::Unsupported,
                format!("`{key}` has no meaning for GPUs"),
                *remedy,
            )
        })
        .collect();
    if problems.is_empty() {
        Ok(())
    } else {
        Err(HttpError(StatusCode::BAD_REQUEST, problems))
    }
}

fn in_path(text: &str) -> Result<Name, HttpError> {
    text.parse()
        .map_err(|_| HttpError::not_found("such partition", "/v1/partitions lists yours"))
}

fn resource(outcome: &PartitionOutcome) -> Json<PartitionResource> {
    let resource = PartitionResource::of(&outcome.partition, &outcome.sight);
    Json(if outcome.completion == Completion::Removed {
        resource.removed()
    } else {
        resource
    })
}

fn after_change(outcome: &PartitionOutcome) -> Response {
    let status = if outcome.completion == Completion::InProgress {
        StatusCode::ACCEPTED
    } else {
        StatusCode::OK
    };
    (status, resource(outcome)).into_response()
}

/// List the caller's partitions, or for an administrator all
#[utoipa::path(get, path = "/v1/partitions", operation_id = "listPartitions", params(PoolFilter), responses((status = OK, description = "The partitions", body = PartitionList)))]
pub async fn list(
    State(api): State<Arc<HttpApi>>,
    Extension(user): Extension<User>,
    Query(query): Query<PoolFilter>,
) -> Result<Json<PartitionList>, HttpError> {
    let (partitions, sight) = api.service.partitions(&user, query.pool.as_deref()).await?;
    Ok(Json(PartitionList {
        partitions: partitions
            .iter()
            .map(|partition| PartitionResource::of(partition, &sight))
            .collect(),
    }))
}

/// Create a partition, whole or not at all
#[utoipa::path(
    post, path = "/v1/partitions", operation_id = "createPoolPartition", params(KeyHeader), request_body = NewPartition,
    responses((status = CREATED, description = "It is stored, and active unless that takes over 3 s", body = PartitionResource)),
)]
pub async fn create(
    State(api): State<Arc<HttpApi>>,
    Extension(user): Extension<User>,
    KeyedBody(body, key): KeyedBody,
) -> Result<Response, HttpError> {
    refuse_meaningless(&body)?;
    let NewPartition {
        requirements,
        disable_auto_reset,
        relocatable,
    } = body.parse()?;
    let (id, pool) = (
        name(&requirements.id)?,
        optional_name(requirements.pool.as_deref())?,
    );
    let groups = requirements.groups.map_or(1, |groups| groups.0);
    let order = PartitionSpec {
        name: id.clone(),
        pool,
        groups,
        devices: requirements.devices()?,
        auto_reset: !disable_auto_reset,
        relocatable,
    };
    let outcome = api.service.create_partition(user, key, order).await?;
    Ok((
        StatusCode::CREATED,
        [(header::LOCATION, format!("/v1/partitions/{id}"))],
        resource(&outcome),
    )
        .into_response())
}

/// Get a partition
#[utoipa::path(get, path = "/v1/partitions/{partition_id}", operation_id = "getPartition", params(("partition_id" = String, Path)), responses((status = OK, description = "The partition", body = PartitionResource)))]
pub async fn fetch(
    State(api): State<Arc<HttpApi>>,
    Extension(user): Extension<User>,
    InPath(id): InPath,
) -> Result<Json<PartitionResource>, HttpError> {
    let (partition, sight) = api.service.partition(&user, &in_path(&id)?).await?;
    Ok(Json(PartitionResource::of(&partition, &sight)))
}

/// Get a partition's status
#[utoipa::path(get, path = "/v1/partitions/{partition_id}/status", operation_id = "getPartitionStatus", params(("partition_id" = String, Path)), responses((status = OK, description = "The status", body = StatusReply)))]
pub async fn status(
    State(api): State<Arc<HttpApi>>,
    Extension(user): Extension<User>,
    InPath(id): InPath,
) -> Result<Json<StatusReply>, HttpError> {
    let (partition, sight) = api.service.partition(&user, &in_path(&id)?).await?;
    Ok(Json(StatusReply {
        status: PartitionStatus::of(&partition, &sight),
    }))
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct OfGroup {
    /// Only this one, counted from 0.
    #[serde(alias = "gcd_id")]
    #[param(maximum = 255)]
    group: Option<u8>,
}

/// Get libvirt's XML for each of a partition's groups
#[utoipa::path(get, path = "/v1/partitions/{partition_id}/config", operation_id = "getPartitionConfig", params(("partition_id" = String, Path), OfGroup), responses((status = OK, description = "The groups", body = PartitionConfig)))]
pub async fn config(
    State(api): State<Arc<HttpApi>>,
    Extension(user): Extension<User>,
    InPath(id): InPath,
    Query(OfGroup { group }): Query<OfGroup>,
) -> Result<Json<PartitionConfig>, HttpError> {
    let (partition, sight) = api.service.partition(&user, &in_path(&id)?).await?;
    if partition.share.is_some() {
        let remedy = format!("`vgpuctl share show {id}` has its CDI device");
        return Err(refuse(Problem::failed(
            ProblemCode::WrongState,
            format!("{id} is a share, which no VM can have"),
            remedy,
        )));
    }
    let mut config = PartitionConfig::of(&partition, &sight);
    let count = config.groups.len();
    config
        .groups
        .retain(|own| group.is_none_or(|group| own.id == u32::from(group)));
    match count.checked_sub(1) {
        None => Err(refuse(Problem::failed(
            ProblemCode::WrongState,
            format!("partition {id} has no devices"),
            "see its status",
        ))),
        Some(last) if config.groups.is_empty() => Err(HttpError::not_found(
            "such group",
            &format!("it has the groups 0 to {last}"),
        )),
        Some(_) => Ok(Json(config)),
    }
}

/// Remove a partition that no guest holds or claims
#[utoipa::path(
    delete, path = "/v1/partitions/{partition_id}", operation_id = "removePartition", params(("partition_id" = String, Path), RemovalQuery),
    responses((status = OK, description = "It is gone", body = PartitionResource), (status = ACCEPTED, description = "It is being removed", body = PartitionResource)),
)]
pub async fn remove(
    State(api): State<Arc<HttpApi>>,
    Extension(user): Extension<User>,
    InPath(id): InPath,
    Query(RemovalQuery { force }): Query<RemovalQuery>,
) -> Result<Response, HttpError> {
    Ok(after_change(
        &api.service
            .remove_partition(user, in_path(&id)?, force == Some(true))
            .await?,
    ))
}

#[derive(Default, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Reset {
    /// True makes it relocatable from now on. False leaves that as it is.
    #[serde(default)]
    relocatable: bool,
}

/// Make a partition's devices anew, under the same UUIDs
#[utoipa::path(
    post, path = "/v1/partitions/{partition_id}/reset", operation_id = "resetPartition", params(("partition_id" = String, Path)), request_body = Option<Reset>,
    responses((status = OK, description = "It has been reset", body = PartitionResource), (status = ACCEPTED, description = "It is being reset", body = PartitionResource)),
)]
pub async fn reset(
    State(api): State<Arc<HttpApi>>,
    Extension(user): Extension<User>,
    InPath(id): InPath,
    body: RawBody,
) -> Result<Response, HttpError> {
    let Reset { relocatable } = if matches!(body.0.trim_ascii(), b"" | b"null") {
        Reset::default()
    } else {
        body.parse()?
    };
    Ok(after_change(
        &api.service
            .reset_partition(user, in_path(&id)?, relocatable)
            .await?,
    ))
}
