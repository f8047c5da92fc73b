//! The usage as Prometheus counters.

use std::fmt;

use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, EncodeMetric};
use prometheus_client::metrics::MetricType;
use prometheus_client::metrics::counter::ConstCounter;
use prometheus_client::registry::Registry;
use vgpuctl_agent::usage::{UsageAmounts, UsageSums};
use vgpuctl_api::usage::{UsageGrouping, UsageKey, UsageReport};

use super::{MetricLabels, encode};

/// A counter's name after `vgpuctl_usage_`, its help, and its value.
type CounterDescriptor = (&'static str, &'static str, fn(&UsageAmounts) -> f64);

const COUNTERS: [CounterDescriptor; 4] = [
    (
        "device_seconds",
        "The time for which devices have been held.",
        |amounts| amounts.device_seconds,
    ),
    (
        "memory_byte_seconds",
        "That time, times each device's memory.",
        |amounts| amounts.mib_seconds * f64::from(1 << 20),
    ),
    (
        "measured_seconds",
        "The device-seconds that have a reading of their load.",
        |amounts| amounts.measured_seconds,
    ),
    (
        "busy_seconds",
        "Those seconds, times their load.",
        |amounts| amounts.percent_seconds / 100.0,
    ),
];

#[derive(Debug)]
pub(super) struct UsageCounters(Vec<(MetricLabels, UsageAmounts)>);

fn labels(key: &UsageKey, by: &[UsageGrouping]) -> MetricLabels {
    let fields = key.fields(by, key.start.is_some()).into_iter();
    fields
        .map(|(name, value)| (name, value.to_owned()))
        .collect()
}

impl UsageCounters {
    pub fn of_totals(totals: &UsageSums) -> Self {
        let by = [
            UsageGrouping::Gpu,
            UsageGrouping::Pool,
            UsageGrouping::Project,
        ];
        Self(
            totals
                .0
                .iter()
                .map(|(key, amounts)| (labels(key, &by), *amounts))
                .collect(),
        )
    }
}

impl Collector for UsageCounters {
    fn encode(&self, mut encoder: DescriptorEncoder<'_>) -> fmt::Result {
        if self.0.is_empty() {
            return Ok(());
        }
        for (name, help, value) in COUNTERS {
            let name = format!("vgpuctl_usage_{name}");
            let mut family = encoder.encode_descriptor(&name, help, None, MetricType::Counter)?;
            for (labels, amounts) in &self.0 {
                ConstCounter::new(value(amounts)).encode(family.encode_family(labels)?)?;
            }
        }
        Ok(())
    }
}

pub fn render_usage(report: &UsageReport) -> String {
    let rows = report
        .rows
        .iter()
        .map(|row| (labels(&row.key, &report.by), UsageAmounts::of_row(row)));
    let mut registry = Registry::default();
    registry.register_collector(Box::new(UsageCounters(rows.collect())));
    encode(&registry)
}
