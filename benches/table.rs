//! Takes samples of two things in turn, and prints how they compare.

use std::fmt;
use std::process::ExitCode;

#[derive(Clone, Copy)]
pub enum Unit {
    Seconds,
    Mebibytes,
    Percent,
}

/// `None` where the figure is only reported.
#[derive(Clone, Copy)]
pub enum Target {
    /// Ours divided by theirs.
    AtMost(Option<f64>),
    /// Theirs divided by ours.
    Faster(Option<f64>),
}

/// Sorted, and never empty.
pub struct Samples(Vec<f64>);

impl Samples {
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

impl fmt::Display for Samples {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let digits = if self.median() < 0.5 { 3 } else { 2 };
        let (least, most) = (self.0[0], self.0[self.0.len() - 1]);
        write!(
            f,
            "{:.digits$} ({least:.digits$} to {most:.digits$})",
            self.median()
        )
    }
}

impl Unit {
    fn show(self, value: f64) -> String {
        match self {
            Self::Seconds if value < 0.1 => format!("{:.2} ms", value * 1e3),
            Self::Seconds if value < 1.0 => format!("{:.0} ms", value * 1e3),
            Self::Seconds => format!("{value:.2} s"),
            Self::Mebibytes => format!("{value:.2} MiB"),
            Self::Percent => format!("{value:.3}%"),
        }
    }
}

/// Prints a row for a figure that has no target.
pub fn report(name: &str, unit: Unit, value: f64) {
    println!("| {name} | {} | | | 1 | none |", unit.show(value));
}

/// A Markdown table, printed row by row.
pub struct Table {
    only: Vec<String>,
    missed: usize,
}

impl Table {
    /// The arguments are words, of which a row's name must have all.
    pub fn begin() -> Self {
        println!(
            "| Work | Ours | Against | Ratio: median (range) | Rounds | Target |\n|---|---|---|---|---|---|"
        );
        Self {
            only: std::env::args()
                .skip(1)
                .filter(|word| !word.starts_with('-'))
                .collect(),
            missed: 0,
        }
    }

    pub fn wants(&self, name: &str) -> bool {
        self.only.iter().all(|word| name.contains(word))
    }

    /// `sample(true)` measures ours, and `sample(false)` theirs. They take turns to go first, and each
    /// ratio is of two samples from one round, so that a machine that slows down costs both alike.
    pub fn compare(
        &mut self,
        name: &str,
        (rounds, unit, target): (usize, Unit, Target),
        mut sample: impl FnMut(bool) -> f64,
    ) {
        if !self.wants(name) {
            return;
        }
        let round = |round: usize| {
            let ours_first = round.is_multiple_of(2);
            let (first, second) = (sample(ours_first), sample(!ours_first));
            if ours_first {
                (first, second)
            } else {
                (second, first)
            }
        };
        let pairs: Vec<(f64, f64)> = (0..rounds).map(round).collect();
        let of = |pick: fn(&(f64, f64)) -> f64| Samples::of(pairs.iter().map(pick));
        let (slower, faster) = (
            of(|(ours, theirs)| ours / theirs),
            of(|(ours, theirs)| theirs / ours),
        );
        let (ratio, verdict) = match target {
            Target::AtMost(None) => (format!("{slower}×"), "none".to_owned()),
            Target::AtMost(Some(most)) => (
                format!("{slower}×"),
                self.judge(&format!("at most {most}×"), slower.median() <= most),
            ),
            Target::Faster(Some(least)) => (
                format!("{faster}× faster"),
                self.judge(&format!("{least}× faster"), faster.median() >= least),
            ),
            Target::Faster(None) => (format!("{faster}× faster"), "none".to_owned()),
        };
        let (ours, theirs) = (
            unit.show(of(|pair| pair.0).median()),
            unit.show(of(|pair| pair.1).median()),
        );
        println!("| {name} | {ours} | {theirs} | {ratio} | {rounds} | {verdict} |");
    }

    /// A figure that is compared with nothing but its limit.
    pub fn limit(&mut self, name: &str, unit: Unit, value: f64, limit: f64) {
        let verdict = self.judge(&format!("under {}", unit.show(limit)), value < limit);
        println!("| {name} | {} | | | 1 | {verdict} |", unit.show(value));
    }

    fn judge(&mut self, target: &str, is_met: bool) -> String {
        self.missed += usize::from(!is_met);
        format!("{target}: {}", if is_met { "met" } else { "**missed**" })
    }

    pub fn finish(self) -> ExitCode {
        if self.missed == 0 {
            return ExitCode::SUCCESS;
        }
        eprintln!("targets missed: {}", self.missed);
        ExitCode::FAILURE
    }
}
