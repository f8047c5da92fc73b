//! The routes of templates, with the paths, the fields and the envelope of EGS's GPR templates.

use std::sync::Arc;
use std::time::Duration;

use axum::extract::{Request, State};
use axum::http::{Method, StatusCode, header};
use axum::middleware::Next;
use axum::response::Response;
use axum::{Extension, Json};
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use super::failure::{Body, Query, Whole};
use super::idempotency::{KeyHeader, Keyed};
use super::pools::{self, Priority, name, refuse};
use super::{Api, Failure};
use crate::model::{Name, Problem};
use crate::pool::templates::{self, Template};
use crate::pool::{Book, Terms, User};

pub const TEMPLATES_ROUTE: &str = "/api/v1/gpr-template";
/// With this header the command line gets its errors in the usual shape. It is no part of the public interface.
pub const PLAIN_ERRORS: &str = "vgpuctl-plain-errors";
const REFUSED: &str = "UPSTREAM_REQUEST_ERROR";

#[derive(Serialize, ToSchema)]
#[serde(rename_all = "camelCase")]
#[schema(as = TemplateReply)]
pub struct Envelope<T> {
    status_code: u16,
    status: &'static str,
    message: &'static str,
    data: T,
}

fn success<T>(data: T) -> Json<Envelope<T>> {
    Json(Envelope { status_code: 200, status: "OK", message: "Success", data })
}

#[derive(Serialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct TemplateRefusal {
    status_code: u16,
    status: &'static str,
    message: &'static str,
    /// Always null.
    data: Option<String>,
    #[schema(inline)]
    error: Cause,
}

#[derive(Serialize, ToSchema)]
#[serde(rename_all = "camelCase")]
struct Cause {
    error_key: &'static str,
    message: &'static str,
    /// The cause and the remedy, and then a `Reason`.
    data: String,
}

/// It stands before the guard, whose refusals get the envelope too.
pub async fn envelop_errors(request: Request, next: Next) -> Response {
    let is_ours =
        request.uri().path().starts_with(TEMPLATES_ROUTE) && !request.headers().contains_key(PLAIN_ERRORS);
    let message = match *request.method() {
        Method::POST => "Error while creating a GPR Template",
        Method::PUT => "Error while updating GPR template",
        Method::DELETE => "Error while deleting GPR template",
        _ => "Error while getting GPR template",
    };
    let mut response = next.run(request).await;
    let Some(Failure(status, problems)) = response.extensions_mut().remove::<Failure>().filter(|_| is_ours)
    else {
        return response;
    };
    let reason = match status {
        StatusCode::CONFLICT => "AlreadyExists".to_owned(),
        StatusCode::UNPROCESSABLE_ENTITY => "Invalid".to_owned(),
        other => other.canonical_reason().unwrap_or_default().replace(' ', ""),
    };
    let cause = problems.first().map(|problem| format!("{problem} ({})", problem.remedy)).unwrap_or_default();
    let error = Cause { error_key: REFUSED, message, data: format!("Error: {cause}; Reason: {reason}") };
    let refusal =
        TemplateRefusal { status_code: status.as_u16(), status: REFUSED, message, data: None, error };
    response.headers_mut().remove(header::CONTENT_LENGTH);
    response.map(|_| serde_json::to_vec(&refusal).unwrap_or_default().into())
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct TemplateFields {
    #[schema(example = "small")]
    name: String,
    /// It stands for the pool of that name, if there is one.
    cluster_name: String,
    #[serde(rename = "numberOfGPUs")]
    #[schema(example = 1)]
    size: Whole,
    /// Kept, and of no effect.
    instance_type: String,
    /// A request for more than 1 is refused.
    #[serde(rename = "numberOfGPUNodes")]
    #[schema(example = 1)]
    nodes: Whole,
    #[schema(example = 101)]
    priority: Priority,
    /// In GB, and also spelt `memoryPerGpu`. With none, or 0, each device is a whole GPU.
    #[serde(rename = "memoryPerGPU", alias = "memoryPerGpu")]
    memory: Option<Whole>,
    /// Words of a card's name, or a vGPU type. Empty is any.
    gpu_shape: String,
    /// As `0d0h1m`, `75h3m0s` or `DDHHMM`.
    #[schema(example = "0d2h0m")]
    exit_duration: String,
    idle_time_out_duration: Option<String>,
    /// By default true if there is an idle timeout.
    enforce_idle_time_out: Option<bool>,
    enable_eviction: Option<bool>,
    requeue_on_failure: Option<bool>,
}

fn duration(key: &str, text: &str) -> Result<Duration, Failure> {
    let digits = Some(text).filter(|text| text.len() == 6 && text.bytes().all(|byte| byte.is_ascii_digit()));
    let spelt = digits.map(|all| format!("{}d{}h{}m", &all[..2], &all[2..4], &all[4..]));
    pools::duration(key, spelt.as_deref().unwrap_or(text)).map(|time| Duration::from_secs(time.as_secs()))
}

impl TemplateFields {
    fn template(self, user: &User) -> Result<Template, Failure> {
        let idle = duration("idleTimeOutDuration", &self.idle_time_out_duration.unwrap_or_default())?;
        let terms = Terms {
            priority: self.priority.number()?,
            duration: duration("exitDuration", &self.exit_duration)?,
            idle_timeout: Some(idle).filter(|time| !time.is_zero()),
            may_evict: self.enable_eviction.unwrap_or(false),
            requeue_on_failure: self.requeue_on_failure.unwrap_or(false),
        };
        Ok(Template {
            name: name(&self.name)?,
            owner: user.owner.clone(),
            cluster: self.cluster_name,
            instance_type: self.instance_type,
            nodes: self.nodes.0,
            size: self.size.0,
            shape: self.gpu_shape,
            memory_gb: self.memory.map_or(0, |own| own.0),
            enforces_idle_timeout: self.enforce_idle_time_out.unwrap_or(!idle.is_zero()),
            terms,
        })
    }
}

#[derive(Serialize, ToSchema)]
#[serde(rename_all = "camelCase")]
#[schema(as = Template)]
pub struct TemplateResource {
    name: Name,
    cluster_name: String,
    #[serde(rename = "numberOfGPUs")]
    size: u32,
    instance_type: String,
    exit_duration: String,
    #[serde(rename = "numberOfGPUNodes")]
    nodes: u32,
    gpu_shape: String,
    memory_per_gpu: u32,
    priority: u32,
    enable_eviction: bool,
    requeue_on_failure: bool,
    /// Empty if it has none.
    idle_time_out_duration: String,
    enforce_idle_time_out: bool,
}

impl TemplateResource {
    fn of(template: &Template) -> Self {
        let text = |time: Duration| {
            format!("{}h{}m{}s", time.as_secs() / 3600, time.as_secs() / 60 % 60, time.as_secs() % 60)
        };
        Self {
            name: template.name.clone(),
            cluster_name: template.cluster.clone(),
            size: template.size,
            instance_type: template.instance_type.clone(),
            exit_duration: text(template.terms.duration),
            nodes: template.nodes,
            gpu_shape: template.shape.clone(),
            memory_per_gpu: template.memory_gb,
            priority: template.terms.priority,
            enable_eviction: template.terms.may_evict,
            requeue_on_failure: template.terms.requeue_on_failure,
            idle_time_out_duration: template.terms.idle_timeout.map(text).unwrap_or_default(),
            enforce_idle_time_out: template.enforces_idle_timeout,
        }
    }
}

#[derive(Serialize, ToSchema)]
pub struct Templates {
    items: Vec<TemplateResource>,
}

impl Templates {
    fn of(book: &Book) -> Self {
        Self { items: book.templates.values().map(TemplateResource::of).collect() }
    }
}

#[derive(Serialize, ToSchema)]
#[serde(untagged)]
pub enum OneOrAll {
    One(TemplateResource),
    All(Templates),
}

#[derive(Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct TemplateName {
    gpr_template_name: String,
}

#[derive(Serialize, ToSchema)]
pub struct Nothing {}

#[derive(Deserialize, IntoParams)]
#[serde(rename_all = "camelCase")]
#[into_params(parameter_in = Query)]
pub struct Named {
    /// Without it, all are listed.
    gpr_template_name: Option<String>,
}

fn known(text: &str) -> Result<Name, Failure> {
    text.parse().map_err(|_| Failure::not_found("such template", "/api/v1/gpr-template/list has them all"))
}

impl Api {
    async fn change_templates(
        self: &Arc<Self>,
        edit: impl FnOnce(&mut Book) -> Result<(), Problem> + Send + 'static,
    ) -> Result<(), Failure> {
        self.commit(|book, _, _| edit(book).map_err(|problem| vec![problem])).await.map(drop)
    }
}

/// Get a template
#[utoipa::path(
    get, path = "/api/v1/gpr-template", operation_id = "getTemplate", params(Named),
    responses((status = OK, description = "The template", body = Envelope<OneOrAll>), (status = NOT_FOUND, body = TemplateRefusal)),
)]
pub async fn fetch(
    State(api): State<Arc<Api>>,
    Query(query): Query<Named>,
) -> Result<Json<Envelope<OneOrAll>>, Failure> {
    let book = api.pools().await?.book;
    Ok(success(match query.gpr_template_name {
        Some(text) => {
            OneOrAll::One(TemplateResource::of(templates::find(&book, &known(&text)?).map_err(refuse)?))
        }
        None => OneOrAll::All(Templates::of(&book)),
    }))
}

/// List the templates
#[utoipa::path(get, path = "/api/v1/gpr-template/list", operation_id = "listTemplates", responses((status = OK, description = "The templates", body = Envelope<Templates>)))]
pub async fn list(State(api): State<Arc<Api>>) -> Result<Json<Envelope<Templates>>, Failure> {
    Ok(success(Templates::of(&api.pools().await?.book)))
}

/// Create a template, whether or not a pool fits it
#[utoipa::path(post, path = "/api/v1/gpr-template", operation_id = "createTemplate", params(KeyHeader), request_body = TemplateFields, responses((status = OK, description = "It is stored", body = Envelope<TemplateName>)))]
pub async fn create(
    State(api): State<Arc<Api>>,
    Extension(user): Extension<User>,
    Keyed(body, key): Keyed,
) -> Result<Json<Envelope<TemplateName>>, Failure> {
    let template = body.parse::<TemplateFields>()?.template(&user)?;
    let gpr_template_name = template.name.to_string();
    api.create(key, move |book, _, _| {
        templates::create(book, &user, template).map(|()| 0).map_err(|own| vec![own])
    })
    .await?;
    Ok(success(TemplateName { gpr_template_name }))
}

/// Replace one of the caller's templates
#[utoipa::path(put, path = "/api/v1/gpr-template", operation_id = "updateTemplate", request_body = TemplateFields, responses((status = OK, description = "It is stored", body = Envelope<Nothing>)))]
pub async fn update(
    State(api): State<Arc<Api>>,
    Extension(user): Extension<User>,
    Body(fields): Body<TemplateFields>,
) -> Result<Json<Envelope<Nothing>>, Failure> {
    let template = fields.template(&user)?;
    api.change_templates(move |book| templates::update(book, &user, template))
        .await
        .map(|()| success(Nothing {}))
}

/// Delete one of the caller's templates
#[utoipa::path(delete, path = "/api/v1/gpr-template", operation_id = "deleteTemplate", request_body = TemplateName, responses((status = OK, description = "It is gone", body = Envelope<Nothing>)))]
pub async fn delete(
    State(api): State<Arc<Api>>,
    Extension(user): Extension<User>,
    Body(named): Body<TemplateName>,
) -> Result<Json<Envelope<Nothing>>, Failure> {
    let name = known(&named.gpr_template_name)?;
    api.change_templates(move |book| templates::delete(book, &user, &name))
        .await
        .map(|()| success(Nothing {}))
}
