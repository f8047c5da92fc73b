//! The JSON of `inventory`.

use std::collections::BTreeMap;

use serde::Serialize;
use utoipa::ToSchema;

use crate::config::Config;
use crate::model::Problem;
use crate::nova::{self, Provider, View};
use crate::reconcile::Report;

#[derive(Serialize, ToSchema)]
#[schema(as = NovaInventory)]
pub struct Inventory {
    providers: BTreeMap<String, Provider>,
    problems: Vec<Problem>,
}

impl Inventory {
    pub fn of(report: &Report, config: &Config, node: &str) -> Self {
        let settings = config.settings.nova.clone().unwrap_or_default();
        let (offers, problems) = nova::survey(report, View::Live, &settings, &config.problems);
        Self { providers: nova::inventory(&offers, node, &settings), problems }
    }
}
