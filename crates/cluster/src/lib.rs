//! Clusters: one view, one queue and one job across hosts. The Kubernetes API is the only thing that the hosts share.
//!
//! Each host writes its report and follows its assignment ([`member`]). One of them holds a lease ([`election`]) and is
//! the [`leader`], which reads all reports and writes all assignments. A user's call reaches the leader, or another
//! host, as an object too ([`calls`]). [`ClusterService`] is the way in for the daemon's edges.
//!
//! | Question | Module |
//! |---|---|
//! | What is stored, and who writes it? | [`objects`], and [`manifests`] for the rights |
//! | Why can a stalled leader do no harm? | [`leader`] |
//! | When does a request get all its parts, and when does it lose them? | `leader::holds` |
//! | What does a host do with an order? | The agent's `pool::cluster_orders` |
//! | Which host does a job change next? | [`job`] |

mod call_budget;
pub mod calls;
pub mod election;
pub mod job;
mod joining;
pub mod leader;
pub mod manifests;
pub mod member;
pub mod objects;
mod service;
pub mod store;
mod summary;
mod supervisor;

pub use service::ClusterService;
