//! The routes of templates, with the paths, the fields and the envelope of EGS's GPR templates.

use std::sync::Arc;

use axum::extract::State;
use axum::{Extension, Json};
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};
use vgpuctl_agent::pool::User;
use vgpuctl_agent::pool::templates::Template;
use vgpuctl_core::model::Name;

use crate::compat::egs::envelope::{Envelope, TemplateRefusal, success};
use crate::compat::egs::template::{TemplateFields, TemplateResource};
use crate::daemon::http::HttpApi;
use crate::daemon::http::error::{HttpError, JsonBody, Query};
use crate::daemon::http::idempotency::{KeyHeader, KeyedBody};

#[derive(Serialize, ToSchema)]
pub struct Templates {
    items: Vec<TemplateResource>,
}

impl Templates {
    fn of(templates: &[Template]) -> Self {
        Self {
            items: templates.iter().map(TemplateResource::of).collect(),
        }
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

fn known(text: &str) -> Result<Name, HttpError> {
    text.parse().map_err(|_| {
        HttpError::not_found("such template", "/api/v1/gpr-template/list has them all")
    })
}

/// Get a template
#[utoipa::path(
    get, path = "/api/v1/gpr-template", operation_id = "getTemplate", params(Named),
    responses((status = OK, description = "The template", body = Envelope<OneOrAll>), (status = NOT_FOUND, body = TemplateRefusal)),
)]
pub async fn fetch(
    State(api): State<Arc<HttpApi>>,
    Query(query): Query<Named>,
) -> Result<Json<Envelope<OneOrAll>>, HttpError> {
    Ok(success(match query.gpr_template_name {
        Some(text) => OneOrAll::One(TemplateResource::of(
            &api.service.template(&known(&text)?).await?,
        )),
        None => OneOrAll::All(Templates::of(&api.service.templates().await?)),
    }))
}

/// List the templates
#[utoipa::path(get, path = "/api/v1/gpr-template/list", operation_id = "listTemplates", responses((status = OK, description = "The templates", body = Envelope<Templates>)))]
pub async fn list(State(api): State<Arc<HttpApi>>) -> Result<Json<Envelope<Templates>>, HttpError> {
    Ok(success(Templates::of(&api.service.templates().await?)))
}

/// Create a template, whether or not a pool fits it
#[utoipa::path(post, path = "/api/v1/gpr-template", operation_id = "createTemplate", params(KeyHeader), request_body = TemplateFields, responses((status = OK, description = "It is stored", body = Envelope<TemplateName>)))]
pub async fn create(
    State(api): State<Arc<HttpApi>>,
    Extension(user): Extension<User>,
    KeyedBody(body, key): KeyedBody,
) -> Result<Json<Envelope<TemplateName>>, HttpError> {
    let template = body.parse::<TemplateFields>()?.template(&user)?;
    let gpr_template_name = template.name.to_string();
    api.service.create_template(user, key, template).await?;
    Ok(success(TemplateName { gpr_template_name }))
}

/// Replace one of the caller's templates
#[utoipa::path(put, path = "/api/v1/gpr-template", operation_id = "updateTemplate", request_body = TemplateFields, responses((status = OK, description = "It is stored", body = Envelope<Nothing>)))]
pub async fn update(
    State(api): State<Arc<HttpApi>>,
    Extension(user): Extension<User>,
    JsonBody(fields): JsonBody<TemplateFields>,
) -> Result<Json<Envelope<Nothing>>, HttpError> {
    let template = fields.template(&user)?;
    api.service.update_template(user, template).await?;
    Ok(success(Nothing {}))
}

/// Delete one of the caller's templates
#[utoipa::path(delete, path = "/api/v1/gpr-template", operation_id = "deleteTemplate", request_body = TemplateName, responses((status = OK, description = "It is gone", body = Envelope<Nothing>)))]
pub async fn delete(
    State(api): State<Arc<HttpApi>>,
    Extension(user): Extension<User>,
    JsonBody(named): JsonBody<TemplateName>,
) -> Result<Json<Envelope<Nothing>>, HttpError> {
    api.service
        .delete_template(user, known(&named.gpr_template_name)?)
        .await?;
    Ok(success(Nothing {}))
}
