//! A template with EGS's fields.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;
use vgpuctl_agent::pool::templates::RequestTemplate;
use vgpuctl_agent::pool::{AuthenticatedUser, RequestSchedulingOptions};
use vgpuctl_core::model::ObjectName;

use crate::daemon::http::error::HttpError;
use crate::daemon::http::extract::WholeNumber;
use crate::daemon::http::values::{self, RequestPriority, name};

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct TemplateFields {
    #[schema(example = "small")]
    name: String,
    /// It stands for the pool of that name, if there is one.
    cluster_name: String,
    #[serde(rename = "numberOfGPUs")]
    #[schema(example = 1)]
    size: WholeNumber,
    /// Kept, and of no effect.
    instance_type: String,
    /// A request for more than 1 takes a pool of the cluster.
    #[serde(rename = "numberOfGPUNodes")]
    #[schema(example = 1)]
    nodes: WholeNumber,
    #[schema(example = 101)]
    priority: RequestPriority,
    /// In GB, and also spelt `memoryPerGpu`. With none, or 0, each device is a whole GPU.
    #[serde(rename = "memoryPerGPU", alias = "memoryPerGpu")]
    memory: Option<WholeNumber>,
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

/// Parses a time to whole seconds. Six digits are EGS's `DDHHMM`.
fn duration(key: &str, text: &str) -> Result<Duration, HttpError> {
    let time = if text.len() == 6 && text.bytes().all(|byte| byte.is_ascii_digit()) {
        values::duration(
            key,
            &format!("{}d{}h{}m", &text[..2], &text[2..4], &text[4..]),
        )?
    } else {
        values::duration(key, text)?
    };
    Ok(Duration::from_secs(time.as_secs()))
}

impl TemplateFields {
    pub fn template(self, user: &AuthenticatedUser) -> Result<RequestTemplate, HttpError> {
        let idle = duration(
            "idleTimeOutDuration",
            &self.idle_time_out_duration.unwrap_or_default(),
        )?;
        let scheduling = RequestSchedulingOptions {
            priority: self.priority.number()?,
            duration: duration("exitDuration", &self.exit_duration)?,
            idle_timeout: Some(idle).filter(|time| !time.is_zero()),
            may_evict: self.enable_eviction.unwrap_or(false),
            requeue_on_failure: self.requeue_on_failure.unwrap_or(false),
            namespace: None,
            guest: None,
            start_at: None,
        };
        Ok(RequestTemplate {
            name: name(&self.name)?,
            owner: user.owner.clone(),
            cluster: self.cluster_name,
            instance_type: self.instance_type,
            nodes: self.nodes.0,
            size: self.size.0,
            shape: self.gpu_shape,
            memory_gb: self.memory.map_or(0, |number| number.0),
            enforces_idle_timeout: self.enforce_idle_time_out.unwrap_or(!idle.is_zero()),
            scheduling,
        })
    }
}

#[derive(Serialize, ToSchema)]
#[serde(rename_all = "camelCase")]
#[schema(as = Template)]
pub struct TemplateResource {
    name: ObjectName,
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
    pub fn of(template: &RequestTemplate) -> Self {
        let text = |time: Duration| {
            format!(
                "{}h{}m{}s",
                time.as_secs() / 3600,
                time.as_secs() / 60 % 60,
                time.as_secs() % 60
            )
        };
        Self {
            name: template.name.clone(),
            cluster_name: template.cluster.clone(),
            size: template.size,
            instance_type: template.instance_type.clone(),
            exit_duration: text(template.scheduling.duration),
            nodes: template.nodes,
            gpu_shape: template.shape.clone(),
            memory_per_gpu: template.memory_gb,
            priority: template.scheduling.priority,
            enable_eviction: template.scheduling.may_evict,
            requeue_on_failure: template.scheduling.requeue_on_failure,
            idle_time_out_duration: template
                .scheduling
                .idle_timeout
                .map(text)
                .unwrap_or_default(),
            enforce_idle_time_out: template.enforces_idle_timeout,
        }
    }
}
