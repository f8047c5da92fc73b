//! The `top` verb, which observes the GPUs in one thread, and keeps the terminal alive in another.

mod frame;

use std::io::{self, IsTerminal, Write};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use crossterm::event::{self, Event, KeyCode, KeyModifiers};
use crossterm::terminal::{self, Clear, ClearType, EnterAlternateScreen, LeaveAlternateScreen};
use crossterm::{cursor, execute, queue};
use vgpuctl_agent::reconcile::{ReconcileReport, watch};
use vgpuctl_core::model::{Problem, ProblemCode};
use vgpuctl_host::ConfigSource;

use super::VerbContext;
use super::output::{DIM, VerbOutput, escape_controls, escape_except_styles, padded, paint};
use super::pool::PoolOverview;

const TICK: Duration = Duration::from_millis(100);

/// Runs `top`. Where there is no terminal, it prints one frame.
pub fn top(context: &VerbContext, interval: Duration) -> Result<VerbOutput, Problem> {
    let host = context.host.clone();
    let source = context.source.clone();
    let mut config = source.load();
    if context.json || !io::stdout().is_terminal() {
        let report = watch::observe_again(&host, &config, &ReconcileReport::default());
        let overview = PoolOverview::fetch(&host.root, &config);
        return Ok(VerbOutput::new(
            frame::as_json(&report, &overview),
            frame::as_text(&report, &overview, super::map::WIDTH),
            report.problems,
        )
        .with_exit_status(0));
    }
    let (sender, reports) = mpsc::sync_channel(1);
    let observe = move || {
        let mut report = ReconcileReport::default();
        loop {
            report = watch::observe_again(&host, &config, &report);
            if sender
                .send((report.clone(), PoolOverview::fetch(&host.root, &config)))
                .is_err()
            {
                return;
            }
            std::thread::sleep(interval);
            if source != ConfigSource::Stdin {
                config = source.load();
            }
        }
    };
    let show = || {
        let is_stopped = Arc::new(AtomicBool::new(false));
        for signal in [signal_hook::consts::SIGTERM, signal_hook::consts::SIGINT] {
            signal_hook::flag::register(signal, is_stopped.clone())?;
        }
        std::thread::Builder::new().spawn(observe)?;
        let mut screen = TopScreen {
            hostname: escape_controls(&context.host.hostname()),
            report: None,
            first_line: 0,
            height: 0,
        };
        terminal::enable_raw_mode()?;
        let shown = execute!(io::stdout(), EnterAlternateScreen, cursor::Hide)
            .and_then(|()| screen.run(&reports, &is_stopped));
        let restored = execute!(io::stdout(), cursor::Show, LeaveAlternateScreen);
        terminal::disable_raw_mode().and(restored).and(shown)
    };
    let unusable = |error| {
        Problem::failed(
            ProblemCode::TerminalFailed,
            format!("cannot use the terminal: {error}"),
            "`vgpuctl top | cat` needs none",
        )
    };
    show().map(|()| VerbOutput::done()).map_err(unusable)
}

struct TopScreen {
    hostname: String,
    report: Option<((ReconcileReport, PoolOverview), Instant)>,
    /// `first_line` is the first line that is shown, and `height` is how many are.
    first_line: u16,
    height: u16,
}

impl TopScreen {
    fn run(
        &mut self,
        reports: &mpsc::Receiver<(ReconcileReport, PoolOverview)>,
        is_stopped: &AtomicBool,
    ) -> io::Result<()> {
        let mut drawn: Option<Instant> = None;
        while !is_stopped.load(Ordering::Relaxed) {
            if let Ok(report) = reports.try_recv() {
                self.report = Some((report, Instant::now()));
                drawn = None;
            }
            // The age that is shown goes on counting while an observation hangs.
            if drawn.is_none_or(|then| then.elapsed() >= Duration::from_secs(1)) {
                self.draw()?;
                drawn = Some(Instant::now());
            }
            if !event::poll(TICK)? {
                continue;
            }
            drawn = None;
            let Event::Key(key) = event::read()? else {
                continue;
            };
            self.first_line = match key.code {
                KeyCode::Char('c') if key.modifiers.contains(KeyModifiers::CONTROL) => break,
                KeyCode::Char('q') | KeyCode::Esc => break,
                KeyCode::Up | KeyCode::Char('k') => self.first_line.saturating_sub(1),
                KeyCode::Down | KeyCode::Char('j') => self.first_line.saturating_add(1),
                KeyCode::PageUp => self.first_line.saturating_sub(self.height),
                KeyCode::PageDown | KeyCode::Char(' ') => {
                    self.first_line.saturating_add(self.height)
                }
                KeyCode::Home | KeyCode::Char('g') => 0,
                KeyCode::End | KeyCode::Char('G') => u16::MAX,
                _ => self.first_line,
            };
        }
        Ok(())
    }

    fn draw(&mut self) -> io::Result<()> {
        let (width, rows) = terminal::size()?;
        let (summary, text) = match &self.report {
            Some(((report, overview), then)) => (
                format!("{}, {} s ago", report.summary(), then.elapsed().as_secs()),
                escape_except_styles(&frame::as_text(
                    report,
                    overview,
                    width.saturating_sub(3).into(),
                )),
            ),
            None => ("looking".to_owned(), String::new()),
        };
        self.height = rows.saturating_sub(2);
        let length = u16::try_from(text.lines().count()).unwrap_or(u16::MAX);
        self.first_line = self.first_line.min(length.saturating_sub(self.height));
        let title = padded(&format!(" {}  {summary}", self.hostname), width.into());
        let title = paint(anstyle::Style::new().invert(), &title);
        let body = text
            .lines()
            .skip(self.first_line.into())
            .chain(std::iter::repeat(""));
        let keys = paint(DIM, " q quit   ↑ ↓ PgUp PgDn Home End scroll");
        let lines = [&*title]
            .into_iter()
            .chain(body.take(self.height.into()))
            .chain([&*keys]);
        let mut screen = Vec::new();
        for (row, line) in (0..rows).zip(lines) {
            queue!(
                screen,
                cursor::MoveTo(0, row),
                Clear(ClearType::CurrentLine)
            )?;
            screen.extend(cut_to_width(line, width.into()).bytes());
        }
        io::stdout().write_all(&screen)?;
        io::stdout().flush()
    }
}

/// Drops the characters beyond so many columns, and keeps the styles among them.
fn cut_to_width(line: &str, mut columns: usize) -> String {
    let mut is_in_style = false;
    let is_kept = |c: &char| {
        if is_in_style || *c == '\x1b' {
            is_in_style = *c != 'm';
            return true;
        }
        let width = unicode_width::UnicodeWidthChar::width(*c).unwrap_or(0);
        let fits = width <= columns;
        columns = columns.saturating_sub(width);
        fits
    };
    line.chars().filter(is_kept).collect()
}
