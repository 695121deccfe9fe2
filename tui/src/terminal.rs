//! Taking the terminal over, and giving it back whatever happens.

use std::io;
use std::io::stdout;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::mpsc::{Receiver, TryRecvError};
use std::time::{Duration, Instant};

use ratatui::crossterm::event::{DisableMouseCapture, EnableMouseCapture};
use ratatui::crossterm::{cursor, event, execute};
use ringwright_telemetry::snapshot::Snapshot;
use signal_hook::consts::{SIGHUP, SIGINT, SIGQUIT, SIGTERM};
use signal_hook::{flag, low_level};

use crate::App;
use crate::app::Source;

const TICK: Duration = Duration::from_millis(30);
const SIGNAL_DEADLINE: Duration = Duration::from_millis(500);

fn restore() {
    // A terminal that has gone needs no restoring.
    let _ = execute!(stdout(), DisableMouseCapture, cursor::Show);
    let _ = ratatui::try_restore();
}

/// Shows the app, with the frames that come from `feed`, until the user quits. A signal that would
/// end the process still does, once the terminal is as it was.
pub fn show(app: App, feed: Option<Receiver<Snapshot>>) -> io::Result<()> {
    let caught = Arc::new(AtomicUsize::new(0));
    let is_restored = Arc::new(AtomicBool::new(false));
    for signal in [SIGTERM, SIGINT, SIGHUP, SIGQUIT] {
        flag::register_conditional_default(signal, is_restored.clone())?;
        flag::register_usize(signal, caught.clone(), signal as usize)?;
    }
    // Reading a terminal that has hung up may never return, so a signal gets a deadline.
    let pending = Arc::downgrade(&caught);
    std::thread::spawn(move || {
        let mut earlier = 0;
        while let Some(signal) = pending.upgrade().map(|caught| caught.load(Ordering::SeqCst)) {
            if std::mem::replace(&mut earlier, signal) != 0 {
                restore();
                let _ = low_level::emulate_default_handler(signal as i32);
            }
            std::thread::sleep(SIGNAL_DEADLINE);
        }
    });
    let earlier_hook = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        restore();
        earlier_hook(panic);
    }));
    let result = interact(app, feed, &caught);
    restore();
    is_restored.store(true, Ordering::SeqCst);
    match caught.load(Ordering::SeqCst) {
        0 => result,
        signal => low_level::emulate_default_handler(signal as i32),
    }
}

fn interact(
    mut app: App,
    feed: Option<Receiver<Snapshot>>,
    caught: &AtomicUsize,
) -> io::Result<()> {
    let mut terminal = ratatui::try_init()?;
    execute!(stdout(), EnableMouseCapture)?;
    let has_colour = std::env::var_os("NO_COLOR").is_none_or(|value| value.is_empty());
    let mut is_stale = true;
    let mut then = Instant::now();
    while caught.load(Ordering::SeqCst) == 0 {
        while let Some(feed) = feed.as_ref()
            && app.source == Source::Live
        {
            match feed.try_recv() {
                Ok(frame) => app.push(frame),
                Err(TryRecvError::Disconnected) => {
                    (app.source, app.is_playing) = (Source::Ended, false)
                }
                Err(TryRecvError::Empty) => break,
            }
            is_stale = true;
        }
        is_stale |= app.pass(std::mem::replace(&mut then, Instant::now()).elapsed());
        if std::mem::take(&mut is_stale) {
            terminal.draw(|frame| app.draw(frame.buffer_mut(), has_colour))?;
        }
        if event::poll(TICK)? {
            is_stale = true;
            if !app.handle(&event::read()?) {
                break;
            }
        }
    }
    Ok(())
}
