//! The routes of partitions: the seven calls of Graphcore's V-IPU, of which `/v1/devices` is one.

use axum::extract::State;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use axum::{Extension, Json};
use serde::Deserialize;
use serde_json::Value;
use utoipa::{IntoParams, ToSchema};
use vgpuctl_agent::pool::admission::check_text;
use vgpuctl_agent::pool::partitions::{PartitionSpec, RequestedDevices};
use vgpuctl_agent::pool::{AuthenticatedUser, DeviceRequirements};
use vgpuctl_agent::service::{PartitionCallResult, PartitionOperationProgress};
use vgpuctl_core::model::{ObjectName, Problem, ProblemCode};

use super::partition::{
    PartitionConfig, PartitionList, PartitionResource, PartitionStatus, PartitionStatusReply,
};
use crate::daemon::http::error::HttpError;
use crate::daemon::http::extract::{PathParameter, QueryParameters, RawBody, WholeNumber};
use crate::daemon::http::idempotency::{BodyWithIdempotencyKey, IdempotencyKeyHeader};
use crate::daemon::http::values::{
    PoolFilter, RemovalQuery, bad_value, name, optional_name, refuse,
};
use crate::daemon::http::{HttpJsonResult, HttpStateExtractor, created};

/// No GPU could meet these requirements of V-IPU's. Each comes with what to do instead.
const IPU_ONLY_REQUIREMENTS: [(&str, &str); 8] = [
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
    requirements: PartitionRequirements,
    #[serde(default)]
    disable_auto_reset: bool,
    /// A device that is put in quarantine is replaced elsewhere, once no guest names it.
    #[serde(default)]
    relocatable: bool,
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[schema(as = Requirements)]
struct PartitionRequirements {
    #[schema(example = "render")]
    id: String,
    /// Or `allocation_id`. By default, the first of the caller's that has room.
    #[serde(alias = "allocation_id")]
    pool: Option<String>,
    /// How many devices, by default 1.
    size: Option<WholeNumber>,
    /// With neither this nor `memory_gb`, each device is the largest vGPU.
    #[serde(rename = "type")]
    #[schema(example = "A100D-1-10C")]
    type_name: Option<String>,
    /// At least so much for each device.
    memory_gb: Option<WholeNumber>,
    /// Words of the card's name.
    model: Option<String>,
    /// A GPU or a VF for each device, with `=TYPE` after it unless that is `type`.
    devices: Option<Vec<String>>,
    /// Or `num_gcds`. How many equal groups the devices make, by default 1.
    #[serde(alias = "num_gcds")]
    groups: Option<WholeNumber>,
}

impl PartitionRequirements {
    fn devices(self) -> Result<RequestedDevices, HttpError> {
        for (key, texts) in [
            ("devices", self.devices.as_deref().unwrap_or_default()),
            ("type", self.type_name.as_slice()),
            ("model", self.model.as_slice()),
        ] {
            for text in texts {
                check_text(key, text).map_err(refuse)?;
            }
        }
        let size = self.size.map(|size| size.0);
        let memory_gb = self.memory_gb.map(|gb| gb.0).filter(|gb| *gb > 0);
        let Some(named) = self.devices.filter(|all| !all.is_empty()) else {
            return Ok(RequestedDevices::Matching(DeviceRequirements {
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
            let remedy = "write one such as 0000:17:00.0=A100D-2-20C";
            let (address, type_name) = text
                .split_once('=')
                .or_else(|| Some((text, self.type_name.as_ref()?)))
                .ok_or_else(|| bad_value(format!("the device {text:?} has no type"), remedy))?;
            let address = address
                .parse()
                .map_err(|cause: String| bad_value(cause, remedy))?;
            Ok((address, type_name.to_owned()))
        };
        named
            .iter()
            .map(parse)
            .collect::<Result<_, _>>()
            .map(RequestedDevices::Named)
    }
}

fn refuse_ipu_requirements(body: &RawBody) -> Result<(), HttpError> {
    let value: Value = body.parse()?;
    let given = IPU_ONLY_REQUIREMENTS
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

fn parse_name(text: &str) -> Result<ObjectName, HttpError> {
    text.parse()
        .map_err(|_| HttpError::not_found("such partition", "/v1/partitions lists yours"))
}

fn resource(outcome: &PartitionCallResult) -> Json<PartitionResource> {
    let resource = PartitionResource::of(&outcome.partition, &outcome.context);
    Json(
        if outcome.completion == PartitionOperationProgress::Removed {
            resource.removed()
        } else {
            resource
        },
    )
}

fn change_response(outcome: &PartitionCallResult) -> Response {
    let status = if outcome.completion == PartitionOperationProgress::InProgress {
        StatusCode::ACCEPTED
    } else {
        StatusCode::OK
    };
    (status, resource(outcome)).into_response()
}

/// List the caller's partitions, or for an administrator all
#[utoipa::path(get, path = "/v1/partitions", operation_id = "listPartitions", params(PoolFilter), responses((status = OK, description = "The partitions", body = PartitionList)))]
pub async fn list(
    State(api): HttpStateExtractor,
    Extension(user): Extension<AuthenticatedUser>,
    QueryParameters(query): QueryParameters<PoolFilter>,
) -> HttpJsonResult<PartitionList> {
    let (partitions, context) = api.service.partitions(&user, query.pool.as_deref()).await?;
    Ok(Json(PartitionList {
        partitions: partitions
            .iter()
            .map(|partition| PartitionResource::of(partition, &context))
            .collect(),
    }))
}

/// Create a partition, whole or not at all
#[utoipa::path(
    post, path = "/v1/partitions", operation_id = "createPoolPartition", params(IdempotencyKeyHeader), request_body = NewPartition,
    responses((status = CREATED, description = "It is stored, and active unless that takes over 3 s", body = PartitionResource)),
)]
pub async fn create(
    State(api): HttpStateExtractor,
    Extension(user): Extension<AuthenticatedUser>,
    BodyWithIdempotencyKey(body, key): BodyWithIdempotencyKey,
) -> Result<Response, HttpError> {
    refuse_ipu_requirements(&body)?;
    let NewPartition {
        requirements,
        disable_auto_reset,
        relocatable,
    } = body.parse()?;
    let id = name(&requirements.id)?;
    let pool = optional_name(requirements.pool.as_deref())?;
    let groups = requirements.groups.map_or(1, |groups| groups.0);
    let spec = PartitionSpec {
        name: id.clone(),
        pool,
        groups,
        devices: requirements.devices()?,
        auto_reset: !disable_auto_reset,
        relocatable,
    };
    let outcome = api.service.create_partition(user, key, spec).await?;
    Ok(created(format!("/v1/partitions/{id}"), resource(&outcome)))
}

/// Get a partition
#[utoipa::path(get, path = "/v1/partitions/{partition_id}", operation_id = "getPartition", params(("partition_id" = String, Path)), responses((status = OK, description = "The partition", body = PartitionResource)))]
pub async fn fetch(
    State(api): HttpStateExtractor,
    Extension(user): Extension<AuthenticatedUser>,
    PathParameter(id): PathParameter,
) -> HttpJsonResult<PartitionResource> {
    let (partition, context) = api.service.partition(&user, &parse_name(&id)?).await?;
    Ok(Json(PartitionResource::of(&partition, &context)))
}

/// Get a partition's status
#[utoipa::path(get, path = "/v1/partitions/{partition_id}/status", operation_id = "getPartitionStatus", params(("partition_id" = String, Path)), responses((status = OK, description = "The status", body = PartitionStatusReply)))]
pub async fn status(
    State(api): HttpStateExtractor,
    Extension(user): Extension<AuthenticatedUser>,
    PathParameter(id): PathParameter,
) -> HttpJsonResult<PartitionStatusReply> {
    let (partition, context) = api.service.partition(&user, &parse_name(&id)?).await?;
    Ok(Json(PartitionStatusReply {
        status: PartitionStatus::of(&partition, &context),
    }))
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct DeviceGroupQuery {
    /// Only this one, counted from 0.
    #[serde(alias = "gcd_id")]
    #[param(maximum = 255)]
    group: Option<u8>,
}

/// Get libvirt's XML for each of a partition's groups
#[utoipa::path(get, path = "/v1/partitions/{partition_id}/config", operation_id = "getPartitionConfig", params(("partition_id" = String, Path), DeviceGroupQuery), responses((status = OK, description = "The groups", body = PartitionConfig)))]
pub async fn config(
    State(api): HttpStateExtractor,
    Extension(user): Extension<AuthenticatedUser>,
    PathParameter(id): PathParameter,
    QueryParameters(DeviceGroupQuery { group }): QueryParameters<DeviceGroupQuery>,
) -> HttpJsonResult<PartitionConfig> {
    let (partition, context) = api.service.partition(&user, &parse_name(&id)?).await?;
    if partition.share.is_some() {
        let remedy = format!("`vgpuctl share show {id}` has its CDI device");
        return Err(refuse(Problem::failed(
            ProblemCode::WrongState,
            format!("{id} is a share, which no VM can have"),
            remedy,
        )));
    }
    let mut config = PartitionConfig::of(&partition, &context);
    let count = config.groups.len();
    if let Some(wanted) = group {
        config.groups.retain(|group| group.id == u32::from(wanted));
    }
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
    State(api): HttpStateExtractor,
    Extension(user): Extension<AuthenticatedUser>,
    PathParameter(id): PathParameter,
    QueryParameters(RemovalQuery { force }): QueryParameters<RemovalQuery>,
) -> Result<Response, HttpError> {
    Ok(change_response(
        &api.service
            .remove_partition(user, parse_name(&id)?, force == Some(true))
            .await?,
    ))
}

#[derive(Default, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[schema(as = Reset)]
pub struct ResetPartitionBody {
    /// True makes it relocatable from now on. False leaves that as it is.
    #[serde(default)]
    relocatable: bool,
}

/// Make a partition's devices anew, under the same UUIDs
#[utoipa::path(
    post, path = "/v1/partitions/{partition_id}/reset", operation_id = "resetPartition", params(("partition_id" = String, Path)), request_body = Option<ResetPartitionBody>,
    responses((status = OK, description = "It has been reset", body = PartitionResource), (status = ACCEPTED, description = "It is being reset", body = PartitionResource)),
)]
pub async fn reset(
    State(api): HttpStateExtractor,
    Extension(user): Extension<AuthenticatedUser>,
    PathParameter(id): PathParameter,
    body: RawBody,
) -> Result<Response, HttpError> {
    let ResetPartitionBody { relocatable } = if matches!(body.0.trim_ascii(), b"" | b"null") {
        ResetPartitionBody::default()
    } else {
        body.parse()?
    };
    Ok(change_response(
        &api.service
            .reset_partition(user, parse_name(&id)?, relocatable)
            .await?,
    ))
}
