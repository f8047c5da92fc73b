//! The table of results: it samples two things in turn, and prints how they compare.

use std::fmt;
use std::process::ExitCode;

#[derive(Clone, Copy)]
pub enum MeasurementUnit {
    Seconds,
    Mebibytes,
    Percent,
    /// The figure is a difference of two percentages.
    Points,
    Nanoseconds,
    Count,
}

/// The bound on the ratio of two measurements. The bound is `None` if the ratio is only reported.
#[derive(Clone, Copy)]
pub enum RatioTarget {
    /// Our figure divided by the baseline must not exceed the bound.
    AtMost(Option<f64>),
    /// The baseline divided by our figure must reach the bound.
    Faster(Option<f64>),
}

/// One or more measurements, in ascending order.
pub struct SortedSamples(Vec<f64>);

impl SortedSamples {
    pub fn of(values: impl IntoIterator<Item = f64>) -> Self {
        let mut values: Vec<f64> = values.into_iter().collect();
        assert!(!values.is_empty());
        values.sort_by(f64::total_cmp);
        Self(values)
    }

    pub fn median(&self) -> f64 {
        self.0[(self.0.len() - 1) / 2].midpoint(self.0[self.0.len() / 2])
    }
}

impl fmt::Display for SortedSamples {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let digits = if self.median() < 0.5 { 3 } else { 2 };
        let least = self.0[0];
        let most = self.0[self.0.len() - 1];
        write!(
            f,
            "{:.digits$} ({least:.digits$} to {most:.digits$})",
            self.median()
        )
    }
}

impl MeasurementUnit {
    fn show(self, value: f64) -> String {
        match self {
            Self::Seconds if value < 0.1 => format!("{:.2} ms", value * 1e3),
            Self::Seconds if value < 1.0 => format!("{:.0} ms", value * 1e3),
            Self::Seconds => format!("{value:.2} s"),
            Self::Mebibytes => format!("{value:.2} MiB"),
            Self::Percent => format!("{value:.3}%"),
            Self::Points => format!("{value:.1} points"),
            Self::Nanoseconds => format!("{value:.1} ns"),
            Self::Count => format!("{value:.0}"),
        }
    }
}

/// Prints a row for a figure that has no target.
pub fn report(name: &str, unit: MeasurementUnit, value: f64) {
    println!("| {name} | {} | | | 1 | none |", unit.show(value));
}

/// A Markdown table, printed row by row.
pub struct ResultTable {
    filter_words: Vec<String>,
    missed_targets: usize,
}

impl ResultTable {
    /// Prints the heading. The program's arguments select the rows whose names contain them all.
    pub fn begin() -> Self {
        println!(
            "| Work | Ours | Against | Ratio: median (range) | Rounds | Target |\n|---|---|---|---|---|---|"
        );
        Self {
            filter_words: std::env::args()
                .skip(1)
                .filter(|word| !word.starts_with('-'))
                .collect(),
            missed_targets: 0,
        }
    }

    pub fn wants(&self, name: &str) -> bool {
        self.filter_words.iter().all(|word| name.contains(word))
    }

    /// Prints a row that compares our figure, `sample(true)`, with a baseline, `sample(false)`. The
    /// two take turns to go first. Each ratio is of two samples from one round, so that a machine
    /// that slows down costs both alike.
    pub fn compare(
        &mut self,
        name: &str,
        rounds: usize,
        unit: MeasurementUnit,
        target: RatioTarget,
        mut sample: impl FnMut(bool) -> f64,
    ) {
        if !self.wants(name) {
            return;
        }
        let mut ours = Vec::new();
        let mut theirs = Vec::new();
        for round in 0..rounds {
            if round.is_multiple_of(2) {
                ours.push(sample(true));
                theirs.push(sample(false));
            } else {
                theirs.push(sample(false));
                ours.push(sample(true));
            }
        }
        let pairs = || ours.iter().zip(&theirs);
        let slower = SortedSamples::of(pairs().map(|(ours, theirs)| ours / theirs));
        let faster = SortedSamples::of(pairs().map(|(ours, theirs)| theirs / ours));
        let (ratio, verdict) = match target {
            RatioTarget::AtMost(None) => (format!("{slower}×"), "none".to_owned()),
            RatioTarget::AtMost(Some(most)) => (
                format!("{slower}×"),
                self.judge(&format!("at most {most}×"), slower.median() <= most),
            ),
            RatioTarget::Faster(Some(least)) => (
                format!("{faster}× faster"),
                self.judge(&format!("{least}× faster"), faster.median() >= least),
            ),
            RatioTarget::Faster(None) => (format!("{faster}× faster"), "none".to_owned()),
        };
        let ours = unit.show(SortedSamples::of(ours).median());
        let theirs = unit.show(SortedSamples::of(theirs).median());
        println!("| {name} | {ours} | {theirs} | {ratio} | {rounds} | {verdict} |");
    }

    /// Prints a row for a figure that must stay under a fixed limit.
    pub fn limit(&mut self, name: &str, unit: MeasurementUnit, value: f64, limit: f64) {
        let verdict = self.judge(&format!("under {}", unit.show(limit)), value < limit);
        println!("| {name} | {} | | | 1 | {verdict} |", unit.show(value));
    }

    fn judge(&mut self, target: &str, is_met: bool) -> String {
        self.missed_targets += usize::from(!is_met);
        format!("{target}: {}", if is_met { "met" } else { "**missed**" })
    }

    pub fn finish(self) -> ExitCode {
        if self.missed_targets == 0 {
            return ExitCode::SUCCESS;
        }
        eprintln!("targets missed: {}", self.missed_targets);
        ExitCode::FAILURE
    }
}
