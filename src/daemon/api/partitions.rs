//! The routes of partitions: the seven calls of Graphcore's V-IPU, of which `/v1/devices` is one.

use std::sync::Arc;

use axum::extract::State;
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::{Extension, Json};
use serde::Deserialize;
use serde_json::Value;
use tokio::time::Instant;
use utoipa::{IntoParams, ToSchema};

use super::failure::{Name as InPath, Query, Raw, Whole};
use super::idempotency::{KeyHeader, Keyed};
use super::pools::{CHANGE_PATIENCE, OfPool, bad_value, name, optional_name, refusal, refuse};
use super::{Api, Failure, off_thread};
use crate::model::{Name, Problem, Usage};
use crate::pool::partitions::{self, Devices, Order};
use crate::pool::requests::check_text;
use crate::pool::{Ask, Book, IdempotencyKey, Operation, Partition, Sight, Snapshot, Time, User};
use crate::view::partition::{
    PartitionConfig, PartitionList, PartitionResource, PartitionStatus, StatusReply,
};
use crate::{host, reconcile};

/// V-IPU's requirements that no GPU could meet, each with what to do instead.
const MEANINGLESS: [(&str, &str); 8] = [
    ("ipulink_routing_type", "leave it out: GPUs have no IPU links to route"),
    ("num_ipulink_segments", "leave it out: GPUs have no IPU links"),
    ("gw_routing_type", "leave it out: GPUs have no gateways"),
    ("sync_type", "leave it out: GPUs have no sync groups"),
    ("reconfigurable", "leave it out: GPUs have no fabric to reconfigure"),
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
    fn devices(self) -> Result<Devices, Failure> {
        let texts = self.devices.iter().flatten().map(|text| ("devices", text));
        let texts = texts
            .chain(self.type_name.iter().map(|text| ("type", text)))
            .chain(self.model.iter().map(|text| ("model", text)));
        texts.into_iter().try_for_each(|(key, text)| check_text(key, text)).map_err(refuse)?;
        let (size, memory_gb) =
            (self.size.map(|size| size.0), self.memory_gb.map(|own| own.0).filter(|own| *own > 0));
        let Some(named) = self.devices.filter(|all| !all.is_empty()) else {
            return Ok(Devices::Like(Ask {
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
                .map_or((&**text, self.type_name.as_deref()), |(at, own)| (at, Some(own)));
            let remedy = "write one such as 0000:17:00.0=A100D-2-20C";
            let own = own.ok_or_else(|| bad_value(format!("the device {text:?} has no type"), remedy))?;
            Ok((address.parse().map_err(|cause: String| bad_value(cause, remedy))?, own.to_owned()))
        };
        named.iter().map(parse).collect::<Result<_, _>>().map(Devices::Named)
    }
}

fn refuse_meaningless(body: &Raw) -> Result<(), Failure> {
    let value: Value = body.parse()?;
    let given =
        MEANINGLESS.iter().filter(|(key, _)| value.get(key).or(value["requirements"].get(key)).is_some());
    let problems: Vec<Problem> = given
        .map(|(key, remedy)| {
            Problem::invalid("unsupported", format!("`{key}` has no meaning for GPUs"), *remedy)
        })
        .collect();
    if problems.is_empty() { Ok(()) } else { Err(Failure(StatusCode::BAD_REQUEST, problems)) }
}

fn in_path(text: &str) -> Result<Name, Failure> {
    text.parse().map_err(|_| Failure::not_found("such partition", "/v1/partitions lists yours"))
}

impl Api {
    /// Creates a partition or a share, once for each key.
    pub(super) async fn create_named(
        &self,
        key: Option<IdempotencyKey>,
        name: &Name,
        create: impl FnOnce(&mut Book, &Sight, Time) -> Result<(), Vec<Problem>> + Send + 'static,
    ) -> Result<Snapshot, Failure> {
        let own = name.clone();
        let create = move |book: &mut Book, sight: &Sight, now: Time| {
            create(book, sight, now)?;
            Ok(book.partitions.get(&own).map_or(0, |partition| partition.serial))
        };
        let (serial, committed) = self.create(key, create).await?;
        if committed.book.partitions.get(name).is_none_or(|partition| partition.serial != serial) {
            let message =
                format!("{name} was created under this idempotency key, and has been removed since");
            return Err(refuse(Problem::failed("wrong-state", message, "use a new key to create another")));
        }
        Ok(committed)
    }

    /// Waits a little for the operation that `committed` has, and says whether it has ended.
    pub(super) async fn outcome(
        &self,
        name: &Name,
        committed: &Snapshot,
    ) -> Result<(bool, Option<PartitionResource>), Failure> {
        let until = Instant::now() + CHANGE_PATIENCE;
        let Some(asked) = committed.book.partitions.get(name) else { return Ok((true, None)) };
        // Once it is gone, anybody may have taken its name.
        let own =
            |now: &Snapshot| now.book.partitions.get(name).filter(|own| own.serial == asked.serial).cloned();
        let is_over = |now: &Snapshot| own(now).is_none_or(|own| own.is_at_rest());
        let mut now = self.pools_once(until, is_over).await?;
        if own(&now).is_some_and(|own| own.operation == Operation::Failed && own.relocatable) {
            now = self.pools_once(until, |later| later.has_passed(&now) && is_over(later)).await?;
        }
        match own(&now) {
            None => Ok((true, Some(PartitionResource::of(asked, &now.sight).removed()))),
            Some(own) if own.is_at_rest() && !own.errors.is_empty() => Err(refusal(own.errors)),
            Some(own) => Ok((own.is_at_rest(), Some(PartitionResource::of(&own, &now.sight)))),
        }
    }

    /// The guests are looked for anew, which asks no driver.
    pub(super) async fn disturb(
        self: Arc<Self>,
        name: Name,
        edit: impl FnOnce(&mut Book, &Sight, &Usage, &Name) -> Result<(), Vec<Problem>> + Send + 'static,
    ) -> Result<(StatusCode, Option<PartitionResource>), Failure> {
        let (host, scene, own) = (self.desk.host.clone(), self.board.scene(), name.clone());
        let look = move || {
            let mut usage = reconcile::claims(&host, &scene.config);
            host::scan_holders(&host, &mut usage);
            Ok(usage)
        };
        let usage = off_thread(look).await?;
        let committed = self.commit(move |book, sight, _| edit(book, sight, &usage, &own)).await?;
        let (is_over, partition) = self.outcome(&name, &committed).await?;
        Ok((if is_over { StatusCode::OK } else { StatusCode::ACCEPTED }, partition))
    }

    async fn partition<T>(
        &self,
        user: &User,
        text: &str,
        show: impl FnOnce(&Partition, &Sight) -> T,
    ) -> Result<T, Failure> {
        let snapshot = self.pools().await?;
        Ok(show(partitions::find(&snapshot.book, user, &in_path(text)?).map_err(refuse)?, &snapshot.sight))
    }
}

/// List the caller's partitions, or for an administrator all
#[utoipa::path(get, path = "/v1/partitions", operation_id = "listPartitions", params(OfPool), responses((status = OK, description = "The partitions", body = PartitionList)))]
pub async fn list(
    State(api): State<Arc<Api>>,
    Extension(user): Extension<User>,
    Query(query): Query<OfPool>,
) -> Result<Json<PartitionList>, Failure> {
    let Snapshot { book, sight, .. } = api.pools().await?;
    let own = book
        .partitions
        .values()
        .filter(|partition| user.may_see(&partition.owner) && query.has(&partition.pool));
    Ok(Json(PartitionList {
        partitions: own.map(|partition| PartitionResource::of(partition, &sight)).collect(),
    }))
}

/// Create a partition, whole or not at all
#[utoipa::path(
    post, path = "/v1/partitions", operation_id = "createPoolPartition", params(KeyHeader), request_body = NewPartition,
    responses((status = CREATED, description = "It is stored, and active unless that takes over 3 s", body = PartitionResource)),
)]
pub async fn create(
    State(api): State<Arc<Api>>,
    Extension(user): Extension<User>,
    Keyed(body, key): Keyed,
) -> Result<Response, Failure> {
    refuse_meaningless(&body)?;
    let NewPartition { requirements, disable_auto_reset, relocatable } = body.parse()?;
    let (id, pool) = (name(&requirements.id)?, optional_name(requirements.pool.as_deref())?);
    let groups = requirements.groups.map_or(1, |groups| groups.0);
    let order = Order {
        name: id.clone(),
        pool,
        groups,
        devices: requirements.devices()?,
        auto_reset: !disable_auto_reset,
        relocatable,
    };
    let create =
        move |book: &mut Book, sight: &Sight, now| partitions::create(book, sight, now, &user, &order);
    let committed = api.create_named(key, &id, create).await?;
    let (_, partition) = api.outcome(&id, &committed).await?;
    Ok((StatusCode::CREATED, [(header::LOCATION, format!("/v1/partitions/{id}"))], Json(partition))
        .into_response())
}

/// Get a partition
#[utoipa::path(get, path = "/v1/partitions/{partition_id}", operation_id = "getPartition", params(("partition_id" = String, Path)), responses((status = OK, description = "The partition", body = PartitionResource)))]
pub async fn fetch(
    State(api): State<Arc<Api>>,
    Extension(user): Extension<User>,
    InPath(id): InPath,
) -> Result<Json<PartitionResource>, Failure> {
    api.partition(&user, &id, PartitionResource::of).await.map(Json)
}

/// Get a partition's status
#[utoipa::path(get, path = "/v1/partitions/{partition_id}/status", operation_id = "getPartitionStatus", params(("partition_id" = String, Path)), responses((status = OK, description = "The status", body = StatusReply)))]
pub async fn status(
    State(api): State<Arc<Api>>,
    Extension(user): Extension<User>,
    InPath(id): InPath,
) -> Result<Json<StatusReply>, Failure> {
    Ok(Json(StatusReply { status: api.partition(&user, &id, PartitionStatus::of).await? }))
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
    State(api): State<Arc<Api>>,
    Extension(user): Extension<User>,
    InPath(id): InPath,
    Query(OfGroup { group }): Query<OfGroup>,
) -> Result<Json<PartitionConfig>, Failure> {
    let show = |own: &Partition, sight: &Sight| own.share.is_none().then(|| PartitionConfig::of(own, sight));
    let mut config = api.partition(&user, &id, show).await?.ok_or_else(|| {
        let remedy = format!("`vgpuctl share show {id}` has its CDI device");
        refuse(Problem::failed("wrong-state", format!("{id} is a share, which no VM can have"), remedy))
    })?;
    let count = config.groups.len();
    config.groups.retain(|own| group.is_none_or(|group| own.id == u32::from(group)));
    match count.checked_sub(1) {
        None => Err(refuse(Problem::failed(
            "wrong-state",
            format!("partition {id} has no devices"),
            "see its status",
        ))),
        Some(last) if config.groups.is_empty() => {
            Err(Failure::not_found("such group", &format!("it has the groups 0 to {last}")))
        }
        Some(_) => Ok(Json(config)),
    }
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct Removal {
    /// Forget it even if the driver fails, and put what is left in quarantine. A guest or a container still keeps it from going.
    pub force: Option<bool>,
}

/// Remove a partition that no guest holds or claims
#[utoipa::path(
    delete, path = "/v1/partitions/{partition_id}", operation_id = "removePartition", params(("partition_id" = String, Path), Removal),
    responses((status = OK, description = "It is gone", body = PartitionResource), (status = ACCEPTED, description = "It is being removed", body = PartitionResource)),
)]
pub async fn remove(
    State(api): State<Arc<Api>>,
    Extension(user): Extension<User>,
    InPath(id): InPath,
    Query(Removal { force }): Query<Removal>,
) -> Result<Response, Failure> {
    let edit = move |book: &mut Book, sight: &Sight, usage: &Usage, name: &Name| {
        partitions::remove(book, sight, usage, &user, name, force == Some(true))
    };
    api.disturb(in_path(&id)?, edit)
        .await
        .map(|(status, partition)| (status, Json(partition)).into_response())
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
    State(api): State<Arc<Api>>,
    Extension(user): Extension<User>,
    InPath(id): InPath,
    body: Raw,
) -> Result<Response, Failure> {
    let Reset { relocatable } =
        if matches!(body.0.trim_ascii(), b"" | b"null") { Reset::default() } else { body.parse()? };
    let edit = move |book: &mut Book, sight: &Sight, usage: &Usage, name: &Name| {
        partitions::reset(book, sight, usage, &user, name, relocatable)
    };
    api.disturb(in_path(&id)?, edit)
        .await
        .map(|(status, partition)| (status, Json(partition)).into_response())
}
