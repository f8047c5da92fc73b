//! The `request` verb.

use std::time::Duration;

use clap::{Args, Subcommand};
use serde_json::json;
use vgpuctl_agent::pool::DeviceRequirements;
use vgpuctl_agent::pool::admission::MAX_OPEN_IN_CLUSTER;
use vgpuctl_api::client::{self, Method, require_daemon};
use vgpuctl_api::request::{RequestList, RequestResource};
use vgpuctl_core::model::{
    EndReason, GuestName, KubernetesName, ObjectName, Problem, ProblemCode, RequestState, WallTime,
    short_name,
};
use vgpuctl_core::paths::HostRoot;

use super::{PoolDeviceOptions, VerbResult, device_table, pool_query, table_or};
use crate::cli::output::{BOLD, VerbOutput, escape_controls, format_problem, paint, print_note};
use crate::cli::times::{parse_duration, parse_future};
use crate::cli::wait::TimeoutOption;

pub const HEADER: [&str; 7] = [
    "REQUEST", "OWNER", "PRIORITY", "WANTS", "FOR", "STATE", "NEXT",
];

#[derive(Subcommand)]
pub enum RequestVerb {
    /// List your holds, and then your requests in the queue
    List {
        /// Only those of this pool
        #[arg(long)]
        pool: Option<ObjectName>,
        /// Also those that have ended
        #[arg(long)]
        all: bool,
    },
    /// Queue for devices; what is given here overrides the template
    Create {
        /// Start from this saved request
        #[arg(long)]
        template: Option<ObjectName>,
        #[command(flatten)]
        wanted: PoolDeviceOptions,
        #[command(flatten)]
        terms: Box<RequestOptions>,
        /// Let the pods of this namespace in Kubernetes claim the devices; the end of the hold deletes those pods
        #[arg(long, value_name = "NAME")]
        namespace: Option<KubernetesName>,
        /// Attach the devices to this guest and start it; the pool must assign it to you
        #[arg(long, value_name = "NAME")]
        guest: Option<GuestName>,
        /// Book the devices from this time on, such as 09:00, +2h or "2027-01-31 09:00"
        #[arg(long, value_name = "TIME", value_parser = parse_future)]
        start_at: Option<WallTime>,
        /// Only say when it would start
        #[arg(long, conflicts_with = "wait")]
        dry_run: bool,
        /// Return only once it holds its devices, and its guest has started
        #[arg(long)]
        wait: bool,
        /// With --wait: stop waiting after this time, such as 30m, and exit with 1 [default: never]
        #[arg(long, value_name = "TIME", value_parser = parse_duration, requires = "wait")]
        timeout: Option<Duration>,
        /// A command that is repeated with the same key makes no second request [default: a random one]
        #[arg(long, value_name = "KEY", value_parser = parse_key)]
        idempotency_key: Option<String>,
    },
    /// Show a request, with its estimated start or its devices
    #[command(alias = "status")]
    Show { id: u64 },
    /// Return once a request holds its devices, and its guest has started
    Wait {
        id: u64,
        /// Return only once it has ended
        #[arg(long)]
        ended: bool,
        #[command(flatten)]
        timeout: TimeoutOption,
    },
    /// Hold the devices for longer, within the quota and if that delays no promised start
    Extend {
        id: u64,
        /// How much longer, such as 90m
        #[arg(long, value_name = "TIME")]
        duration: String,
        /// A command that is repeated with the same key extends only once [default: a random one]
        #[arg(long, value_name = "KEY", value_parser = parse_key)]
        idempotency_key: Option<String>,
    },
    /// Change the priority of a request in the queue
    Priority {
        id: u64,
        /// 1 to 300, or low, medium or high
        priority: String,
    },
    /// Take a request out of the queue, or end its hold
    #[command(alias = "cancel")]
    Release { id: u64 },
}

#[derive(Args)]
pub struct RequestOptions {
    /// On so many hosts of the cluster at once, each with --size devices [default: 1]
    #[arg(long, value_name = "N")]
    pub nodes: Option<u32>,
    /// How long to hold them, such as 90m or 2d
    #[arg(long, value_name = "TIME")]
    pub duration: Option<String>,
    /// 1 to 300, or low, medium or high [default: 101]
    #[arg(long)]
    pub priority: Option<String>,
    /// End the hold once its devices have been idle for so long; 0 for never
    #[arg(long, value_name = "TIME")]
    pub idle_timeout: Option<String>,
    /// End holds of a lower priority, if that makes room and you are among the pool's `evictors`
    #[arg(long, num_args = 0..=1, require_equals = true, default_missing_value = "true", value_name = "BOOL")]
    pub may_evict: Option<bool>,
    /// Queue again after a failure or an eviction
    #[arg(long, num_args = 0..=1, require_equals = true, default_missing_value = "true", value_name = "BOOL")]
    pub requeue_on_failure: Option<bool>,
}

fn parse_key(text: &str) -> Result<String, &'static str> {
    if (1..=255).contains(&text.len()) && text.bytes().all(|byte| byte.is_ascii_graphic()) {
        Ok(text.to_owned())
    } else {
        Err("write one word of 1 to 255 ASCII characters")
    }
}

fn route(id: u64) -> String {
    format!("/v1/requests/{id}")
}

impl RequestVerb {
    pub fn run(self, root: &HostRoot) -> VerbResult {
        match self {
            Self::List { pool, all } => {
                let list: RequestList = require_daemon(client::get(
                    root,
                    &format!(
                        "/v1/requests?all={all}&limit={MAX_OPEN_IN_CLUSTER}&{}",
                        pool_query(pool)
                    ),
                ))?;
                let rows: Vec<_> = list.requests.iter().map(row).collect();
                Ok(VerbOutput::success(
                    json!(list),
                    table_or("You have no request.", &HEADER, &rows),
                ))
            }
            Self::Create {
                template: None,
                ref terms,
                ..
            } if terms.duration.is_none() => {
                let remedy = "say how long to hold the devices, as in `--duration 2h`";
                Err(vec![Problem::invalid(
                    ProblemCode::Usage,
                    "a request needs --duration",
                    remedy,
                )])
            }
            Self::Create {
                template,
                wanted,
                terms,
                namespace,
                guest,
                start_at,
                dry_run,
                wait,
                timeout,
                idempotency_key,
            } => {
                let body = wanted.add_to(json!({
                    "template": template,
                    "nodes": terms.nodes,
                    "namespace": namespace,
                    "guest": guest,
                    "start_at": start_at.map(|time| time.to_string()),
                    "duration": terms.duration,
                    "priority": terms.priority,
                    "idle_timeout": terms.idle_timeout,
                    "may_evict": terms.may_evict,
                    "requeue_on_failure": terms.requeue_on_failure,
                }));
                if dry_run {
                    let preview = client::send(root, Method::POST, "/v1/requests/preview", &body);
                    return require_daemon(preview).map(|request| show_preview(&request));
                }
                let stored: RequestResource = require_daemon(client::create(
                    root,
                    Method::POST,
                    "/v1/requests",
                    &body,
                    idempotency_key.as_deref(),
                ))?;
                if wait {
                    wait_for(root, stored, false, TimeoutOption { timeout })
                } else {
                    Ok(show(&stored, failure_to_start(&stored)))
                }
            }
            Self::Wait { id, ended, timeout } => wait_for(
                root,
                require_daemon(client::get(root, &route(id)))?,
                ended,
                timeout,
            ),
            Self::Extend {
                id,
                duration,
                idempotency_key,
            } => {
                let body = json!({"duration": duration});
                let extended = client::create(
                    root,
                    Method::POST,
                    &(route(id) + "/extend"),
                    &body,
                    idempotency_key.as_deref(),
                );
                require_daemon(extended).map(|request| show(&request, None))
            }
            Self::Show { id } => {
                require_daemon(client::get(root, &route(id))).map(|request| show(&request, None))
            }
            Self::Priority { id, priority } => require_daemon(client::send(
                root,
                Method::PATCH,
                &route(id),
                &json!({"priority": priority}),
            ))
            .map(|request| show(&request, None)),
            Self::Release { id } => {
                let request: RequestResource = require_daemon(client::send(
                    root,
                    Method::POST,
                    &(route(id) + "/release"),
                    &(),
                ))?;
                Ok(show(&request, None).with_exit_status(
                    if request.state == RequestState::Overdue {
                        3
                    } else {
                        0
                    },
                ))
            }
        }
    }
}

fn failure_to_start(request: &RequestResource) -> Option<Problem> {
    let state = match request.state {
        RequestState::Queued | RequestState::Starting | RequestState::Holding => return None,
        RequestState::Ended => "has ended",
        RequestState::Ending | RequestState::Overdue => "is ending",
    };
    let message = format!(
        "request {} {state}, so it has no devices to use",
        request.id
    );
    Some(Problem::failed(
        ProblemCode::RequestEnded,
        message,
        "make a new one",
    ))
}

/// Waits until the request is ready for use or cannot become so, or else until it has ended.
fn wait_for(
    root: &HostRoot,
    request: RequestResource,
    is_for_end: bool,
    timeout: TimeoutOption,
) -> VerbResult {
    let has_arrived = |request: &RequestResource| match request.state {
        RequestState::Ended => true,
        _ if is_for_end => false,
        RequestState::Holding => !request.awaits_start,
        RequestState::Queued | RequestState::Starting => false,
        // After a failure or an eviction it may queue again.
        RequestState::Ending | RequestState::Overdue => {
            !request.requeue_on_failure
                || !matches!(request.reason, Some(EndReason::Failed | EndReason::Evicted))
        }
    };
    if !has_arrived(&request) && (is_for_end || request.state == RequestState::Queued) {
        print_note(&format!(
            "request {} {}; it goes on if this command ends",
            request.id,
            next_event(&request)
        ));
    }
    let is_over = timeout.start();
    let request = client::poll(root, &route(request.id), request, |request| {
        has_arrived(request) || is_over()
    })?;
    let failure = if !has_arrived(&request) {
        Some(timeout.problem(&format!("request {} is {}", request.id, request.state)))
    } else if is_for_end {
        None
    } else {
        failure_to_start(&request)
    };
    Ok(show(&request, failure))
}

fn show_preview(request: &RequestResource) -> VerbOutput {
    let start = match (request.state, &request.estimated_start, request.position) {
        (RequestState::Starting, ..) => "would start at once".to_owned(),
        (_, Some(time), None) => format!("would be booked for {time}"),
        (_, Some(time), Some(position)) => {
            format!("would be #{position} in the queue, and start about {time}")
        }
        (_, None, _) => "would wait, and its start cannot be told".to_owned(),
    };
    let mut text = format!("In the pool {}, it {start}.\n", request.pool);
    text.extend(
        request
            .problems
            .iter()
            .map(|problem| format_problem(problem, "  ")),
    );
    VerbOutput::success(json!(request), text)
}

/// Says what comes next for a request, and when.
fn next_event(request: &RequestResource) -> String {
    let with_time = |what: &str, time: &Option<String>| {
        time.as_ref()
            .map(|time| format!("{what} {time}"))
            .unwrap_or_default()
    };
    let has_problem =
        |code: ProblemCode| request.problems.iter().any(|problem| problem.code == code);
    match request.state {
        RequestState::Queued if has_problem(ProblemCode::OwnerOverdue) => {
            "waits for its owner's overdue hold to end".to_owned()
        }
        RequestState::Queued if request.position.is_some() && request.estimated_start.is_none() => {
            "waits for room that no hold will free".to_owned()
        }
        RequestState::Queued if has_problem(ProblemCode::BookingAtRisk) => {
            with_time("is at risk: it has no room for", &request.start_at)
        }
        RequestState::Queued if request.start_at.is_some() => {
            with_time("is booked for", &request.start_at)
        }
        RequestState::Queued => with_time("starts about", &request.estimated_start),
        RequestState::Starting => "is being made".to_owned(),
        RequestState::Holding if request.awaits_start => {
            with_time("runs the pool's `start`, and expires", &request.expires)
        }
        RequestState::Holding => with_time("expires", &request.expires),
        RequestState::Ending => with_time("stops", &request.stop_at),
        RequestState::Overdue => with_time("was to stop", &request.stop_at),
        RequestState::Ended => with_time("ended", &request.ended),
    }
}

pub(super) fn row(request: &RequestResource) -> Vec<String> {
    let mut type_name = request.type_name.clone();
    if type_name.is_none() && request.memory_gb.is_none() {
        type_name = request
            .devices
            .first()
            .map(|device| short_name(&device.type_name).to_owned());
    }
    let spec = DeviceRequirements {
        size: request.size,
        type_name,
        model: request.model.clone(),
        memory_gb: request.memory_gb,
    };
    let wants = match request.nodes {
        1 => spec.to_string(),
        nodes => format!("{spec} on each of {nodes} hosts"),
    };
    let detail = request
        .reason
        .map(|reason| reason.to_string())
        .or(request.position.map(|position| format!("#{position}")))
        .or(
            (request.state == RequestState::Queued && request.start_at.is_some())
                .then(|| "booked".to_owned()),
        );
    let state = request.state.to_string()
        + &detail
            .map(|detail| format!(" ({detail})"))
            .unwrap_or_default();
    let duration =
        vgpuctl_core::model::format_duration(Duration::from_secs(request.duration_seconds));
    vec![
        request.id.to_string(),
        request.owner.clone(),
        request.priority.to_string(),
        wants,
        duration,
        state,
        next_event(request),
    ]
}

fn show(request: &RequestResource, failure: Option<Problem>) -> VerbOutput {
    let [id, owner, priority, wants, duration, state, next_event] =
        row(request).try_into().unwrap_or_default();
    let mut text = format!(
        "{}  {state}  (pool {}, of {})\n",
        paint(BOLD, &format!("request {id}")),
        request.pool,
        escape_controls(&owner)
    );
    text += &format!(
        "  {} for {duration} at priority {priority}; {next_event}\n{}",
        escape_controls(&wants),
        device_table(&request.devices)
    );
    if let Some(guest) = &request.guest {
        text += &format!("  for the guest {}\n", escape_controls(guest));
    } else if let (Some(namespace), RequestState::Holding) = (&request.namespace, request.state) {
        text += &format!(
            "  pods in the namespace {} claim these by the DeviceClass held.vgpuctl.io\n",
            escape_controls(namespace)
        );
    } else if let (Some(name), RequestState::Holding) = (&request.partition, request.state) {
        let host = if request.devices.iter().any(|device| device.host.is_some()) {
            " --host HOST"
        } else {
            ""
        };
        text += &format!("  `vgpuctl partition config {name}{host}` prints the XML for a guest\n");
    }
    text.extend(
        request
            .problems
            .iter()
            .map(|problem| format_problem(problem, "  ")),
    );
    let mut document = json!(request);
    document["problems"] = json!(Vec::from_iter(request.problems.iter().chain(&failure)));
    VerbOutput::new(document, text, failure.into_iter().collect())
}
