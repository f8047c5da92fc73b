//! `top`: looks again and again in one thread, and keeps the terminal alive in another.

mod frame;

use std::io::{self, IsTerminal};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use ansi_to_tui::IntoText;
use ratatui::DefaultTerminal;
use ratatui::crossterm::event::{self, Event, KeyCode, KeyModifiers};
use ratatui::layout::{Constraint, Layout};
use ratatui::style::Stylize;
use ratatui::text::Line;
use ratatui::widgets::Paragraph;

use super::Context;
use super::output::{Answer, plain, plain_but_for_styles};
use super::pool::Overview;
use crate::config::{Config, Source};
use crate::model::Problem;
use crate::reconcile::{Report, watch};

const TICK: Duration = Duration::from_millis(100);

/// Where there is no terminal it prints one frame.
pub fn top(context: &Context, interval: Duration) -> Result<Answer, Problem> {
    let (host, source) = (context.host.clone(), context.source.clone());
    let mut config = Config::load(&source);
    if context.json || !io::stdout().is_terminal() {
        let report = watch::look_again(&host, &config, &Report::default());
        let overview = Overview::fetch(&host.root, &config);
        return Ok(Answer::new(
            frame::as_json(&report, &overview),
            frame::as_text(&report, &overview, super::map::WIDTH),
            report.problems,
        )
        .exiting(0));
    }
    let (sender, reports) = mpsc::sync_channel(1);
    let look = move || {
        let mut report = Report::default();
        loop {
            report = watch::look_again(&host, &config, &report);
            if sender.send((report.clone(), Overview::fetch(&host.root, &config))).is_err() {
                return;
            }
            std::thread::sleep(interval);
            if source != Source::Stdin {
                config = Config::load(&source);
            }
        }
    };
    let show = || {
        let is_stopped = Arc::new(AtomicBool::new(false));
        for signal in [signal_hook::consts::SIGTERM, signal_hook::consts::SIGINT] {
            signal_hook::flag::register(signal, is_stopped.clone())?;
        }
        std::thread::Builder::new().spawn(look)?;
        let mut screen =
            Screen { hostname: plain(&context.host.hostname()), report: None, top: 0, height: 0 };
        let shown =
            ratatui::try_init().and_then(|mut terminal| screen.run(&mut terminal, &reports, &is_stopped));
        ratatui::try_restore().and(shown)
    };
    let unusable = |error| {
        Problem::failed(
            "terminal-failed",
            format!("cannot use the terminal: {error}"),
            "`vgpuctl top | cat` needs none",
        )
    };
    show().map(|()| Answer::done()).map_err(unusable)
}

struct Screen {
    hostname: String,
    report: Option<((Report, Overview), Instant)>,
    /// The first line that is shown, and how many are.
    top: u16,
    height: u16,
}

impl Screen {
    fn run(
        &mut self,
        terminal: &mut DefaultTerminal,
        reports: &mpsc::Receiver<(Report, Overview)>,
        is_stopped: &AtomicBool,
    ) -> io::Result<()> {
        let mut drawn: Option<Instant> = None;
        while !is_stopped.load(Ordering::Relaxed) {
            if let Ok(report) = reports.try_recv() {
                (self.report, drawn) = (Some((report, Instant::now())), None);
            }
            // The age goes on while a look hangs.
            if drawn.is_none_or(|then| then.elapsed() >= Duration::from_secs(1)) {
                terminal.draw(|frame| self.draw(frame))?;
                drawn = Some(Instant::now());
            }
            if !event::poll(TICK)? {
                continue;
            }
            drawn = None;
            let Event::Key(key) = event::read()? else { continue };
            self.top = match key.code {
                KeyCode::Char('c') if key.modifiers.contains(KeyModifiers::CONTROL) => break,
                KeyCode::Char('q') | KeyCode::Esc => break,
                KeyCode::Up | KeyCode::Char('k') => self.top.saturating_sub(1),
                KeyCode::Down | KeyCode::Char('j') => self.top.saturating_add(1),
                KeyCode::PageUp => self.top.saturating_sub(self.height),
                KeyCode::PageDown | KeyCode::Char(' ') => self.top.saturating_add(self.height),
                KeyCode::Home | KeyCode::Char('g') => 0,
                KeyCode::End | KeyCode::Char('G') => u16::MAX,
                _ => self.top,
            };
        }
        Ok(())
    }

    fn draw(&mut self, frame: &mut ratatui::Frame<'_>) {
        let rows = [Constraint::Length(1), Constraint::Fill(1), Constraint::Length(1)];
        let [title, body, keys] = Layout::vertical(rows).areas(frame.area());
        let summary = self.report.as_ref().map_or_else(
            || "looking".to_owned(),
            |((report, _), then)| format!("{}, {} s ago", report.summary(), then.elapsed().as_secs()),
        );
        frame.render_widget(Line::from(format!(" {}  {summary}", self.hostname)).reversed(), title);
        frame.render_widget(Line::from(" q quit   ↑ ↓ PgUp PgDn Home End scroll").dim(), keys);
        let Some(((report, overview), _)) = &self.report else { return };
        let text = frame::as_text(report, overview, u64::from(body.width.saturating_sub(3)));
        let text = plain_but_for_styles(&text).into_text().unwrap_or_default();
        self.height = body.height;
        self.top = self.top.min(u16::try_from(text.height()).unwrap_or(u16::MAX).saturating_sub(body.height));
        frame.render_widget(Paragraph::new(text).scroll((self.top, 0)), body);
    }
}
