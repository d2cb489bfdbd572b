//! `top`: the status, drawn anew every second.

mod screen;

use std::io::IsTerminal;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use ratatui::DefaultTerminal;
use ratatui::crossterm::event::{self, Event, KeyCode, KeyModifiers};
use tokio::sync::mpsc;
use tokio::time::{MissedTickBehavior, timeout};

use super::overview::Overview;
use crate::cli::locate;
pub use screen::Screen;

const REFRESH: Duration = Duration::from_secs(1);
const PAGE: isize = 10;

pub async fn top() -> Result<()> {
    ensure!(std::io::stdout().is_terminal(), "top needs a terminal; use `buildgovernor status`");
    let screen = Screen::new(overview().await?);
    let mut terminal = ratatui::try_init().context("cannot take over the terminal")?;
    let outcome = watch(&mut terminal, screen).await;
    let _ = ratatui::try_restore();
    outcome
}

/// Connects each time, so a restart of the agent needs no care.
async fn overview() -> Result<Overview> {
    Ok(Overview::new(locate::connect().await?.status().await?))
}

async fn watch(terminal: &mut DefaultTerminal, mut screen: Screen) -> Result<()> {
    let (sender, mut input) = mpsc::unbounded_channel::<Event>();
    std::thread::Builder::new()
        .spawn(move || while event::read().is_ok_and(|event| sender.send(event).is_ok()) {})?;
    let mut stop = std::pin::pin!(crate::host::stop_signal()?);
    let mut refresh = tokio::time::interval(REFRESH);
    refresh.set_missed_tick_behavior(MissedTickBehavior::Delay);
    loop {
        terminal.draw(|frame| screen.draw(frame))?;
        let event = tokio::select! {
            biased;
            event = input.recv() => event,
            () = &mut stop => None,
            _ = refresh.tick() => {
                screen.update(timeout(2 * REFRESH, overview()).await.ok().and_then(Result::ok));
                continue;
            }
        };
        let key = match event {
            Some(Event::Key(key)) => key,
            Some(_) => continue,
            None => return Ok(()),
        };
        match key.code {
            KeyCode::Char('q') | KeyCode::Esc => return Ok(()),
            KeyCode::Char('c') if key.modifiers.contains(KeyModifiers::CONTROL) => return Ok(()),
            KeyCode::Up | KeyCode::Char('k') => screen.move_by(-1),
            KeyCode::Down | KeyCode::Char('j') => screen.move_by(1),
            KeyCode::PageUp => screen.move_by(-PAGE),
            KeyCode::PageDown => screen.move_by(PAGE),
            KeyCode::Home => screen.move_by(isize::MIN),
            KeyCode::End => screen.move_by(isize::MAX),
            _ => {}
        }
    }
}
